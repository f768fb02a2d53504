"""Slices that move from turn to turn but keep their shape, as `x[:, t]` and JAX's `dynamic_slice` do."""

import functools
import operator
from typing import NamedTuple

import numpy as np

from ....ir.expr import INT32, TRUE, Expr, constant, select
from ....ir.graph import Value
from ....ir.indexing import affine, clipped, indices, offset_in
from ...builder import Builder, loaded, loaded_at
from ...checks import NeedsValueError
from ..slicing import slice_, strided_slice


class Check(NamedTuple):
    """Two uint8 flags of one turn."""

    misfit: Value  # an operator was lowered on an assumption that does not hold
    is_outside: Value  # it reaches past the end of a tensor, which is a fault


def add_check(b: Builder, checks: list[Check], assumed: list[Expr], is_outside: Expr, message: str) -> None:
    flags = ~functools.reduce(operator.and_, assumed, TRUE), is_outside
    checks.append(Check(*(b.fused(flag, (1,), np.uint8) for flag in flags)))
    b.fail_where(loaded(checks[-1].is_outside) != 0, message)


def entry(vector: Value, position: int) -> Expr:
    return loaded_at(vector, constant(position, INT32))


def moving_slice(checks: list[Check], b: Builder) -> None:
    """An axis that is taken to its end is assumed to be taken whole."""
    x, begins, sizes = b.input(0), b.input(1), b.integers(2)
    if begins.operand.shared:
        return slice_(b)
    shape = [whole if size == -1 else size for whole, size in zip(x.shape, sizes, strict=True)]
    rooms = [whole - size for whole, size in zip(x.shape, shape, strict=True)]
    if not (_is_vector(begins, len(shape)) and shape and min(shape) > 0 and min(rooms) >= 0):
        raise NeedsValueError
    starts = [entry(begins, axis) for axis in range(len(shape))]
    assumed = [start == 0 for start, size in zip(starts, sizes, strict=True) if size == -1]
    outside = ((start < 0) | (start > room) for start, room in zip(starts, rooms, strict=True))
    add_check(b, checks, assumed, functools.reduce(operator.or_, outside), f"{sizes} values do not fit {list(x.shape)}")
    places = [
        affine([(at, 1), (clipped(start, room + 1), 1)]) if room else at
        for at, start, room in zip(indices(shape), starts, rooms, strict=True)
    ]
    b.compute(loaded_at(x, offset_in(x.shape, places)), shape)


def moving_index(b: Builder) -> None:
    """A STRIDED_SLICE that takes each axis whole, or drops it."""
    x, begins, ends, strides = b.input(0), b.input(1), b.input(2), b.integers(3)
    if begins.operand.shared and ends.operand.shared:
        return strided_slice(b)
    from_start, to_end, shrinks = (b.options[f"{name}Mask"] for name in ("Begin", "End", "ShrinkAxis"))
    is_plain = set(strides) == {1} and not any(b.options[name] for name in ("EllipsisMask", "NewAxisMask", "Offset"))
    dropped = [axis for axis in range(len(strides)) if (shrinks >> axis) & 1]
    are_whole = all(((from_start & to_end) >> axis) & 1 for axis in range(len(strides)) if axis not in dropped)
    fits = len(strides) <= len(x.shape) and all(_is_vector(each, len(strides)) for each in (begins, ends))
    if not (is_plain and are_whole and fits and x.operand.size):
        raise NeedsValueError
    places = indices([1 if axis in dropped else size for axis, size in enumerate(x.shape)])
    for axis in dropped:
        if not (from_start >> axis) & 1:
            at, size = entry(begins, axis), x.shape[axis]
            b.fail_where(at >= size, f"an index does not fit {list(x.shape)}")
            places[axis] = clipped(select(at < 0, at + size, at), size)
    b.compute(loaded_at(x, offset_in(x.shape, places)), [n for axis, n in enumerate(x.shape) if axis not in dropped])


def _is_vector(x: Value, length: int) -> bool:
    return x.shape == (length,) and x.dtype.kind == "i"
