"""Operators that take a tensor apart, and those that join tensors."""

import math
from collections.abc import Sequence

import numpy as np

from ...ir.expr import INT32, param, select
from ...ir.graph import Value
from ...ir.indexing import clipped, indices, offset_in, strides_of
from ...ir.operations import Concat
from ...quantization.profiles import Feature
from ..builder import Builder, loaded_at
from ..checks import affine, checked_axis, require
from ..table import ANY, FLOAT, INDICES, QUANTIZED, lowers, same


def sliced(b: Builder, x: Value, ranges: Sequence[range]) -> Value:
    strides = strides_of(x.shape)
    steps, starts = zip(*((r.step * s, r.start * s) for r, s in zip(ranges, strides, strict=True)), (0, 0), strict=True)
    return b.strided(x, list(map(len, ranges)), steps[:-1], sum(starts))


def narrowed(b: Builder, x: Value, axis: int, start: int, size: int) -> Value:
    require(0 <= start <= start + size <= x.shape[axis], f"{size} values from {start} do not fit {list(x.shape)}")
    return sliced(b, x, [range(start, start + size) if at == axis else range(n) for at, n in enumerate(x.shape)])


@lowers("SLICE", "", same(ANY))
def slice_(b: Builder) -> None:
    x, begins, sizes = b.input(0), b.integers(1), b.integers(2)
    ranges = [range(at, n if size == -1 else at + size) for n, at, size in zip(x.shape, begins, sizes, strict=True)]
    fits = all(0 <= r.start <= r.stop <= n for r, n in zip(ranges, x.shape, strict=True))
    require(fits, f"{sizes} values from {begins} do not fit {list(x.shape)}")
    b.define(sliced(b, x, ranges))


