"""What a profile is told of an integer operator, and the forms that its answer takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

import numpy as np

from ...ir.epilogue import Epilogue
from ...ir.expr import Expr
from ...ir.indexing import Shape
from ...ir.operations import Window
from ..affine import Affine

T = TypeVar("T")
Function = Callable[[Expr], Expr]
Pointwise = Epilogue | np.ndarray | Function  # an array is a table


@dataclass(frozen=True, eq=False)
class ProductLayer:
    """A convolution, FULLY_CONNECTED or BATCH_MATMUL."""

    operator: str
    x: Affine
    y: Affine
    result_shape: Shape  # as the file's operator has it
    window: Window | None  # that of TRANSPOSE_CONV has the phases of its stride as channels
    weight_scales: np.ndarray  # one, or one for each channel of the window
    weight_zero_point: int
    weight_type: str
    weight_shape: Shape  # [out, height, width, in / groups]
    read_weights: Callable[[], np.ndarray | None]  # None if only a run has them
    is_wide: bool  # its sums have 64 bits in the reference kernel
    states_wide: bool  # its bias or its options ask for 64 bits
    is_sparse: bool
    is_shuffled: bool

    @property
    def multipliers(self) -> np.ndarray:
        return self.x.scale * self.weight_scales.astype(np.float64) / self.y.scale

    @property
    def is_centered(self) -> bool:
        return self.x.zero_point == self.weight_zero_point == self.y.zero_point == 0


@dataclass(frozen=True)
class Reduction:
    """MEAN or SUM."""

    operator: str
    x: Affine
    y: Affine
    shape: Shape
    axes: Shape  # in order, and counted from the last
    keeps_dims: bool
    count: int  # of the values in each result

    @property
    def divisor(self) -> int:
        return self.count if self.operator == "MEAN" else 1


class Caveat(Enum):
    """What else the runtime's result depends on, so that it is not promised."""

    POSITION = "a value's position"
    THREADS = "a value's position and the number of threads"
    CORE = "the kind of core"


@dataclass(frozen=True, eq=False)
class Loops(Generic[T]):
    """A kernel takes each `run` of results in whole vectors of `lanes`, and the rest with scalar code."""

    vector: T
    scalar: T
    run: int
    lanes: int
    caveat: Caveat | None = None

    @property
    def in_vectors(self) -> int:
        return self.run - self.run % self.lanes


def broadcast_run(first: Shape, second: Shape) -> tuple[int, bool]:
    """How many results LiteRT's optimized binary kernels take in one loop, and whether one operand is fixed in it.

    The run is 1 where the shapes leave their five nested loops, since scalar code then does all.
    """
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(shape)) + shape for shape in (first, second)), strict=True))
    if next((b == 1 for a, b in reversed(pairs) if a != b), False):
        pairs = [(b, a) for a, b in pairs]
    loops = []
    for repeated in None, 0, None, 1, None:  # from the innermost loop on, the operand that it repeats
        sizes = []
        while pairs and (pairs[-1][0] == pairs[-1][1] if repeated is None else pairs[-1][repeated] == 1):
            sizes.append(max(pairs.pop()))
        loops.append(math.prod(sizes))
    if pairs:
        return 1, False
    return (loops[0], False) if loops[0] > 1 else (loops[1], True)
