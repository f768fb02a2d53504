"""The Signal library's filter bank, and its steps from there to features. An int64 holds each unsigned value."""

import numpy as np

from ....ir.expr import FLOAT32, INT32, INT64, Expr, call, maximum, minimum, param, select
from ....ir.indexing import affine, clipped, indices, offset_in, pick
from ...builder import Builder, loaded, loaded_at
from ...checks import require
from ...table import lowers, same
from ..bits import computable, reinterpreted
from ..custom import custom_name
from ..operands import scalar
from .common import UINT32_MAX, bit_length, keep, option, recall, vector

_GAIN_TABLE_SIZE = 125
_LN_2 = 45426  # with 16 fraction bits, as all of the logarithm's numbers
_KNOTS = np.arange(129) / 128
_LOG_ABOVE_CHORD = np.rint((np.log2(1 + _KNOTS) - _KNOTS) * 2**16).astype(np.int32)


@lowers(custom_name("SignalFilterBank"), "", [("uint32", *["int16"] * 5, "uint64")])
def filter_bank(b: Builder) -> None:
    """A channel is one band of the spectrum under its "unweights", and the next band under its weights."""
    x, channels = vector(b, 0), option(b, "num_channels", 1)
    weights, unweights, *layout = (b.constant(position).ravel() for position in range(1, 6))
    require(min(map(len, layout)) > channels, f"it must describe {channels + 1} bands")
    starts, weight_starts, widths = (each[: channels + 1, None].astype(np.int32) for each in layout)
    shape = channels, max(int(widths.max()), 1)
    b.limits.check_tensor("its bands", shape, INT64.itemsize)
    steps = np.arange(shape[1], dtype=np.int32)
    cell = offset_in(shape, indices(shape))

    def weighted(table: np.ndarray, bands: slice) -> Expr:
        is_used, at, places = steps < widths[bands], weight_starts[bands] + steps, starts[bands] + steps
        require(np.all(~is_used | ((at >= 0) & (at < table.size))), "a band lies outside its weights")
        factors = table.take(at, mode="clip") * is_used
        require(np.all((factors == 0) | ((places >= 0) & (places < x.operand.size))), "a band lies outside its input")
        return loaded_at(x, clipped(pick(places, cell), x.operand.size)) * pick(factors, cell)

    sums = b.fused((weighted(unweights, slice(-1)) + weighted(weights, slice(1, None))).sum(-1), [channels], INT64)
    y = reinterpreted(b, sums, b.result.dtype, sums.shape)
    b.context.remembered[y, INT64] = sums  # kernels have no uint64, so the square root reads this instead
    b.define(y)


@lowers(custom_name("SignalFilterBankSquareRoot"), "", [("uint64", "int32", "uint32")])
def filter_bank_square_root(b: Builder) -> None:
    x = vector(b, 0)
    bits = b.context.remembered.get((x, INT64)) or computable(b, x)
    b.compute(_nearest_root(loaded(bits)) >> (scalar(b, 1) & 31), x.shape)


def _nearest_root(x: Expr) -> Expr:
    """Of a uint64's bits. A float's root and one step of Newton's are within 1, which the remainder then settles."""
    high = (x >> 32) & UINT32_MAX
    guess = maximum(call("sqrt", high.cast(FLOAT32) * 2.0**32 + (x & UINT32_MAX).cast(FLOAT32)), 1.0)
    root = guess.cast(INT64, fits=True)
    root += call("rint", (x - root * root).cast(FLOAT32) / (guess * 2.0)).cast(INT64, fits=True)
    remainder = x - root * root
    root += select(remainder > root, 1, select(remainder <= -root, -1, 0))
    return root.clip(0, select(high == 0, 2**16 - 1, UINT32_MAX))


