"""A quantized function of one value, as its result for every input. Negative inputs index from the end."""

from collections.abc import Callable

import numpy as np

from ..ir.rounding import scaling
from . import fixed_point as fixed
from .affine import Affine, away
from .processors import X86_64, Processor

RealFunction = Callable[[np.ndarray], np.ndarray]

# Where TFLite's 256 samples of 65536 / (1 + exp(-i / 24)) are one above the nearest integer.
_RAISED_SAMPLES = (
    *(4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40, 41, 43, 44, 45, 46),
    *(49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255),
)


def sampled(function: RealFunction, x: Affine, y: Affine, processor: Processor) -> np.ndarray:
    """Through float32. int16 interpolates between 513 samples."""
    if x.dtype.itemsize == 2:
        return interpolated_table(function, x.scale, x.zero_point, y.scale, y.zero_point, np.float32, processor)
    return y.stored(processor.to_int32(away(function(x.real_values) * y.inverse_scale)))


def interpolated_table(
    function: RealFunction,
    scale: float,
    zero_point: int,
    out_scale: float,
    out_zero_point: int,
    real: type,
    processor: Processor = X86_64,
) -> np.ndarray:
    """Each sample is moved by half the error at the middle of its segment."""
    ends = np.array([-(2**15), 2**15 - 1])
    (low, high), (out_low, out_high) = (
        real(np.float32(s)) * (ends - z).astype(real) for s, z in ((scale, zero_point), (out_scale, out_zero_point))
    )
    step, factor = (high - low) / real(512), real(2**16) / (out_high - out_low)
    knots = processor.multiply_add(np.arange(513, dtype=real), step, low)
    values, middles = function(knots), away(function(knots[:-1] + step / real(2)) * factor)
    starts = away(values[:-1] * factor)
    errors = away(processor.multiply_add(values[1:], factor, starts) / real(2)) - middles
    samples = np.append(starts - away(errors / real(2)), away(function(np.array([high])) * factor))
    samples = fixed.saturated(np.nan_to_num(samples), 16).astype(np.int64)
    x = fixed.wrapped(np.arange(2**16), 16)
    base, slope = samples[256 + (x >> 7)], fixed.wrapped(np.diff(samples), 16)[256 + (x >> 7)]
    return (base + (slope * (x & 127) + 64 >> 7)).astype(np.int16)


def int16_curve(is_tanh: bool, multiplier: int, shift: int) -> np.ndarray:
    """TFLite's logistic or tanh of (x * multiplier >> shift) / (3 * 4096), with 15 fraction bits."""
    samples = np.round(65536 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int64)
    samples[list(_RAISED_SAMPLES)] += 1
    x, bits = fixed.wrapped(np.arange(2**16), 16) * multiplier + (1 << shift >> 1) >> shift, 8 if is_tanh else 9
    index = np.minimum(abs(x) >> bits, 254)
    y = (samples[index] << bits) + (abs(x) & 2**bits - 1) * np.diff(samples)[index]
    if is_tanh:
        y = np.where(abs(x) >> bits >= 255, 0xFFFF << 8, y) - 2**23
        return (np.where(x >= 0, y + 128, 127 - y) >> 8).astype(np.int16)
    y = np.where(abs(x) >> bits >= 255, 0x7FFF << 10, y)
    return (np.where(x >= 0, y + 512, 2**25 + 511 - y) >> 10).astype(np.int16)


def extra_integer_bits(is_tanh: bool, scale: float) -> int | None:
    """Beyond three, if the scale is one of the powers of two that TFLite treats apart."""
    return next((bits for bits in range(1 + is_tanh) if abs(np.log2(scale) + 12 - bits) < 1e-3), None)


def int16_curve_scaling(is_tanh: bool, scale: float) -> tuple[int, int]:
    if (bits := extra_integer_bits(is_tanh, scale)) is not None:
        return 3 << bits, 0
    multiplier, shift = scale * 4096 * 3, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    return int(min(multiplier, 2**31 - 1)), shift


def fixed_point_curve(is_tanh: bool, x: Affine) -> np.ndarray:
    """tflite-micro's int8 logistic or tanh. It ignores the result's scale."""
    multiplier, exponent = scaling(x.scale * 2**27)
    inside = abs(x.centered_values) < np.floor(15 * 2.0 ** (27 - exponent))
    a = fixed.rescaled(x.centered_values * inside, multiplier, exponent)
    y = (
        fixed.rounding_shift_right(fixed.tanh(a, 4), 24)
        if is_tanh
        else fixed.rounding_shift_right(fixed.logistic(a, 4), 23) - 128
    )
    return np.where(inside, y, np.where(x.centered_values > 0, 127, -128)).clip(-128, 127).astype(np.int8)


def hard_swish(x: Affine, y: Affine, as_neon: bool = False) -> np.ndarray:
    """In 16-bit fixed point, with the input at 128 times its resolution.

    NEON's shifts round ties up, and its last product is floored where scalar code truncates.
    """
    shift_right = fixed.upward_shift_right if as_neon else fixed.rounding_shift_right
    fine, value = np.float32(x.scale) / np.float32(128), x.centered_values * 128
    scalings = scaling(fine / np.float32(y.scale)), scaling(fine / np.float32(3 / 32768))
    (factor, exponent), (gate_factor, gate_exponent) = ((min(m + 2**15 >> 16, 32767), e) for m, e in scalings)
    gate = fixed.doubling_high_mul(fixed.saturated(value << min(max(gate_exponent - 1, 0), 16), 16), gate_factor, 16)
    gate = fixed.saturated(2 * gate, 16) if gate_exponent > 0 else shift_right(gate, -gate_exponent)
    product = ((gate + 32768) >> 1) * fixed.doubling_high_mul(value, factor, 16) / 2**15
    whole = np.floor(product) if as_neon else np.trunc(product)
    return y.stored(shift_right(whole.astype(np.int64), max(-exponent, 0)))


def inverse_square_root(x: Affine, y: Affine) -> np.ndarray:
    multiplier, exponent = fixed.inverse_square_root(x.centered_values.clip(1))
    inverse = fixed.rescaled(np.ones_like(multiplier), multiplier, exponent + 20)
    multiplier, exponent = scaling(1 / float(np.sqrt(np.float32(x.scale)) * np.float32(y.scale)))
    return y.stored(np.where(x.centered_values > 0, fixed.rescaled(inverse, multiplier, exponent - 20), 2**16))
