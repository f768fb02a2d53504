"""Operations as expressions, so that they can join a fused region, or run where a back end has no kernel for them."""

import functools
import operator

import numpy as np

from .dtypes import is_floating
from .epilogue import ACCUMULATOR, Epilogue
from .expr import FLOAT32, INT32, INT64, TRUE, Expr, is_computable, param, select
from .indexing import (
    ZERO,
    affine,
    axes_in,
    clipped,
    divided,
    index,
    indices,
    load,
    load_all,
    offset_in,
    pick,
    store,
    substituted,
    unravelled,
    within,
)
from .operations import Convolution, Copy, DynamicConvolution, Fused, Operand, Pad, Problem, Resize, Shape, Take
from .regions import loads_in
from .stages import apply_epilogue


def elementwise(
    name: str, epilogue: Epilogue, inputs: tuple[Operand, ...], shape: Shape, channel_axis: int | None = None
) -> Fused:
    """An epilogue alone. Its input and its residual broadcast to `shape`."""
    x, *residual = (load_all(position, each.dtype, each.shape) for position, each in enumerate(inputs))
    places = indices(shape)
    value = apply_epilogue(x, epilogue, ZERO if channel_axis is None else places[channel_axis], *residual)
    value = value.cast(epilogue.dtype if epilogue.table is None else epilogue.table.dtype)
    return Fused(name, (store(0, offset_in(shape, places), value),), epilogue if channel_axis is None else None)


def expanded(problem: Problem) -> Fused | None:
    op = problem.operation
    if isinstance(op, Fused):
        return op
    if not all(is_computable(x.dtype) for x in problem.inputs):
        return None
    shape = op.shape if isinstance(op, Copy) else problem.output.shape
    match op:
        case Copy():
            name, value = "copy", _read(problem, 0, affine(zip(indices(shape), op.strides, strict=True), op.offset))
        case Pad():
            name, value = "pad", _padded(op, problem)
        case Take():
            name, value = "take", _taken(op, problem)
        case Resize():
            name, value = "resize_bilinear", _resized(op, problem)
        case Convolution() | DynamicConvolution() if problem.inputs[0].dtype.itemsize == 1:
            name, (shape, value) = "convolution_by_sums", _convolved(op, problem)
        case _:
            return None
    return Fused(name, (store(0, offset_in(shape, indices(shape)), value),))


def _read(problem: Problem, position: int, place: Expr, mask: Expr = TRUE) -> Expr:
    x = problem.inputs[position]
    return load(position, x.dtype, x.size, place, mask)


def _padded(op: Pad, problem: Problem) -> Expr:
    x = problem.inputs[0]
    places = [affine([(at, 1)], -before) for at, before in zip(indices(problem.output.shape), op.before, strict=True)]
    inside = functools.reduce(operator.and_, map(within, places, x.shape))
    value = _read(problem, 0, offset_in(x.shape, places), inside)
    return select(inside, value, param(op.fill, value.dtype).cast(value.dtype))


def _taken(op: Take, problem: Problem) -> Expr:
    x, places = problem.inputs[0], indices(problem.output.shape)
    for axis, wanted in op.places.items():
        places[axis] = _listed(wanted, places[axis], x.shape[axis])
    return _read(problem, 0, offset_in(x.shape, places))


def _listed(places: np.ndarray, at: Expr, size: int) -> Expr:
    repeats = len(places) // size
    if repeats and np.array_equal(places, np.arange(size).repeat(repeats)):
        return divided(at, repeats)[0]
    return clipped(pick(places.astype(INT32), at), size)


def _resized(op: Resize, problem: Problem) -> Expr:
    x, (image, row, column, channel) = problem.inputs[0], indices(problem.output.shape)
    rows, downs, columns, acrosses = op.tables
    kind = FLOAT32 if not op.fraction_bits else INT32 if x.dtype.itemsize == 1 else INT64
    lines, pixels = [_listed(at, row, x.shape[1]) for at in rows], [_listed(at, column, x.shape[2]) for at in columns]
    (top_left, top_right), (bottom_left, bottom_right) = (
        [_read(problem, 0, offset_in(x.shape, (image, line, pixel, channel))).cast(kind) for pixel in pixels]
        for line in lines
    )
    top, bottom = (pick(weights.astype(kind), row) for weights in downs)
    left, right = (pick(weights.astype(kind), column) for weights in acrosses)
    if op.fraction_bits:
        total = (top_left * top + bottom_left * bottom) * left + (top_right * top + bottom_right * bottom) * right
        if op.ties_away:
            total = total + (total >> (8 * kind.itemsize - 1))
        return ((total + 2 ** (op.fraction_bits - 1)) >> op.fraction_bits).cast(x.dtype)
    if op.lerps:
        upper = top_left + (top_right - top_left) * right
        return upper + (bottom_left + (bottom_right - bottom_left) * right - upper) * bottom
    # Floats are multiplied and added in LiteRT's order.
    total = (
        top_left * top * left + bottom_left * bottom * left + top_right * top * right + bottom_right * bottom * right
    )
    return total if is_floating(x.dtype) else ((total + 0.5).cast(INT32, fits=True) & 255).cast(x.dtype)


def _convolved(op: Convolution | DynamicConvolution, problem: Problem) -> tuple[Shape, Expr]:
    """Of integers with 32-bit sums. Its taps and inputs are axes after those of the result."""
    window, groups = op.window, op.groups
    shape = *window.output_shape[:3], groups, window.out_channels // groups
    image, row, column, group, member = places = indices(shape)
    channel = offset_in(shape[3:], (group, member))
    filter_shape = window.kernel_height, window.kernel_width, window.channels // groups
    down, across, depth = taps = [index((axis,), size) for axis, size in enumerate(filter_shape)]
    line = affine([(row, window.stride_y), (down, window.dilation_y)], -window.pad_top)
    pixel = affine([(column, window.stride_x), (across, window.dilation_x)], -window.pad_left)
    inside = within(line, window.height) & within(pixel, window.width)
    place = offset_in(window.input_shape, (image, line, pixel, affine([(group, filter_shape[2]), (depth, 1)])))
    x = select(inside, _read(problem, 0, place, inside) - param(op.zero_point, INT32), 0)
    if isinstance(op, Convolution):
        total = (x * pick(op.weights, offset_in(op.weights.shape, (channel, *taps)))).sum(0, 1, 2)
    else:
        weight = _read(problem, 1, affine(zip((channel, *taps), op.weight_strides, strict=True)))
        total = (x * (weight - param(op.weight_zero_point, INT32))).sum(0, 1, 2)
        total = total + _read(problem, 2, channel) if op.has_bias else total
    place = offset_in(shape, places)
    residual = _read(problem, len(problem.inputs) - 1, place) if op.epilogue.residual else None
    value = apply_epilogue(total, op.epilogue, channel, residual)
    if (tail := op.epilogue.tail) is not None:
        (tail,) = unravelled([tail], (axes_in([tail]), place))
        (value,) = substituted([tail], {x: value.cast(x.dtype) for x in loads_in([tail]) if x.value[0] is ACCUMULATOR})
    return shape, value
