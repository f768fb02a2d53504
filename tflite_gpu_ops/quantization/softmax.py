"""The integer softmaxes of TFLite."""

import math

import numpy as np

from ..ir.rounding import scaling
from . import fixed_point as fixed
from .libm import expf
from .tables import interpolated_table

# Newton's iteration for 1/x starts at 48/17 - 32/17 x, with 29 fraction bits.
NEWTON_INTERCEPT, NEWTON_SLOPE = fixed.constant(48 / 17, 2), fixed.constant(-32 / 17, 2)
_DISTANCES = np.arange(256)


def exponentials(scale: float) -> np.ndarray:
    """exp(-scale * d) with 31 fraction bits, for each distance d of a byte below its row's maximum."""
    differences, counts = scaled_differences(scale)
    return fixed.exp(differences, 5) * counts


def scaled_differences(scale: float) -> tuple[np.ndarray, np.ndarray]:
    """-scale * d with 26 fraction bits, and whether that fits."""
    multiplier, exponent = difference_scaling(scale)
    counts = math.floor(31 * 2.0 ** (26 - exponent)) >= _DISTANCES
    return fixed.rescaled(-_DISTANCES * counts, multiplier, exponent), counts


def difference_scaling(scale: float) -> tuple[int, int]:
    return scaling(min(scale * 2**26, 2**31 - 1))


def float_exponentials(scale: np.float32) -> np.ndarray:
    return expf(-scale * _DISTANCES.astype(np.float32))


def int16_tables(scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The exponential of each distance, and 1 / (1 + x) for x from 0 to 1, both with 15 fraction bits."""
    exp = interpolated_table(np.exp, 10 / 65535, 32767, 2 / 65535, 0, np.float64)
    inverse = interpolated_table(lambda x: 1 / (1 + x), 1 / 65535, -32768, 2 / 65535, 0, np.float64)
    differences = fixed.rescaled(-np.arange(2**16), *scaling(scale / (10 / 65535)))
    return exp[fixed.saturated(differences + 32767, 16)], inverse[np.arange(-(2**15), 2**15)]
