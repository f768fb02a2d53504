"""Operators that look for values among others."""

import math
from collections.abc import Callable

import numpy as np

from ...ir.expr import FLOAT32, INT32, Expr, param, select
from ...ir.indexing import ZERO, clipped, indices, offset_in
from ..builder import Builder, literal, loaded, loaded_at
from ..checks import require
from ..table import ANY, FLOAT, INDICES, QUANTIZED, lowers, same
from .bits import computable, reinterpreted
from .operands import require_type, vector_option


@lowers("BUCKETIZE", "BucketizeOptions", [(kind, "int32") for kind in (*FLOAT, "float64", *INDICES)])
def bucketize(b: Builder) -> None:
    """Integers are compared as float32, as the boundaries are."""
    boundaries = np.array(vector_option(b, "Boundaries"), FLOAT32)
    require(np.array_equal(boundaries, np.sort(boundaries)), "its boundaries must be in order")
    x, table = b.load(0), literal(boundaries)
    b.compute(partition_point(lambda place: ~(x < loaded_at(table, place)), len(boundaries)), b.input(0).shape)


def partition_point(is_before: Callable[[Expr], Expr], count: int) -> Expr:
    """C++'s binary search of that name: the first of `count` places that is not before what is sought."""
    first, length = ZERO, param(count, INT32)
    for _ in range(count.bit_length()):
        half = length >> 1
        goes_up = (length > 0) & is_before(clipped(first + half, count))
        first = select(goes_up, first + half + 1, first)
        length = select(goes_up, length - half - 1, half)
    return first


@lowers("HASHTABLE_LOOKUP", "", same(ANY), at=[2])
def hashtable_lookup(b: Builder) -> None:
    """The first row of each key among the sorted ones, or zeros, and whether it was found."""
    wanted, keys, table = b.input(0), b.input(1), computable(b, b.input(2))
    require_type(b, ("int32",), 0, 1)
    fits = len(wanted.shape) == 1 and keys.shape == table.shape[:1] and table.operand.size and table.shape
    require(fits, f"keys {list(keys.shape)} and values {list(table.shape)} make no table for {list(wanted.shape)}")
    (count,), (height,), width = wanted.shape, keys.shape, math.prod(table.shape[1:])
    first = clipped(partition_point(lambda place: loaded_at(keys, place) < loaded(wanted), height), height)
    rows = b.fused(select(loaded_at(keys, first) == loaded(wanted), first, -1), (count,), INT32)
    row = loaded(rows, (count, 1))
    value = loaded_at(table, offset_in((height, width), (clipped(row, height), indices([width])[0])))
    found = b.fused(select(row >= 0, value, 0), (count, width), table.dtype)
    hits = b.fused(loaded(rows) >= 0, (count,), np.uint8)
    b.define(reinterpreted(b, found, b.result.dtype, (count, *table.shape[1:])), hits)


@lowers("UNIQUE", "UniqueOptions", same((*FLOAT, *QUANTIZED, *INDICES)))
def unique(b: Builder) -> None:
    """The values in the order in which they first occur, and each input's place among them."""
    x = b.constant(0)
    require(x.ndim == 1, f"the input must be a vector, not {list(x.shape)}")
    _, firsts, groups = np.unique(_as_ordered_map_sees(x), return_index=True, return_inverse=True)
    places = firsts.argsort().argsort()[groups].astype(b.subgraph.tensors[b.operator.outputs[1]].dtype)
    b.define(literal(x[np.sort(firsts)]), literal(places))


def _as_ordered_map_sees(x: np.ndarray) -> np.ndarray:
    """LiteRT keeps the values in a std::map, where NaN equals the least so far. If it comes first, all equal it."""
    if x.dtype.kind != "f":
        return x
    return np.zeros_like(x) if np.isnan(x[:1]).any() else np.where(np.isnan(x), np.fmin.accumulate(x), x)
