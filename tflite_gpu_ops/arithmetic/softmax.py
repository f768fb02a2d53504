"""The constants of TFLite's fixed-point softmax."""

import math

import numpy as np

from .rounding import double_rounding, split

# Newton's iteration for 1/x starts at 48/17 - 32/17 x, with 29 fraction bits.
NEWTON_INTERCEPT = round(2**29 * 48 / 17)
NEWTON_SLOPE = -round(2**29 * 32 / 17)


def exponentials(scale: float) -> np.ndarray:
    """exp(-scale * d) with 31 fraction bits, for each distance d of a byte below its row's maximum."""
    multiplier, exponent = split(min(scale * 2**26, 2**31 - 1))
    distance = np.arange(256)
    counts = distance <= math.floor(31 * 2.0 ** (26 - int(exponent[0])))
    return np.where(counts, _exp(double_rounding(multiplier, exponent)(-distance * counts)), 0)


def _exp(a: np.ndarray) -> np.ndarray:
    """For a <= 0 with 26 fraction bits: a Taylor series on the last quarter, times one factor for each higher bit."""
    quarter = 2**24
    remainder = a % quarter - quarter
    t = remainder * 32 + 2**28
    square = _high(t, t)
    cubic_and_quartic = _high(_shift(_high(square, square), 2) + _high(square, t), _fraction(1 / 3))
    centre = _fraction(math.exp(-1 / 8))
    y = centre + _high(t + _shift(cubic_and_quartic + square, 1), centre)
    for power in range(-2, 5):
        y = np.where((remainder - a) >> 26 + power & 1, _high(y, _fraction(math.exp(-(2.0**power)))), y)
    return np.where(a == 0, 2**31 - 1, y)


def _fraction(value: float) -> int:
    return math.floor(value * 2**31 + 0.5)


def _high(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
    return (a * b + 2**30) >> 31


def _shift(a: np.ndarray, bits: int) -> np.ndarray:
    return (a + 2 ** (bits - 1) - (a < 0)) >> bits
