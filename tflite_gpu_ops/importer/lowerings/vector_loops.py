"""Lowers a profile's answers: functions of one value, and kernels whose vector and scalar loops differ."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ...ir.epilogue import Epilogue
from ...ir.expr import select
from ...ir.graph import Value
from ...ir.indexing import indices, within
from ...ir.rounding import FixedPoint
from ...ir.sums import Sum
from ...quantization.profiles import Caveat, Function, Loops, Pointwise
from ..builder import Builder, loaded

T = TypeVar("T", Sum, FixedPoint, np.ndarray, Function, Pointwise)


def by_loop(b: Builder, answer: T | Loops[T], lower: Callable[[T], Value]) -> Value:
    """Where both loops run, both are lowered, and each result is taken from its own."""
    if not isinstance(answer, Loops):
        return lower(answer)
    takes_both = 0 < answer.in_vectors < answer.run
    if takes_both or answer.caveat == Caveat.THREADS:
        b.note(answer.caveat)
    if not takes_both:
        return lower(answer.vector if answer.in_vectors else answer.scalar)
    vectors, scalars = lower(answer.vector), lower(answer.scalar)
    runs = vectors.operand.size // answer.run, answer.run
    is_in_vector = within(indices(runs)[1], answer.in_vectors)
    return b.fused(select(is_in_vector, loaded(vectors, runs), loaded(scalars, runs)), vectors.shape)


def mapped(b: Builder, x: Value, answer: Pointwise | Loops[Pointwise]) -> Value:
    def lower(function: Pointwise) -> Value:
        if isinstance(function, Epilogue):
            return b.elementwise(function, [x])
        if isinstance(function, np.ndarray):
            return b.looked_up(x, function)
        return b.fused(function(loaded(x)), x.shape)

    return by_loop(b, answer, lower)
