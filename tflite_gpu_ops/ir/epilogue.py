"""What happens to an accumulator on its way to memory, as data that every back end reads."""

from dataclasses import dataclass

import numpy as np

from .expr import Expr, dtype_range
from .indexing import Shape, load_all
from .rounding import Rounding
from .sums import Sum

ACCUMULATOR = "accumulator"  # the tensor that a tail loads for the value in hand


@dataclass(frozen=True, eq=False)
class Epilogue:
    """The stages run in the order of the fields. Integer ones wrap in 32 bits."""

    dtype: np.dtype  # of the value after the clamp
    bias: np.ndarray | None = None
    rounding: Rounding | None = None
    zero_point: int | np.ndarray = 0
    clamp: tuple[float, float] | None = None
    residual: Sum | None = None  # adds the step's last input
    table: np.ndarray | None = None  # indexed by the value's byte; it may change the dtype
    # Any pointwise expression of the value. It has the result's axes, and loads the step's inputs by position.
    tail: Expr | None = None

    @property
    def has_stages(self) -> bool:
        stages = self.bias, self.rounding, self.clamp, self.residual, self.table, self.tail
        return bool(np.any(self.zero_point)) or any(stage is not None for stage in stages)

    @property
    def bounds(self) -> tuple[float, float]:
        return self.clamp or dtype_range(self.dtype)


def accumulator(dtype: np.dtype, shape: Shape = ()) -> Expr:
    """A tail that loads nothing else needs no shape."""
    return load_all(ACCUMULATOR, dtype, shape)


def values_by_byte(dtype: np.dtype) -> np.ndarray:
    """All values of an 8-bit or 16-bit dtype, in the order in which tables are indexed: by their bits."""
    return np.arange(256**dtype.itemsize).astype(dtype).astype(np.int64)
