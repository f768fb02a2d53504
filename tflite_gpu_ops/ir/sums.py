"""The ways to add two tensors. `a` is the value in hand and `b` the residual."""

import itertools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .rounding import FixedPoint


@dataclass(frozen=True)
class FloatSum:
    """clamp(a + b)."""

    clamp: tuple[float, float]

    def swapped(self) -> Self:
        return self


@dataclass(frozen=True)
class LinearSum:
    """clamp((a * first + b * second + offset >> shift) + zero_point), which never leaves int32."""

    first: int
    second: int
    offset: int
    shift: int
    clamp: tuple[float, float]
    zero_point: int = 0

    def swapped(self) -> Self:
        return replace(self, first=self.second, second=self.first)


@dataclass(frozen=True, eq=False)
class StagedSum:
    """clamp(rounding(first[a] + second[b]) + zero_point), with the tables indexed by the values' bits."""

    first: np.ndarray
    second: np.ndarray
    rounding: FixedPoint
    zero_point: int
    clamp: tuple[float, float]
    scalings: tuple[FixedPoint, ...] = ()  # the tables' formulas, if those are too large for a cache

    def swapped(self) -> Self:
        return replace(self, first=self.second, second=self.first, scalings=self.scalings[::-1])

    def for_all_pairs(self) -> np.ndarray:
        """Of bytes."""
        return np.clip(self.rounding(self.first[:, None] + self.second) + self.zero_point, *self.clamp)


Sum = FloatSum | LinearSum | StagedSum


def simplify(staged: StagedSum, values: np.ndarray, slopes: tuple[float, float]) -> LinearSum | StagedSum:
    """A LinearSum that agrees with `staged` on all 65,536 pairs, if there is one near `slopes`.

    It costs three instructions where the staged form costs two table reads and a 64-bit product.
    """
    low, high = staged.clamp
    want = staged.for_all_pairs()
    above_low, below_high = want > low, want < high
    shift = int(np.log2(2**31 / (256 * max(sum(map(abs, slopes)), 1) + 256)))
    if shift < 8 or not (above_low.any() and below_high.any()):
        return staged
    want = want.astype(np.int64) << shift
    for nudges in itertools.product((0, -1, 1), repeat=2):
        first, second = (round(slope * 2**shift) + nudge for slope, nudge in zip(slopes, nudges, strict=True))
        products = values[:, None] * first + values * second
        needed = want - products
        offset = int(needed[above_low].max())
        if offset < needed[below_high].min() + 2**shift and np.abs(products + offset).max() < 2**31:
            return LinearSum(first, second, offset, shift, staged.clamp)
    return staged
