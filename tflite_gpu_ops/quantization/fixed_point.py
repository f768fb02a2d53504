"""gemmlowp's fixed-point functions, on int64 values. They take NumPy arrays, torch tensors and expressions alike.

A value of `width` bits with k integer bits has width - 1 - k fraction bits.
"""

import math
from typing import Any

Integers = Any


def wrapped(a: Integers, width: int = 32) -> Integers:
    return ((a + 2 ** (width - 1)) & (2**width - 1)) - 2 ** (width - 1)


def saturated(a: Integers, width: int = 32) -> Integers:
    return a.clip(-(2 ** (width - 1)), 2 ** (width - 1) - 1)


def doubling_high_mul(a: Integers, b: Integers, width: int = 32) -> Integers:
    """The product of two fractions, with ties up: gemmlowp's SaturatingRoundingDoublingHighMul, less the saturation."""
    return (a * b + 2 ** (width - 2)) >> (width - 1)


def rounding_shift_right(a: Integers, bits: Integers) -> Integers:
    """gemmlowp's RoundingDivideByPOT: a / 2**bits, with ties away from zero."""
    half = (1 << bits) >> 1
    return (a + half - ((a < 0) & (bits > 0)) * 1) >> bits


def upward_shift_right(a: Integers, bits: Integers) -> Integers:
    """NEON's rounding shift: a / 2**bits, with ties up."""
    return (a + ((1 << bits) >> 1)) >> bits


def rescaled(a: Integers, multiplier: Integers, exponent: Integers) -> Integers:
    """TFLite's MultiplyByQuantizedMultiplier, with two roundings. The left shift wraps."""
    product = doubling_high_mul(wrapped(a << (exponent * (exponent > 0))), multiplier)
    return rounding_shift_right(product, -exponent * (exponent < 0))


def rescaled_wide(a: Integers, multiplier: int, exponent: int) -> Integers:
    """For 64-bit sums: the multiplier is cut to 16 bits, and ties go up."""
    shift = max(15 - exponent, 1)
    short = min((multiplier + 2**15) >> 16, 32767)
    return wrapped((a * short + 2 ** (shift - 1)) >> shift)


def bit_length(a: Integers) -> Integers:
    """Of values from 0 to 2**32 - 1."""
    length = a * 0
    for step in 16, 8, 4, 2, 1:
        length = length + step * ((a >> (length + step)) > 0)
    return length + (a > 0)


def select(condition: Integers, a: Integers, b: Integers) -> Integers:
    """Arithmetic, since the three kinds of value share no `where`."""
    return b + condition * (a - b)


def constant(value: float, integer_bits: int = 0, width: int = 32) -> int:
    """Narrow constants are rounded from the 32-bit ones."""
    return rounding_shift_right(round(value * 2 ** (31 - integer_bits)), 32 - width)


def exp(a: Integers, integer_bits: int, width: int = 32) -> Integers:
    """For a <= 0: a Taylor series on the last quarter, times one factor for each higher bit."""
    fraction_bits = width - 1 - integer_bits
    quarter = 2 ** (fraction_bits - 2)
    remainder = (a & (quarter - 1)) - quarter
    t = (remainder << integer_bits) + 2 ** (width - 4)
    square = doubling_high_mul(t, t, width)
    cube = doubling_high_mul(square, t, width)
    fourth = doubling_high_mul(square, square, width)
    thirds = doubling_high_mul(rounding_shift_right(fourth, 2) + cube, constant(1 / 3, 0, width), width)
    series = t + rounding_shift_right(thirds + square, 1)
    centre = constant(math.exp(-1 / 8), 0, width)
    y = saturated(centre + doubling_high_mul(series, centre, width), width)
    for power in range(-2, min(integer_bits, 5)):
        factor = constant(math.exp(-(2.0**power)), 0, width)
        bit = ((remainder - a) >> (fraction_bits + power)) & 1
        y = select(bit, doubling_high_mul(y, factor, width), y)
    return select(a == 0, 2 ** (width - 1) - 1, y * (a >= -(32 << fraction_bits)))


