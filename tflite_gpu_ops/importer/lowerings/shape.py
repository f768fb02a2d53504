"""Operators that change, give or take a shape, and move no data."""

import math

import numpy as np

from ...ir.operations import View
from ..builder import Builder, literal
from ..checks import broadcast_shape, checked_axis, require
from ..table import ANY, FLOAT, INDICES, lowers, same
from .operands import vector_option


@lowers("RESHAPE", "ReshapeOptions", same(ANY))
def reshape(b: Builder) -> None:
    x, target = b.input(0), _target(b)
    b.limits.check("rank", len(target), "the rank of the result")
    size, known = x.operand.size, math.prod(axis for axis in target if axis != -1)
    if known == 0:  # empty axes are left out on both sides when -1 is worked out
        size, known = math.prod(filter(None, x.shape)), -math.prod(filter(None, target))
    shape = tuple(size // known if axis == -1 else axis for axis in target)
    fits = target.count(-1) <= 1 and min(shape, default=0) >= 0 and math.prod(shape) == x.operand.size
    require(fits, f"the shape {list(x.shape)} cannot become {target}")
    b.emit(View(), [x], shape)


def _target(b: Builder) -> list[int]:
    if b.has(1) and b.tensor(1).type == "int32" and len(b.input(1).shape) == 1:
        return b.integers(1)
    target = vector_option(b, "NewShape")
    return [] if target == [0] else target  # old converters wrote a scalar as [0]


@lowers("SQUEEZE", "SqueezeOptions", same(ANY))
def squeeze(b: Builder) -> None:
    x, named = b.input(0), vector_option(b, "SqueezeDims")
    axes = {checked_axis(axis, len(x.shape)) for axis in named}
    b.define(b.reshaped(x, [size for axis, size in enumerate(x.shape) if (axis not in axes if axes else size != 1)]))


@lowers("EXPAND_DIMS", "", same(ANY))
def expand_dims(b: Builder) -> None:
    x, (axis,) = b.input(0), b.integers(1)
    axis = checked_axis(axis, len(x.shape) + 1)
    b.define(b.reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:])))


@lowers("DENSIFY", "", same((*FLOAT, "float16", "int8")))
def densify(b: Builder) -> None:
    """The reader has done it."""
    b.define(b.input(0))


@lowers("SHAPE", "", [(kind, index) for kind in ANY for index in INDICES])
def shape(b: Builder) -> None:
    b.define(literal(np.array(b.input(0).shape, b.result.dtype)))


@lowers("RANK", "", [(kind, "int32") for kind in ANY])
def rank(b: Builder) -> None:
    b.define(literal(np.array(len(b.input(0).shape), np.int32)))


@lowers("BROADCAST_ARGS", "", same(INDICES, 2))
def broadcast_args(b: Builder) -> None:
    b.define(literal(np.array(broadcast_shape(tuple(b.integers(0)), tuple(b.integers(1))), b.result.dtype)))


@lowers("BROADCAST_TO", "", same(ANY))
def broadcast_to(b: Builder) -> None:
    b.define(b.broadcast(b.input(0), tuple(b.integers(1))))


@lowers("FILL", "", same(ANY), at=[1])
def fill(b: Builder) -> None:
    b.define(b.broadcast(b.reshaped(b.input(1), ()), tuple(b.integers(0))))


@lowers("ZEROS_LIKE", "", same(ANY))
def zeros_like(b: Builder) -> None:
    b.define(b.broadcast(literal(np.zeros((), b.result.dtype)), b.input(0).shape))


@lowers("RANGE", "", same((*FLOAT, *INDICES), 3))
def range_(b: Builder) -> None:
    start, limit, delta = (b.constant(position).reshape(()) for position in range(3))
    require(delta != 0 and (limit - start) / delta >= 0, f"a step of {delta} does not lead from {start} to {limit}")
    count = math.ceil((limit - start) / delta)
    b.limits.check_tensor("the result", (count,), start.itemsize)
    b.define(literal(np.append(start, np.full(count, delta)).cumsum(dtype=start.dtype)[:count]))


@lowers("WHERE", "", [(kind, "int64") for kind in ANY])
def where(b: Builder) -> None:
    b.define(literal(np.argwhere(b.constant(0))))
