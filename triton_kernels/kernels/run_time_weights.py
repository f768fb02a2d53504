"""8-bit convolutions whose weights are tensors of the run, as in training.

Sizes are arguments, so that a network's layers share a few kernels. Channels are counted in units, a power of two
that divides them, from which Triton learns how wide its loads and stores may be.
"""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input
from .epilogue import finish, load_epilogue, with_bias
from .matrix import dot


@triton.jit(do_not_specialize=["samples"])
def matrix(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    weights: tl.tensor,
    bias: tl.tensor,
    zero_points: tl.tuple,
    sizes: tl.tuple,
    counts: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Weights are OHWI. The sum is Σab - zb·Σa - za·Σb + terms·za·zb, and masked lanes hold the zero points."""
    groups, depth, columns = counts[0], counts[1] * C.depth_unit, counts[2] * C.column_unit
    chunks = tl.cdiv(columns, C.block_columns)
    chunk, group, strip = program(C) % chunks, program(C) // chunks % groups, program(C) // (chunks * groups)
    row = strip * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    column = chunk * C.block_columns + tl.arange(0, C.block_columns)[None, :]
    channel, is_row, is_column = group * columns + column, row < _rows(samples, sizes, C), column < columns
    constants = load_epilogue(words, channel, C)
    x_fill, weight_fill = _stored(zero_points[0], x), _stored(zero_points[1], weights)
    wait_for_input(C)

    total = tl.zeros((C.block_rows, C.block_columns), tl.int32)
    row_sums, column_sums = tl.zeros((C.block_rows, 1), tl.int32), tl.zeros((1, C.block_columns), tl.int32)
    taps: tl.constexpr = C.kernel_height * C.kernel_width
    steps = tl.cdiv(taps * depth, C.block_depth)
    for step in range(steps):
        k = step * C.block_depth + tl.arange(0, C.block_depth)
        is_term = k < taps * depth
        if C.is_pointwise:
            place, is_inside = row * (groups * depth) + k[None, :], is_row
        else:
            tap = (k // depth)[None, :]
            pixel, is_inside = _pixel(row, tap, is_row, sizes, C)
            place = pixel * (groups * depth) + (k[None, :] - tap * depth)
        a = _signed(tl.load(x + group * depth + place, is_inside & is_term[None, :], x_fill))
        b = _signed(tl.load(weights + channel * (taps * depth) + k[:, None], is_column & is_term[:, None], weight_fill))
        total = dot(a, b, total, C)
        column_sums += tl.sum(b.to(tl.int32), 0, keep_dims=True)
        if C.has_weight_zero_point:
            row_sums += tl.sum(a.to(tl.int32), 1, keep_dims=True)
    x_zero, weight_zero = _signed(x_fill).to(tl.int32), _signed(weight_fill).to(tl.int32)
    shares = x_zero * ((steps * C.block_depth).to(tl.int32) * weight_zero - column_sums) - weight_zero * row_sums
    total = with_bias(total, shares + tl.load(bias + channel, is_column, 0))

    offset, stored = row * (groups * columns) + channel, is_row & is_column
    tl.store(y + offset, finish(total, constants, words, other, offset, stored, C), stored)


@triton.jit(do_not_specialize=["samples"])
def depthwise(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    weights: tl.tensor,
    bias: tl.tensor,
    zero_points: tl.tuple,
    sizes: tl.tuple,
    units: int,
    C: tl.constexpr,
) -> None:
    """Weights are [taps, output channels]."""
    channels = units * C.column_unit
    columns = channels * C.multiplier
    chunks = tl.cdiv(columns, C.block_columns)
    row = program(C) // chunks * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    column = program(C) % chunks * C.block_columns + tl.arange(0, C.block_columns)[None, :]
    is_row, is_column = row < _rows(samples, sizes, C), column < columns
    constants, fill = load_epilogue(words, column, C), _stored(zero_points[0], x)
    x_zero, weight_zero = tl.cast(zero_points[0], tl.int32), tl.cast(zero_points[1], tl.int32)
    x += column if C.multiplier == 1 else column // C.multiplier
    wait_for_input(C)

    total = tl.zeros((C.block_rows, C.block_columns), tl.int32) + tl.load(bias + column, is_column, 0)
    for tap in range(C.kernel_height * C.kernel_width):
        pixel, is_inside = _pixel(row, tl.cast(tap, tl.int32), is_row, sizes, C)
        seen = tl.load(x + pixel * channels, is_inside & is_column, fill).to(tl.int32)
        total += (seen - x_zero) * (tl.load(weights + tap * columns + column, is_column, 0).to(tl.int32) - weight_zero)

    offset, stored = row * columns + column, is_row & is_column
    tl.store(y + offset, finish(total, constants, words, other, offset, stored, C), stored)


@triton.jit
def _rows(samples: int, sizes: tl.tuple, C: tl.constexpr) -> tl.tensor:
    return as_index(samples, C) * sizes[0] * sizes[3] * sizes[4]


@triton.jit
def _pixel(row: tl.tensor, tap: tl.tensor, is_row: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The input pixel that a tap sees from an output pixel, and whether it lies inside the image."""
    _, height, width, out_height, out_width, pad_top, pad_left = sizes
    line = row // out_width % out_height * C.stride_y - pad_top + tap // C.kernel_width * C.dilation_y
    across = row % out_width * C.stride_x - pad_left + tap % C.kernel_width * C.dilation_x
    is_inside = is_row & (line >= 0) & (line < height) & (across >= 0) & (across < width)
    return (row // (out_width * out_height) * height + line) * width + across, is_inside


@triton.jit
def _stored(number: int, tensor: tl.tensor) -> tl.tensor:
    return tl.cast(number, tl.int32).to(tensor.dtype.element_ty)


@triton.jit
def _signed(x: tl.tensor) -> tl.tensor:
    """A uint8 less 128."""
    if x.dtype == tl.int8:
        return x
    else:
        return (x ^ 0x80).to(tl.int8, bitcast=True)
