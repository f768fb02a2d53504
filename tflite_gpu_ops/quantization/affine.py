"""How a quantized tensor stands for real values."""

from dataclasses import dataclass

import numpy as np

from ..ir.epilogue import values_by_byte
from ..ir.expr import Expr, dtype_range, param


@dataclass(frozen=True)
class Affine:
    """real = scale * (q - zero_point). The scale is a float32 value."""

    scale: float
    zero_point: int
    dtype: np.dtype

    @property
    def inverse_scale(self) -> np.float32:
        """In float32. NumPy 1 would widen a scalar that meets a Python number, so both sides name their type."""
        return np.float32(1) / np.float32(self.scale)

    @property
    def centered_values(self) -> np.ndarray:
        """q - zero_point for every q, in the order of a table."""
        return values_by_byte(self.dtype) - self.zero_point

    @property
    def real_values(self) -> np.ndarray:
        return np.float32(self.scale) * self.centered_values.astype(np.float32)

    def centered(self, q: Expr) -> Expr:
        return q - param(self.zero_point, self.dtype)

    def stored(self, steps: np.ndarray, clamp: tuple[float, float] | None = None) -> np.ndarray:
        """From whole steps, as integers, to q."""
        return np.clip(steps + self.zero_point, *(clamp or dtype_range(self.dtype))).astype(self.dtype)


def away(x: np.ndarray) -> np.ndarray:
    """The nearest whole number, with ties away from zero."""
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)
