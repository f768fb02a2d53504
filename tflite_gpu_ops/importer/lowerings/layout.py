"""Operators that rearrange, repeat or pad a tensor."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...ir.expr import select
from ...ir.graph import Value
from ...ir.indexing import clipped, indices, offset_in, strides_of
from ...ir.operations import Pad, Take
from ..builder import Builder, literal, loaded, loaded_at
from ..checks import checked_axis, require
from ..schema.model_generated import MirrorPadMode
from ..table import ANY, FLOAT, INDICES, QUANTIZED, lowers, same
from .slicing import sliced

_PADDED = *FLOAT, *QUANTIZED, *INDICES, "bool"
_DIAGONAL = *FLOAT, *QUANTIZED, *INDICES, "uint32"
Pads = Sequence[tuple[int, int]]


@lowers("TRANSPOSE", "", same(ANY))
def transpose(b: Builder) -> None:
    x = b.input(0)
    order = [checked_axis(axis, len(x.shape)) for axis in b.integers(1)]
    require(sorted(order) == list(range(len(x.shape))), f"{order} is no order of the axes of {list(x.shape)}")
    b.define(b.permuted(x, order))


@lowers("TILE", "", same(ANY))
def tile(b: Builder) -> None:
    x, shape = b.input(0), [size * times for size, times in zip(b.input(0).shape, b.integers(1), strict=True)]
    repeated = [size for pair in zip(b.integers(1), x.shape, strict=True) for size in pair]
    strides = [step for stride in strides_of(x.shape) for step in (0, stride)]
    b.define(b.strided(x, repeated, strides, result_shape=shape))


@lowers("SPACE_TO_DEPTH", "SpaceToDepthOptions", same(ANY))
def space_to_depth(b: Builder) -> None:
    (images, height, width, channels), block = b.input(0).shape, b.options["BlockSize"]
    blocks = b.permuted(
        b.input(0), (0, 1, 3, 2, 4, 5), (images, height // block, block, width // block, block, channels)
    )
    b.define(b.reshaped(blocks, (images, height // block, width // block, channels * block**2)))


@lowers("DEPTH_TO_SPACE", "DepthToSpaceOptions", same(ANY))
def depth_to_space(b: Builder) -> None:
    b.define(spread_channels(b, b.input(0), b.options["BlockSize"], b.options["BlockSize"]))


def spread_channels(b: Builder, x: Value, down: int, across: int) -> Value:
    images, height, width, channels = x.shape
    blocks = b.permuted(x, (0, 1, 3, 2, 4, 5), (images, height, width, down, across, channels // (down * across)))
    return b.reshaped(blocks, (images, height * down, width * across, channels // (down * across)))


@lowers("SPACE_TO_BATCH_ND", "", same(ANY))
def space_to_batch(b: Builder) -> None:
    blocks, count = b.integers(1), len(b.integers(1))
    x = padded(b, b.input(0), [(0, 0), *_pairs(b, 2), (0, 0)], _zero(b))
    sizes = [size // block for size, block in zip(x.shape[1:-1], blocks, strict=True)]
    split = x.shape[0], *itertools.chain(*zip(sizes, blocks, strict=True)), x.shape[-1]
    moved = b.permuted(x, [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)], split)
    b.define(b.reshaped(moved, (x.shape[0] * math.prod(blocks), *sizes, x.shape[-1])))


@lowers("BATCH_TO_SPACE_ND", "", same(ANY))
def batch_to_space(b: Builder) -> None:
    x, blocks, count = b.input(0), b.integers(1), len(b.integers(1))
    images, order = x.shape[0] // math.prod(blocks), ((count + 1 + axis, axis) for axis in range(count))
    moved = b.permuted(x, [count, *itertools.chain(*order), 2 * count + 1], (*blocks, images, *x.shape[1:]))
    shape = images, *(size * block for size, block in zip(x.shape[1:-1], blocks, strict=True)), x.shape[-1]
    crops = zip(shape, [(0, 0), *_pairs(b, 2), (0, 0)], strict=True)
    b.define(sliced(b, b.reshaped(moved, shape), [range(before, size - after) for size, (before, after) in crops]))


@lowers("PAD", "", same(_PADDED))
@lowers("PADV2", "", same(_PADDED))
def pad(b: Builder) -> None:
    x, pads = b.input(0), _pairs(b, 1)
    if not b.has(2) or b.input(2).constant is not None:
        return b.define(padded(b, x, pads, b.constant(2).item() if b.has(2) else _zero(b)))
    inside = padded(b, b.broadcast(literal(np.array(True)), x.shape), pads, False)
    b.compute(select(loaded(inside), loaded(padded(b, x, pads, 0)), loaded(b.reshaped(b.input(2), ()))), inside.shape)


def padded(b: Builder, x: Value, pads: Pads, fill: float) -> Value:
    shape = [before + size + after for size, (before, after) in zip(x.shape, pads, strict=True)]
    if not x.operand.size:
        return b.broadcast(literal(np.array(fill, x.dtype)), tuple(shape))
    return b.add(Pad(tuple(before for before, _ in pads), fill), [x], shape, x.dtype) if any(map(any, pads)) else x


@lowers("MIRROR_PAD", "MirrorPadOptions", same(ANY))
def mirror_pad(b: Builder) -> None:
    x, reflects = b.input(0), b.options["Mode"] == MirrorPadMode.REFLECT
    for axis, (size, pads) in enumerate(zip(x.shape, _pairs(b, 1), strict=True)):
        if any(pads):
            require(max(pads) <= size - reflects, f"{max(pads)} values cannot be mirrored from {size}")
            places = np.pad(np.arange(size), pads, "reflect" if reflects else "symmetric")
            shape = *x.shape[:axis], *places.shape, *x.shape[axis + 1 :]
            x = b.add(Take({axis: places}), [x], shape)
    b.define(x)


@lowers("MATRIX_DIAG", "", same(_DIAGONAL))
def matrix_diag(b: Builder) -> None:
    """The other cells are a stored 0, whatever the zero point."""
    x = b.input(0)
    require(x.shape, "the input must not be a scalar")
    *_, row, column = indices(shape := (*x.shape, x.shape[-1]))
    b.compute(select(row == column, loaded(x, (*x.shape, 1)), 0), shape)


@lowers("MATRIX_SET_DIAG", "", same(_DIAGONAL, 2))
def matrix_set_diag(b: Builder) -> None:
    x, diagonal = b.input(0), b.input(1)
    fits = len(x.shape) >= 2 and diagonal.shape == (*x.shape[:-2], min(x.shape[-2:]))
    require(fits, f"{list(diagonal.shape)} is no diagonal of {list(x.shape)}")
    *matrix, row, column = indices(x.shape)
    value = loaded_at(diagonal, offset_in(diagonal.shape, [*matrix, clipped(row, diagonal.shape[-1])]))
    b.compute(select(row == column, value, loaded(x)), x.shape)


def _pairs(b: Builder, position: int) -> Pads:
    numbers = b.integers(position)
    require(min(numbers, default=0) >= 0, "padding and cropping must not be negative")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _zero(b: Builder) -> int:
    parameters = b.result.quantization
    return int(parameters.zero_points[0]) if parameters and b.result.type in QUANTIZED else 0
