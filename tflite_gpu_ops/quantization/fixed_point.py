"""gemmlowp's fixed-point functions, on int64 values. They take NumPy arrays, torch tensors and expressions alike.

A value of `width` bits with k integer bits has width - 1 - k fraction bits.
"""

import math
from typing import Any

Integers = Any


def wrapped(a: Integers, width: int = 32) -> Integers:
    return (a + 2 ** (width - 1) & 2**width - 1) - 2 ** (width - 1)


def saturated(a: Integers, width: int = 32) -> Integers:
    return a.clip(-(2 ** (width - 1)), 2 ** (width - 1) - 1)


def high(a: Integers, b: Integers, width: int = 32) -> Integers:
    """The product of two fractions, with ties up."""
    return a * b + 2 ** (width - 2) >> width - 1


def shifted_away(a: Integers, bits: Integers) -> Integers:
    """a / 2**bits, with ties away from zero."""
    return a + (1 << bits >> 1) - ((a < 0) & (bits > 0)) * 1 >> bits


def rescaled(a: Integers, multiplier: Integers, exponent: Integers) -> Integers:
    """TFLite's two roundings. The left shift wraps."""
    return shifted_away(high(wrapped(a << exponent * (exponent > 0)), multiplier), -exponent * (exponent < 0))


def rescaled_wide(a: Integers, multiplier: int, exponent: int) -> Integers:
    """For 64-bit sums: the multiplier is cut to 16 bits, and ties go up."""
    shift = max(15 - exponent, 1)
    return wrapped(a * min(multiplier + 2**15 >> 16, 32767) + 2 ** (shift - 1) >> shift)


def bit_length(a: Integers) -> Integers:
    """Of values from 0 to 2**32 - 1."""
    length = a * 0
    for step in 16, 8, 4, 2, 1:
        length = length + step * (a >> length + step > 0)
    return length + (a > 0)


def chosen(condition: Integers, a: Integers, b: Integers) -> Integers:
    return b + condition * (a - b)


def constant(value: float, integer_bits: int = 0, width: int = 32) -> int:
    """Narrow constants are rounded from the 32-bit ones."""
    return shifted_away(round(value * 2 ** (31 - integer_bits)), 32 - width)


def exp(a: Integers, integer_bits: int, width: int = 32) -> Integers:
    """For a <= 0: a Taylor series on the last quarter, times one factor for each higher bit."""
    fraction_bits, one = width - 1 - integer_bits, 2 ** (width - 1) - 1
    remainder = (a & 2 ** (fraction_bits - 2) - 1) - 2 ** (fraction_bits - 2)
    t = (remainder << integer_bits) + 2 ** (width - 4)
    square = high(t, t, width)
    cubic_and_quartic = shifted_away(high(square, square, width), 2) + high(square, t, width)
    series = t + shifted_away(high(cubic_and_quartic, constant(1 / 3, 0, width), width) + square, 1)
    centre = constant(math.exp(-1 / 8), 0, width)
    y = saturated(centre + high(series, centre, width), width)
    for power in range(-2, min(integer_bits, 5)):
        factor = constant(math.exp(-(2.0**power)), 0, width)
        y = chosen(remainder - a >> fraction_bits + power & 1, high(y, factor, width), y)
    return chosen(a == 0, one, y * (a >= -(32 << fraction_bits)))


def _newton(a: Integers, width: int) -> Integers:
    """2 / (1 + a), with two integer bits."""
    half = a + 2 ** (width - 1) >> 1
    y = constant(48 / 17, 2, width) + high(half, constant(-32 / 17, 2, width), width)
    for _ in range(3):
        y = y + 4 * high(y, 2 ** (width - 3) - high(half, y, width), width)
    return y


def one_over_one_plus(a: Integers, width: int = 32) -> Integers:
    return saturated(2 * _newton(a, width), width)


def reciprocal(a: Integers) -> tuple[Integers, Integers]:
    """For a > 0: a fraction and the bit length of a, with 1 / a = fraction / 2**(length - 1)."""
    length = bit_length(a)
    return one_over_one_plus((a << 32 - length) - 2**31), length


def logistic(a: Integers, integer_bits: int, width: int = 32) -> Integers:
    positive = one_over_one_plus(exp(-abs(a), integer_bits, width), width)
    return chosen(a == 0, 2 ** (width - 2), chosen(a > 0, positive, 2 ** (width - 1) - 1 - positive))


def tanh(a: Integers, integer_bits: int, width: int = 32) -> Integers:
    magnitude = saturated(4 * (_newton(exp(-abs(a), integer_bits + 1, width), width) - 2 ** (width - 3)), width)
    return magnitude * a.clip(-1, 1)


def inverse_square_root(a: Integers) -> tuple[Integers, Integers]:
    """A multiplier and an exponent. Values below 2 give almost 1."""
    pairs = (29 - bit_length(a.clip(1, None))) >> 1  # that move a into [2**27, 2**29)
    half = shifted_away(a << 2 * pairs.clip(0, None) >> -2 * pairs.clip(None, 0) >> 1, 1)
    y = a * 0 + 2**28
    for _ in range(5):
        cube = saturated(high(high(y, y), y) << 6)
        y = saturated(high(y, 3 * 2**27) - high(half, cube) << 3)
    multiplier, right = high(y, constant(math.sqrt(0.5))), 11 - pairs
    multiplier = wrapped(multiplier << (-right).clip(0, None))
    return chosen(a > 1, multiplier, 2**31 - 1), -right.clip(0, None) * (a > 1)


def log(a: Integers) -> Integers:
    """Of a value of at least 1 with 12 integer bits, as one with 5. It is a Padé approximant around 2**-0.25."""
    root, half_root = 2**0.25, constant(math.sqrt(0.5))
    length, lower_length = bit_length(a), bit_length(high(a, half_root))
    first, second = saturated(high(a << 31 - length, half_root) << 1), saturated(a << 31 - lower_length)
    powers = (length - 20 << 25) + 2**23, (lower_length - 19 << 25) - 2**23
    r, power = chosen(first < second, first, second), chosen(powers[0] > powers[1], *powers)
    p, q = r + constant(1 / root) + 1 >> 1, 2 * (r - constant(1 / root))
    square = high(q, q)
    numerator = high(q, r) + high(high(q, square), constant(11 / 240 * root))
    denominator = high(p, constant(2 / root - root) + q + high(square, constant(root / 20))) + high(
        q, constant(root / 4)
    )
    fraction = high(shifted_away(numerator, 6), one_over_one_plus(denominator))
    return saturated(high(power, constant(math.log(2))) + fraction << 1)
