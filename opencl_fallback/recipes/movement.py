"""Steps that only move bytes, whatever their type: concatenation, strided copies, padding and selections."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tflite_gpu_ops.operations import Concat, Copy, Padding, Problem, Selection, strides_of
from tflite_gpu_ops.recipe import Call, Input
from tflite_gpu_ops.selectors import ConcatVariant

from ..passes import Argument, Pass, PerSample, Recipe, Target, threads

_INPUTS_PER_PASS = 8
_MAX_WALKED_BYTES = 4096
_MAX_UNIT = 16


class _Axis(NamedTuple):
    """Its numbers are those of copy.cl's."""

    size: int
    stride: int
    before: int
    extent: int
    places: np.ndarray | None = None


def concat_recipe(op: Concat, problem: Problem, batch: int, target: Target) -> Recipe:
    variant, rows = target.rules.concat(op, problem), math.prod(problem.output.shape[: op.axis])
    widths, out_width = [operand.nbytes // rows for operand in problem.inputs], problem.output.nbytes // rows
    # One thread is too few for a very long row.
    walks = variant == ConcatVariant.ANY_CHANNELS and out_width <= _MAX_WALKED_BYTES
    macros = {variant.value: True} if walks or variant == ConcatVariant.ALIGNED_CHANNELS else {}
    unit, passes = _MAX_UNIT if walks else math.gcd(_MAX_UNIT, *widths), []
    for first in range(0, len(widths), _INPUTS_PER_PASS):
        parts: list[Argument] = []
        for position in range(first, first + _INPUTS_PER_PASS):
            operand = problem.inputs[position] if position < len(widths) else None
            parts += (
                (Input(position), widths[position], operand.nbytes * (not operand.shared)) if operand else (None, 0, 0)
            )
        start, span = sum(widths[:first]), sum(widths[first : first + _INPUTS_PER_PASS])
        arguments = *parts, Call.OUTPUT, PerSample(1), rows, out_width, start, span, unit
        passes.append(Pass(("concat",), macros, arguments, threads(rows if walks else rows * span // unit)))
    name = "concat_any_axis" if variant == ConcatVariant.UNSUPPORTED else f"concat_{variant}"
    return Recipe(name, "a thread for each pixel" if walks else f"a thread for every {unit} bytes", passes)


def copy_recipe(op: Copy, problem: Problem, batch: int, target: Target) -> Recipe:
    axes = [_Axis(size, stride, 0, size) for size, stride in zip(op.shape, op.strides, strict=True)]
    return _recipe("copy", problem, axes, start=op.offset)


def padding_recipe(op: Padding, problem: Problem, batch: int, target: Target) -> Recipe:
    shape = problem.inputs[0].shape
    return _recipe("pad", problem, list(map(_Axis, problem.output.shape, strides_of(shape), op.before, shape)), op.fill)


def selection_recipe(op: Selection, problem: Problem, batch: int, target: Target) -> Recipe:
    shape = problem.inputs[0].shape
    sizes = enumerate(zip(problem.output.shape, strides_of(shape), shape, strict=True))
    axes = [_Axis(size, stride, 0, extent, op.places.get(axis)) for axis, (size, stride, extent) in sizes]
    return _recipe("select", problem, axes)


def _recipe(name: str, problem: Problem, axes: Sequence[_Axis], fill: float = 0, start: int = 0) -> Recipe:
    """`axes` are outermost first, and count values."""
    dtype = problem.output.dtype
    inner, *outer = _in_bytes(axes, dtype.itemsize)
    start, sample_step = start * dtype.itemsize, problem.inputs[0].nbytes
    unit = math.gcd(_MAX_UNIT, inner.size, inner.before, inner.extent, start, sample_step, *(x.stride for x in outer))
    axes = [_Axis(inner.size // unit, unit, inner.before // unit, inner.extent // unit), *outer]

    head = np.full(_MAX_UNIT // dtype.itemsize, fill, dtype).view(np.int32)
    lists: list[np.ndarray] = []
    numbers: list[int] = []
    for axis in axes:
        numbers += [*axis[:4], 0 if axis.places is None else len(head) + 5 * len(axes) + sum(map(len, lists))]
        lists += [] if axis.places is None else [axis.places]
    table, units = np.concatenate([head, numbers, *lists]).astype(np.int32), problem.output.nbytes // unit
    arguments = Input(0), Call.OUTPUT, table, len(axes), PerSample(units), unit, start, sample_step
    return Recipe(name, f"a thread for every {unit} bytes", [Pass(("copy",), {}, arguments, threads(units))])


def _in_bytes(axes: Sequence[_Axis], itemsize: int) -> list[_Axis]:
    """Innermost first, and merged where an axis only continues the one inside it."""
    merged = [_Axis(itemsize, 1, 0, itemsize)]
    for axis in reversed(axes):
        inner, stride = merged[-1], axis.stride * itemsize
        is_whole = inner.places is None and inner.size == inner.extent
        if is_whole and axis.places is None and stride == inner.size * inner.stride:
            merged[-1] = _Axis(axis.size * inner.size, inner.stride, axis.before * inner.size, axis.extent * inner.size)
        else:
            merged.append(axis._replace(stride=stride))
    return merged
