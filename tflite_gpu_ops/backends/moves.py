"""Strided copies, padding and takes in one form: units of bytes, whatever their type, found along axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir.indexing import strides_of
from ..ir.operations import Copy, Move, Pad, Problem, Take
from .spec import slot_constants

MAX_UNIT = 16
NAMES = {Copy: "copy", Pad: "pad", Take: "take"}


class MoveAxis(NamedTuple):
    """Index i of the result reads places[i], or else i - before. Outside the extent it takes the fill."""

    size: int
    stride: int  # in bytes
    before: int
    extent: int
    places: np.ndarray | None = None


class ByteMove(NamedTuple):
    axes: list[MoveAxis]  # innermost first, and that one counts units
    unit: int
    start: int  # in bytes, as is the next
    sample_step: int
    fill: np.ndarray  # the words of the largest unit


def move_of(op: Move, problem: Problem) -> ByteMove:
    x, dtype = problem.inputs[0], problem.output.dtype
    inner, *outer = _in_bytes(_axes(op, problem), dtype.itemsize)
    start, sample_step = getattr(op, "offset", 0) * dtype.itemsize, x.nbytes * (not x.shared)
    steps = [*(axis.stride for axis in outer), *(n * dtype.itemsize for n in slot_constants(problem.slot).values())]
    unit = math.gcd(MAX_UNIT, inner.size, inner.before, inner.extent, start, sample_step, *steps)
    axes = [MoveAxis(inner.size // unit, unit, inner.before // unit, inner.extent // unit), *outer]
    fill = np.full(MAX_UNIT // dtype.itemsize, getattr(op, "fill", 0), dtype).view(np.int32)
    return ByteMove(axes, unit, start, sample_step, fill)


def _axes(op: Move, problem: Problem) -> list[MoveAxis]:
    """Outermost first, and counting values."""
    if isinstance(op, Copy):
        return [MoveAxis(size, stride, 0, size) for size, stride in zip(op.shape, op.strides, strict=True)]
    shape = problem.inputs[0].shape
    if isinstance(op, Pad):
        return list(map(MoveAxis, problem.output.shape, strides_of(shape), op.before, shape))
    sizes = enumerate(zip(problem.output.shape, strides_of(shape), shape, strict=True))
    return [MoveAxis(size, stride, 0, extent, op.places.get(axis)) for axis, (size, stride, extent) in sizes]


def _in_bytes(axes: Sequence[MoveAxis], itemsize: int) -> list[MoveAxis]:
    """Innermost first, and merged where an axis only continues the one inside it."""
    merged = [MoveAxis(itemsize, 1, 0, itemsize)]
    for axis in reversed(axes):
        inner, stride = merged[-1], axis.stride * itemsize
        is_whole = inner.places is None and inner.size == inner.extent
        if is_whole and axis.places is None and stride == inner.size * inner.stride:
            merged[-1] = MoveAxis(
                axis.size * inner.size, inner.stride, axis.before * inner.size, axis.extent * inner.size
            )
        else:
            merged.append(axis._replace(stride=stride))
    return merged