@lowers(custom_name("SignalFilterBankSpectralSubtraction"), "", same(["uint32"]))
def filter_bank_spectral_subtraction(b: Builder) -> None:
    """Takes a running estimate of the noise from each channel. Odd channels have a smoothing of their own."""
    x = vector(b, 0)
    require(x.shape == (option(b, "num_channels"),), f"its num_channels is not its input's {x.operand.size}")
    is_odd = (indices(x.shape)[0] & 1) == 1
    new_share, old_share = (
        select(is_odd, _factor(b, f"alternate_{name}"), _factor(b, name))
        for name in ("smoothing", "one_minus_smoothing")
    )
    extra_bits, share_bits = _shift(b, "smoothing_bits"), _shift(b, "spectral_subtraction_bits")
    signal = (loaded(x) << extra_bits) & UINT32_MAX
    noise = ((signal * new_share + loaded(recall(b, "noise", x.shape, INT64)) * old_share) >> share_bits) & UINT32_MAX
    clamped = minimum(noise, signal)
    floor = ((loaded(x) * _factor(b, "min_signal_remaining")) >> share_bits) & UINT32_MAX
    kept = clamped if option(b, "clamping") else noise
    y, estimate, state = b.fused_all(
        [maximum((signal - clamped) >> extra_bits, floor), kept, kept],
        [(x.shape, x.dtype), (x.shape, x.dtype), (x.shape, INT64)],
    )
    keep(b, "noise", state)
    b.define(y, estimate)


@lowers(custom_name("SignalPCAN"), "", [("uint32", "uint32", "int16", "uint32")])
def pcan(b: Builder) -> None:
    """Per-channel amplitude normalization. The table has a parabola of gains for each octave of the noise."""
    x, noise, table = vector(b, 0), b.load(1), vector(b, 2)
    require(b.input(1).shape == x.shape, "it needs one estimate of the noise for each channel")
    require(table.operand.size >= _GAIN_TABLE_SIZE, f"its table of gains must have {_GAIN_TABLE_SIZE} entries")
    octave = bit_length(noise)
    entry = clipped(select(noise <= 2, noise, octave * 4 - 6), _GAIN_TABLE_SIZE - 2)
    base, slope, curve = (loaded_at(table, affine([(entry, 1)], term)) for term in range(3))
    fraction = (((noise << 11) >> octave) & 1023).cast(INT32)
    rise = ((((curve * fraction) >> 5) + (slope << 5)) * fraction + 2**14) >> 15
    gain = select(noise <= 2, base, base + rise).cast(np.int16).cast(INT64) & UINT32_MAX
    ratio = ((loaded(x) * gain) >> _shift(b, "snr_shift")) & UINT32_MAX
    b.compute(select(ratio < 2**13, (ratio * ratio) >> 20, (ratio >> 6) - 64), x.shape)


@lowers(custom_name("SignalFilterBankLog"), "", [("uint32", "int16")])
def filter_bank_log(b: Builder) -> None:
    """The natural logarithm. Within an octave it is the chord, and a table of what lies above that."""
    x = (loaded(vector(b, 0)) << _shift(b, "input_correction_bits")) & UINT32_MAX
    octave = bit_length(x) - 1
    fraction = (((x << 16) >> octave) & 0xFFFF).cast(INT32)
    knot = clipped(fraction >> 9, len(_KNOTS) - 1)
    left, right = (pick(_LOG_ABOVE_CHORD, affine([(knot, 1)], side)) for side in (0, 1))
    binary = (octave << 16) + fraction + left + (((right - left) * (fraction & 511)) >> 16)
    natural = (binary.cast(INT64) * _LN_2 + 2**15) >> 16
    scaled = ((natural * _factor(b, "output_scale") + 2**15) & UINT32_MAX) >> 16
    b.compute(select(x > 1, minimum(scaled, 2**15 - 1), 0), b.input(0).shape)


def _factor(b: Builder, name: str) -> Expr:
    return param(option(b, name), INT32)


def _shift(b: Builder, name: str) -> Expr:
    return param(option(b, name, 0, 31), INT32, (0, 31))
