"""Whose bits the integer operators give. A profile turns scales into the primitives that kernels know."""

from dataclasses import dataclass

import numpy as np

from .epilogue import dtype_range, values_by_byte
from .rounding import FixedPoint, Float64Product, Quotient, Rounding, double_rounding, split
from .sums import StagedSum, Sum, simplify


@dataclass(frozen=True)
class Affine:
    """real = scale * (q - zero_point). The scale is a float32 value."""

    scale: float
    zero_point: int
    dtype: np.dtype


class Profile:
    """LiteRT 2.4.1's reference kernels. Another runtime is a subclass that overrides where it differs."""

    def convolution(self, x: Affine, weight_scales: np.ndarray, y: Affine) -> Rounding:
        return double_rounding(*split(x.scale * weight_scales.astype(np.float64) / y.scale))

    def fully_connected(self, x: Affine, weight_scales: np.ndarray, y: Affine) -> Rounding:
        return Float64Product(x.scale * weight_scales.astype(np.float64) / y.scale)

    def quantize(self, scales: np.ndarray) -> Rounding:
        return Quotient(scales)

    def requantize(self, x: Affine, y: Affine) -> FixedPoint:
        return double_rounding(*split(x.scale / y.scale))

    def mean(self, x: Affine, y: Affine, count: int) -> Rounding:
        multiplier, exponent = split(x.scale / y.scale)
        bits = min(count.bit_length() - 1, 32, 31 + int(exponent[0]))
        return double_rounding((multiplier << bits) // count, exponent - bits)

    def add(self, a: Affine, b: Affine, y: Affine, clamp: tuple[float, float]) -> Sum:
        common, values = 2 * max(a.scale, b.scale), values_by_byte(y.dtype)
        first, second = (double_rounding(*split(x.scale / common))((values - x.zero_point) << 20) for x in (a, b))
        staged = StagedSum(first, second, double_rounding(*split(common / (2**20 * y.scale))), y.zero_point, clamp)
        return simplify(staged, values, (a.scale / y.scale, b.scale / y.scale))

    def activation_bound(self, real: float, y: Affine) -> int:
        """The integer at which a fused activation clamps."""
        with np.errstate(over="ignore"):
            steps = float(np.float32(real) / np.float32(y.scale))
        return int(np.clip(y.zero_point + np.trunc(steps + np.copysign(0.5, steps)), *dtype_range(y.dtype)))


PROFILES = {"reference": Profile()}
