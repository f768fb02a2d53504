"""Tensors as lists of sizes and strides, which kernels walk."""

import math
from collections.abc import Iterable

from .operations import Operand, Reduce, Shape, strides_of

Axis = tuple[int, ...]  # a size, and a stride in each tensor


def merged_axes(outermost_first: Iterable[Axis]) -> tuple[Axis, ...]:
    """Innermost first, and fewer, to save divisions. The sample axis has no end, so any size above 1 stands for it."""
    axes: list[Axis] = []
    for size, *strides in reversed(list(outermost_first)):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1] = axes[-1][0] * size, *axes[-1][1:]
        elif size > 1:
            axes.append((size, *strides))
    return tuple(axes) or ((1, 0),)


def reduction_axes(op: Reduce) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Those that are kept, with the samples, and those that are summed."""
    axes = list(enumerate(zip(op.shape, strides_of(op.shape), strict=True)))
    kept = merged_axes([(2, math.prod(op.shape)), *(axis for index, axis in axes if index not in op.axes)])
    return kept, merged_axes(axis for index, axis in axes if index in op.axes)


def broadcast_strides(operand: Operand, shape: Shape) -> list[int]:
    """Between samples, and then along each axis of `shape`."""
    own = (1,) * (len(shape) - len(operand.shape)) + operand.shape
    strides = [stride * (size > 1) for size, stride in zip(own, strides_of(own), strict=True)]
    return [0 if operand.shared else operand.size, *strides]
