"""Reshapes and permutations that are put off until something needs them, by when most have cancelled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ....ir.indexing import Shape, strides_of
from .draft import BATCH


@dataclass(frozen=True, eq=False)
class Constant:
    """It is stored in whatever layout its reader wants."""

    array: np.ndarray
    is_learned: bool


class Factor(NamedTuple):
    size: int
    stride: int  # in the base, if that were contiguous


@dataclass(frozen=True)
class View:
    """The values of `base`, which has the shape `held`, taken in the order of `factors` and arranged as `shape`."""

    base: Any  # a node, or a Constant
    held: Shape
    factors: tuple[Factor, ...]
    shape: Shape

    @classmethod
    def of(cls, base: Any, shape: Shape) -> Self:
        return cls(base, shape, _merged([Factor(math.prod(shape), 1)]), shape)

    @property
    def is_in_order(self) -> bool:
        return len(self.factors) <= 1

    def reshaped(self, shape: Sequence[int]) -> Self:
        return replace(self, shape=tuple(shape))

    def permuted(self, order: Sequence[int]) -> Self | None:
        """None if the axes cut across the factors."""
        if (groups := self.grouped()) is None:
            return None
        factors = _merged([factor for axis in order for factor in groups[axis]])
        return replace(self, factors=factors, shape=tuple(self.shape[axis] for axis in order))

    def grouped(self) -> list[list[Factor]] | None:
        """The factors of each axis."""
        pending, groups = list(reversed(self.factors)), []
        for size in self.shape:
            group = []
            while size > 1:
                factor = pending.pop()
                part = min(size, factor.size)
                if size % part or factor.size % part:
                    return None
                rest = factor.size // part
                if rest > 1:
                    pending.append(Factor(rest, factor.stride))
                group.append(Factor(part, factor.stride * rest))
                size //= part
            groups.append(group)
        return groups

    def frame(self) -> "Frame | None":
        """None if an axis of the base is shared by several of the view."""
        if (groups := self.grouped()) is None:
            return None
        strides = strides_of(self.held)
        long = [axis for axis, size in enumerate(self.held) if size > 1]
        axes = []
        for group in groups:
            runs = [[n for n in long if stride <= strides[n] < stride * size] for size, stride in group]
            if any(
                math.prod(self.held[n] for n in run) != size or strides[run[-1]] != stride
                for run, (size, stride) in zip(runs, group, strict=True)
            ):
                return None
            axes.append(tuple(n for run in runs for n in run))
        return Frame(self.held, tuple(axes))


@dataclass(frozen=True)
class Frame:
    """A layout to compute in: for each axis of a view, the axes that stand for it in a tensor of the shape `held`."""

    held: Shape
    axes: tuple[Shape, ...]

    @property
    def order(self) -> list[int]:
        """The held axes, in the order of the view. Those that stand for nothing come last."""
        used = [axis for own in self.axes for axis in own]
        return used + [axis for axis in range(len(self.held)) if axis not in used]

    def sizes(self, shape: Shape) -> list[int] | None:
        """What a view of this shape is in the frame. It may broadcast, and a lone axis may have any size."""
        sizes = [1] * len(self.held)
        for own, size in zip(self.axes, shape, strict=True):
            if len(own) == 1:
                sizes[own[0]] = size
            elif size == math.prod(self.held[axis] for axis in own):
                for axis in own:
                    sizes[axis] = self.held[axis]
            elif size != 1:
                return None
        return sizes


def frame_for(operands: Sequence[View], shape: Shape, lone: Sequence[int] = ()) -> Frame:
    """That of the largest operand, if it suits the others and the result. Each `lone` axis must be one held axis."""
    shapes = [shape, *(x.shape for x in operands)]
    for x in sorted(operands, key=lambda x: -math.prod(x.shape)):
        frame = None if isinstance(x.base, Constant) else x.frame()
        if frame and all(len(frame.axes[n]) == 1 for n in lone) and all(frame.sizes(s) is not None for s in shapes):
            return frame
    return plain_frame(tuple(map(max, zip(*shapes, strict=True))), [axis % len(shape) for axis in lone])


def plain_frame(shape: Shape, lone: Sequence[int]) -> Frame:
    """The axes in order. Those of size 1 go, and the batch is set apart from the rows that it was merged with."""
    held: list[int] = []
    axes = []
    for axis, size in enumerate(shape):
        parts = [BATCH, size // BATCH] if size > BATCH and size % BATCH == 0 and axis not in lone else [size]
        parts = parts if size > 1 or axis in lone else []
        axes.append(tuple(range(len(held), len(held) + len(parts))))
        held += parts
    return Frame(tuple(held), tuple(axes))


def moved_last(frame: Frame) -> Frame:
    """The frame with the view's last axis at the end, and with no axis that stands for nothing."""
    kept = [*sorted(axis for own in frame.axes[:-1] for axis in own), *frame.axes[-1]]
    return Frame(tuple(frame.held[axis] for axis in kept), tuple(tuple(map(kept.index, own)) for own in frame.axes))


def with_lone_axes(frame: Frame) -> list[int]:
    """The order of a permutation in which held axes of size 1 serve as the view's, so that no reshape need follow."""
    spare = [axis for axis, size in enumerate(frame.held) if size == 1]
    return [axis for own in frame.axes for axis in (own or ([spare.pop(0)] if spare else []))] + spare


def source_frame(x: View) -> Frame | None:
    """The shape to give the base, so that a permutation of it has the view's axes."""
    if (groups := x.grouped()) is None:
        return None
    by_stride = sorted((factor for group in groups for factor in group), key=lambda factor: -factor.stride)
    return Frame(tuple(size for size, _ in by_stride), tuple(tuple(map(by_stride.index, group)) for group in groups))


def _merged(factors: Sequence[Factor]) -> tuple[Factor, ...]:
    merged: list[Factor] = []
    for size, stride in factors:
        if merged and merged[-1].stride == size * stride:
            merged[-1] = Factor(merged[-1].size * size, stride)
        elif size > 1:
            merged.append(Factor(size, stride))
    return tuple(merged)
