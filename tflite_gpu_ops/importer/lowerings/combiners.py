"""The ways in which scatters, windows and StableHLO's elementwise operators join values."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...ir.expr import INT64, Expr, dtype_range, maximum, minimum
from ...ir.graph import Value
from ..builder import Builder, loaded
from .bits import computable, reinterpreted


@dataclass(frozen=True)
class Combiner:
    name: str  # in torch's `scatter_reduce`
    pair: Callable[[Expr, Expr], Expr]  # of the result so far, and the next value
    reduce: Callable[..., Expr]  # of the terms, and the axes
    identity: Callable[[np.dtype], float]


SUM = Combiner("sum", operator.add, Expr.sum, lambda _: 0)
PRODUCT = Combiner("prod", operator.mul, Expr.prod, lambda _: 1)
# As in C++'s std::max and std::min, the first operand wins a tie, or if either is NaN.
LARGEST = Combiner("amax", lambda x, y: maximum(y, x), Expr.amax, lambda dtype: dtype_range(dtype)[0])
LEAST = Combiner("amin", lambda x, y: minimum(y, x), Expr.amin, lambda dtype: dtype_range(dtype)[1])

STABLEHLO_COMBINERS = {
    "STABLEHLO_ADD": SUM,
    "STABLEHLO_MAXIMUM": LARGEST,
    "STABLEHLO_MINIMUM": LEAST,
    "STABLEHLO_MULTIPLY": PRODUCT,
}


def operand_for(b: Builder, combiner: Combiner | None, x: Value) -> Value:
    """In a type that expressions have."""
    return _in_order(b, combiner, computable(b, x))


def result_of(b: Builder, combiner: Combiner | None, y: Value) -> Value:
    """Undoes `operand_for`."""
    return reinterpreted(b, _in_order(b, combiner, y), b.result.dtype, y.shape)


def _in_order(b: Builder, combiner: Combiner | None, x: Value) -> Value:
    """With its top bit flipped, an int64 compares as the uint64 of the same bits does."""
    if b.result.type != "uint64" or combiner not in (LARGEST, LEAST):
        return x
    return b.fused(loaded(x) ^ -(2**63), x.shape, INT64)
