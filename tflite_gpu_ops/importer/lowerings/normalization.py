"""Operators that scale each row by something of the whole row."""

import math

import numpy as np

from ...ir.epilogue import Epilogue
from ...ir.expr import FLOAT32, INT32, INT64, Expr, call, dtype_range, param, select
from ...ir.indexing import affine as sum_of
from ...ir.indexing import index, indices, load, load_all, look_up, offset_in, store, within
from ...ir.operations import Fused, Softmax
from ...ir.rounding import scaling
from ...quantization import fixed_point as fixed
from ...quantization import softmax as tables
from ..builder import Builder, loaded
from ..checks import affine, require
from ..table import BYTES, FLOAT, QUANTIZED, lowers, same
from .window import image_channels


@lowers("SOFTMAX", "SoftmaxOptions", [*same((*FLOAT, *QUANTIZED)), ("int8", "int16"), ("uint8", "int16")])
def softmax(b: Builder) -> None:
    """A fixed-point result spans its dtype from 0 to 1, whatever its tensor's scale says."""
    x, beta, dtype = b.input(0), float(b.options["Beta"]), b.result.dtype
    require(x.shape, "the input must not be a scalar")
    require(math.isfinite(beta) and (beta >= 0 or x.dtype.kind == "f"), f"beta is {beta}")
    if x.dtype.kind == "f":
        return b.emit(Softmax(x.shape[-1], beta, None, Epilogue(dtype)), [x], x.shape)
    if x.dtype == np.int16:
        exponentials, inverses = tables.int16_tables(float(np.float32(affine(b.tensor(0)).scale) * np.float32(beta)))
        shares = _int16_softmax(load_all(0, dtype, x.shape), exponentials, inverses).cast(dtype)
        stores = (store(0, offset_in(x.shape, indices(x.shape)), shares),)
        record = Softmax(x.shape[-1], beta, exponentials, Epilogue(dtype), inverses=inverses)
        return b.define(b.add(Fused("softmax", stores, softmax=record), [x], x.shape))
    table = b.profile.softmax(affine(b.tensor(0)), affine(b.result), beta)
    if not isinstance(table, np.ndarray):
        return b.compute(table(b.load(0)), x.shape)
    zero_point, scale = int(dtype_range(dtype)[0]), 1.0
    if table.dtype.kind == "f":
        zero_point, scale = affine(b.result).zero_point, affine(b.result).scale
    b.emit(Softmax(x.shape[-1], beta, table, Epilogue(dtype, zero_point=zero_point), out_scale=scale), [x], x.shape)


def _int16_softmax(x: Expr, exponentials: np.ndarray, inverses: np.ndarray) -> Expr:
    terms = look_up(exponentials, x.amax(-1) - x).cast(INT64)
    total = terms.sum(-1).clip(1, 2**31 - 1)
    length = fixed.bit_length(total)
    inverse = look_up(inverses, (((total << 31 - length) + 2**13 >> 14) - 2**16).clip(0, 2**16 - 1))
    return (terms * inverse + (1 << length - 1 >> 1) >> length - 1).clip(0, 32767)


@lowers("LOG_SOFTMAX", "", same((*FLOAT, *BYTES)))
def log_softmax(b: Builder) -> None:
    x, shape = b.load(0), b.input(0).shape
    if x.is_float:
        below = x - x.amax(-1)
        return b.compute(below - call("log", call("exp", below).sum(-1)), shape)
    scale, (low, high) = affine(b.tensor(0)).scale, dtype_range(x.dtype)
    (differences, counts), (multiplier, exponent) = tables.scaled_differences(scale), tables.difference_scaling(scale)
    back = (param(number, INT64) for number in scaling(2 ** (31 - exponent) / multiplier))
    distance = x.amax(-1) - x
    terms = look_up(fixed.rounding_shift_right(tables.exponentials(scale), 12), distance)
    total = fixed.log(terms.sum(-1).clip(None, 2**31 - 1))
    is_near = -distance > fixed.rescaled(total - 2**31, *back).clip(param(-counts.sum(), INT32), None)
    logarithm = fixed.rounding_shift_right(look_up(differences, distance) - total, 22) + high
    b.compute(select(is_near, logarithm, low).clip(low, high), shape)


@lowers("L2_NORMALIZATION", "", same((*FLOAT, *BYTES)))
def l2_normalization(b: Builder) -> None:
    x, shape = b.load(0), b.input(0).shape
    if x.is_float:
        return b.compute(x / call("sqrt", (x * x).sum(-1)).clip(1e-6, math.inf), shape)
    centered = affine(b.tensor(0)).centered(x).cast(INT64)
    multiplier, exponent = fixed.inverse_square_root((centered * centered).sum(-1))
    if x.dtype.kind == "i":
        return b.compute(fixed.rescaled(centered, multiplier, exponent + 7).clip(-128, 127), shape)
    b.compute((fixed.rescaled(128 * centered, multiplier, exponent) + 128).clip(0, 255), shape)


@lowers("LOCAL_RESPONSE_NORMALIZATION", "LocalResponseNormalizationOptions", same(FLOAT))
def local_response_normalization(b: Builder) -> None:
    """The reference kernel's window lacks its last channel."""
    x, channels, radius = b.input(0), image_channels(b), b.options["Radius"]
    require(radius >= 0, f"its radius is {radius}")
    bias, alpha, beta = (param(b.options[name], FLOAT32) for name in ("Bias", "Alpha", "Beta"))
    radius, slides = min(radius, channels), b.profile.floats.slides_response_window
    taps = 2 * radius + slides
    b.limits.check("total_bytes", x.operand.size * taps, "the number of values in all its windows")
    shape = math.prod(x.shape[:3]), channels
    (pixel, channel), value = indices(shape), loaded(x, shape)
    neighbour = sum_of([(channel, 1), (index((0,), taps), 1)], -radius)
    inside = within(neighbour, channels)
    term = select(inside, load(x, x.dtype, x.operand.size, offset_in(shape, (pixel, neighbour)), inside), 0.0)
    total = (term * term).sum(0) if taps else 0.0
    y = value * call("pow", bias + alpha * total, -beta)
    if slides:  # a running sum is NaN once an infinity or NaN has left it
        first = select(abs(value * value * alpha) < math.inf, channels, channel).amin(-1)
        first = loaded(b.fused(first, (shape[0], 1), INT32))
        y = select(channel > first + param(radius, INT32), math.nan, y)
    b.define(b.reshaped(b.fused(y, shape), x.shape))