def _newton(a: Integers, width: int) -> Integers:
    """2 / (1 + a), with two integer bits."""
    half = (a + 2 ** (width - 1)) >> 1
    y = constant(48 / 17, 2, width) + doubling_high_mul(half, constant(-32 / 17, 2, width), width)
    for _ in range(3):
        error = 2 ** (width - 3) - doubling_high_mul(half, y, width)
        y = y + 4 * doubling_high_mul(y, error, width)
    return y


def one_over_one_plus(a: Integers, width: int = 32) -> Integers:
    return saturated(2 * _newton(a, width), width)


def reciprocal(a: Integers) -> tuple[Integers, Integers]:
    """For a > 0: a fraction and the bit length of a, with 1 / a = fraction / 2**(length - 1)."""
    length = bit_length(a)
    return one_over_one_plus((a << (32 - length)) - 2**31), length


def logistic(a: Integers, integer_bits: int, width: int = 32) -> Integers:
    positive = one_over_one_plus(exp(-abs(a), integer_bits, width), width)
    return select(a == 0, 2 ** (width - 2), select(a > 0, positive, 2 ** (width - 1) - 1 - positive))


def tanh(a: Integers, integer_bits: int, width: int = 32) -> Integers:
    magnitude = saturated(4 * (_newton(exp(-abs(a), integer_bits + 1, width), width) - 2 ** (width - 3)), width)
    return magnitude * a.clip(-1, 1)


def inverse_square_root(a: Integers) -> tuple[Integers, Integers]:
    """A multiplier and an exponent. Values below 2 give almost 1."""
    pairs = (29 - bit_length(a.clip(1, None))) >> 1  # that move a into [2**27, 2**29)
    moved = (a << (2 * pairs.clip(0, None))) >> (-2 * pairs.clip(None, 0))
    half = rounding_shift_right(moved >> 1, 1)
    y = a * 0 + 2**28
    for _ in range(5):
        cube = saturated(doubling_high_mul(doubling_high_mul(y, y), y) << 6)
        y = saturated((doubling_high_mul(y, 3 * 2**27) - doubling_high_mul(half, cube)) << 3)
    right = 11 - pairs
    multiplier = wrapped(doubling_high_mul(y, constant(math.sqrt(0.5))) << (-right).clip(0, None))
    return select(a > 1, multiplier, 2**31 - 1), -right.clip(0, None) * (a > 1)


def log(a: Integers) -> Integers:
    """Of a value of at least 1 with 12 integer bits, as one with 5. It is a Padé approximant around 2**-0.25."""
    root = 2**0.25
    half_root = constant(math.sqrt(0.5))
    length = bit_length(a)
    lower_length = bit_length(doubling_high_mul(a, half_root))
    first = saturated(doubling_high_mul(a << (31 - length), half_root) << 1)
    second = saturated(a << (31 - lower_length))
    r = select(first < second, first, second)
    powers = ((length - 20) << 25) + 2**23, ((lower_length - 19) << 25) - 2**23
    power = select(powers[0] > powers[1], *powers)
    p = (r + constant(1 / root) + 1) >> 1
    q = 2 * (r - constant(1 / root))
    square = doubling_high_mul(q, q)
    cube = doubling_high_mul(q, square)
    numerator = doubling_high_mul(q, r) + doubling_high_mul(cube, constant(11 / 240 * root))
    factor = constant(2 / root - root) + q + doubling_high_mul(square, constant(root / 20))
    denominator = doubling_high_mul(p, factor) + doubling_high_mul(q, constant(root / 4))
    fraction = doubling_high_mul(rounding_shift_right(numerator, 6), one_over_one_plus(denominator))
    return saturated((doubling_high_mul(power, constant(math.log(2))) + fraction) << 1)