@lowers("STRIDED_SLICE", "StridedSliceOptions", same(ANY))
def strided_slice(b: Builder) -> None:
    """It is numpy's indexing. With `offset`, an end counts from its begin."""
    x, entries = b.input(0), list(zip(*map(b.integers, (1, 2, 3)), strict=True))
    masks = [b.options[f"{name}Mask"] for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")]
    b.profile.needs(Feature.NEW_AXES_OR_ELLIPSIS, masks[2] or masks[3])
    flags = [[mask >> position & 1 for mask in masks] for position in range(len(entries))]
    skipped = len(x.shape) - sum(not (is_ellipsis or is_new) for _, _, is_ellipsis, is_new, _ in flags)
    require(skipped >= 0, f"it has more indices than {list(x.shape)} has axes")
    require(
        (masks[2] | masks[3]) >> len(entries) == 0, f"its ellipsis or a new axis is past its {len(entries)} indices"
    )
    require(masks[2].bit_count() <= 1, "it has more than one ellipsis")
    require(skipped or masks[2] in (0, 1 << len(entries) >> 1), "an ellipsis before an index must span some axis")
    require(
        not (b.options["Offset"] and (skipped or masks[2] or masks[3])), "with offset, it needs one index for each axis"
    )
    ranges: list[range] = []
    shape: list[int] = []
    for (begin, end, step), (from_start, to_end, is_ellipsis, is_new, shrinks) in zip(entries, flags, strict=True):
        if is_ellipsis or is_new:
            sizes = x.shape[len(ranges) :][:skipped] if is_ellipsis else ()
            ranges += map(range, sizes)
            shape += sizes if is_ellipsis else [1]
            continue
        whole = range(x.shape[len(ranges)])
        part = whole[None if from_start else begin :: step]
        if not (shrinks or to_end):
            part = whole[None if from_start else begin : end + part.start * b.options["Offset"] : step]
        if b.options["Offset"] and not shrinks:  # LiteRT sizes the result by the count alone
            require(len(part) == len(range(0, end, step)), f"{end} values from {begin} do not fit {list(x.shape)}")
        require(step > 0 or not shrinks, "an axis that it drops must have a positive stride")
        require(part or not shrinks, f"the index {begin} does not fit {list(x.shape)}")
        ranges.append(part[:1] if shrinks else part)
        shape += [] if shrinks else [len(part)]
    rest = x.shape[len(ranges) :]
    b.define(b.reshaped(sliced(b, x, [*ranges, *map(range, rest)]), [*shape, *rest]))


@lowers("REVERSE_V2", "", same(ANY))
def reverse(b: Builder) -> None:
    x = b.input(0)
    axes = {checked_axis(axis, len(x.shape)) for axis in b.integers(1)}
    b.define(sliced(b, x, [range(size)[:: -1 if axis in axes else 1] for axis, size in enumerate(x.shape)]))


@lowers(
    "REVERSE_SEQUENCE",
    "ReverseSequenceOptions",
    [(kind, index, kind) for kind in (*FLOAT, *QUANTIZED, *INDICES) if kind != "int8" for index in INDICES],
)
def reverse_sequence(b: Builder) -> None:
    """Each sequence is reversed up to its own length. A negative one reverses nothing."""
    x, lengths, time, batch = b.input(0), b.input(1), b.options["SeqDim"], b.options["BatchDim"]
    require(time != batch and {time, batch} <= set(range(len(x.shape))), f"{time} and {batch} are not two of its axes")
    require(lengths.shape == (x.shape[batch],), f"lengths {list(lengths.shape)} do not fit {list(x.shape)}")
    b.fail_where(b.load(1) > param(x.shape[time], INT32), f"a length is above {x.shape[time]}")
    places = indices(x.shape)
    length, step = loaded_at(lengths, places[batch]), places[time]
    places[time] = clipped(select(step < length, length - 1 - step, step), x.shape[time])
    b.compute(loaded_at(x, offset_in(x.shape, places)), x.shape)


@lowers("SPLIT", "", same(ANY), at=[1])
def split(b: Builder) -> None:
    x, (axis,), count = b.input(1), b.integers(0), len(b.operator.outputs)
    axis = checked_axis(axis, len(x.shape))
    b.define(*_pieces(b, x, axis, [x.shape[axis] // count] * count))


@lowers("SPLIT_V", "", same(ANY))
def split_v(b: Builder) -> None:
    x, sizes, (axis,) = b.input(0), b.integers(1), b.integers(2)
    axis = checked_axis(axis, len(x.shape))
    b.define(*_pieces(b, x, axis, [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]))


@lowers("UNPACK", "UnpackOptions", same(ANY))
def unpack(b: Builder) -> None:
    x = b.input(0)
    axis = checked_axis(b.options["Axis"], len(x.shape))
    pieces = _pieces(b, x, axis, [1] * len(b.operator.outputs))
    b.define(*(b.reshaped(piece, x.shape[:axis] + x.shape[axis + 1 :]) for piece in pieces))


def _pieces(b: Builder, x: Value, axis: int, sizes: list[int]) -> list[Value]:
    fits = sum(sizes) == x.shape[axis] and len(sizes) == len(b.operator.outputs)
    require(fits, f"axis {axis} of {list(x.shape)} does not split into its {len(b.operator.outputs)} outputs")
    return [narrowed(b, x, axis, int(end) - size, size) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


@lowers("CONCATENATION", "ConcatenationOptions", same(ANY))
def concatenation(b: Builder) -> None:
    inputs = [b.reshaped(x, (1,)) if not x.shape else x for x in _in_result_scale(b)]
    b.define(_joined(b, inputs, checked_axis(b.options["Axis"], len(inputs[0].shape))))


@lowers("PACK", "PackOptions", same(ANY))
def pack(b: Builder) -> None:
    axis = checked_axis(b.options["Axis"], len(b.input(0).shape) + 1)
    b.define(_joined(b, [b.reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in b.inputs], axis))


def _joined(b: Builder, inputs: list[Value], axis: int) -> Value:
    kinds = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :], x.dtype) for x in inputs}
    require(len(kinds) == 1, "the inputs must have one type, and differ in shape on the one axis only")
    shape = list(inputs[0].shape)
    shape[axis] = sum(x.shape[axis] for x in inputs)
    filled = [x for x in inputs if math.prod(x.shape)]
    return filled[0] if len(filled) == 1 else b.add(Concat(axis), filled, shape)


def _in_result_scale(b: Builder) -> list[Value]:
    """Only uint8 inputs may have scales of their own."""
    inputs = b.inputs
    for position, x in enumerate(inputs):
        if b.result.type == "uint8" and b.result.is_quantized and affine(b.tensor(position)) != affine(b.result):
            inputs[position] = b.looked_up(x, b.profile.concatenated(affine(b.tensor(position)), affine(b.result)))
    return inputs
