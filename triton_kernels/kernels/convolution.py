"""Convolutions with a row for each output pixel, and a column for each channel of a group."""

import triton
import triton.language as tl

from .common import as_index, program, slotted, wait_for_input, widened
from .epilogue import finish, finish_pixels, load_epilogue, load_padding, with_bias
from .matrix import below, dot
from .transpose import by_channel, by_row, nchw_offsets


@triton.jit(do_not_specialize=["samples"])
def matrix(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    weights: tl.tensor,
    bias: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Any convolution, as a matrix product. Integer weights are the sum of their int8 planes."""
    chunk, group, strip = program(C) % C.chunks, program(C) // C.chunks % C.groups, program(C) // (C.chunks * C.groups)
    if C.splits > 1:  # that many programs share a tile's depth, and `summed` adds their totals
        split = strip % C.splits
        strip //= C.splits
    first, end = strip * C.block_rows, as_index(samples, C) * C.places
    if C.sample_strips:  # weights differ by sample, so a tile stays within one
        sample = strip // C.sample_strips
        first, end = sample * C.places + strip % C.sample_strips * C.block_rows, (sample + 1) * C.places
        weights += sample * C.weights_stride
        if bias is not None:
            bias += sample * C.bias_stride
    row = first + tl.arange(0, C.block_rows)[:, None]
    column = chunk * C.block_columns + tl.arange(0, C.block_columns)[None, :]
    channel, is_row = group * C.group_columns + column, row < end
    has_weights = below(column, C.stored_columns, C.block_columns)
    constants, padding = load_epilogue(words, channel, C), load_padding(words, x, C)
    weights += (group * C.stored_columns + column) * C.column_stride
    x += group * C.group_depth * (C.height * C.width if C.input_is_nchw else 1)
    wait_for_input(C)

    total = tl.zeros((C.block_rows, C.block_columns), tl.float32 if C.is_float else tl.int32)
    for turn in tl.range(0, C.depth // C.splits, C.block_depth, loop_unroll_factor=C.unrolled):
        start = turn
        if C.splits > 1:
            start += split * (C.depth // C.splits)
        seen = _head_step(other, row, is_row, start, C) if C.has_head else read_step(x, row, is_row, start, padding, C)
        across = start + tl.arange(0, C.block_depth)[:, None]
        cells, is_cell = weights + as_index(across, C) * C.depth_stride, below(across, C.stored_depth, C.block_depth)
        for plane in tl.static_range(C.planes):
            total = dot(seen, tl.load(cells + plane * C.plane_size, has_weights & is_cell, 0), total, C)

    is_column = below(column, C.group_columns, C.block_columns)
    if C.splits > 1:
        tl.store(y + (row * C.splits + split) * C.out_channels + channel, total, is_row & is_column)
    else:
        _store(total, constants, other, y, words, bias, row, channel, is_row, is_column, C)


@triton.jit(do_not_specialize=["samples"])
def summed(
    x: tl.tensor, other: tl.tuple, y: tl.tensor, words: tl.tensor, samples: int, bias: tl.tensor, C: tl.constexpr
) -> None:
    """Ends a product whose depth was split. x is [rows, splits, channels]."""
    row = program(C) // C.chunks * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    channel = program(C) % C.chunks * C.block_columns + tl.arange(0, C.block_columns)[None, :]
    is_row = row < as_index(samples, C) * C.places
    is_column = below(channel, C.out_channels, C.block_columns)
    constants = load_epilogue(words, channel, C)
    wait_for_input(C)

    total = tl.zeros((C.block_rows, C.block_columns), tl.float32)
    for split in tl.static_range(C.splits):
        total += tl.load(x + (row * C.splits + split) * C.out_channels + channel, is_row & is_column, 0)
    _store(total, constants, other, y, words, bias, row, channel, is_row, is_column, C)


@triton.jit
def _store(
    total: tl.tensor,
    constants: tl.tuple,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    is_row: tl.tensor,
    is_column: tl.tensor,
    C: tl.constexpr,
) -> None:
    if bias is not None:
        total = with_bias(total, widened(tl.load(bias + channel, is_column, 0)))
    offset, stored = row * C.out_channels + channel, is_row & is_column
    if C.output_is_nchw:
        tl.static_assert(words is None)
        offset = nchw_offsets(row, channel, C.places, C.out_channels)
        total, stored = by_channel(total, C.places), by_channel(stored, C.places)
        value = finish(total, constants, words, other, offset, stored, C)
    else:
        value = finish_pixels(total, constants, words, other, (row, is_row, channel, is_column), C.out_channels, C)
    tl.store(y + slotted(offset, C), value, stored)


@triton.jit
def _head_step(other: tl.tuple, row: tl.tensor, is_row: tl.tensor, start: tl.tensor, C: tl.constexpr) -> tl.tensor:
    k = start + tl.arange(0, C.block_depth)[None, :]
    is_channel = below(k, C.depth, C.block_depth)
    value = tl.where(is_channel, C.head(None, other, row, is_row, k, is_channel, C), 0)
    return tl.broadcast_to(value, (C.block_rows, C.block_depth))


@triton.jit(do_not_specialize=["samples"])
def constants(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    weights: tl.tensor,
    bias: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A few float weights, unrolled, with all outputs of a pixel in one program."""
    row = program(C) * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    channel, is_row = tl.arange(0, C.block_columns)[None, :], row < as_index(samples, C) * C.places
    wait_for_input(C)
    store_directly(x, other, y, words, weights, bias, row, channel, is_row, channel < C.out_channels, C)


@triton.jit
def store_directly(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    is_row: tl.tensor,
    is_channel: tl.tensor,
    C: tl.constexpr,
) -> None:
    """One float product at a time. `row` and `channel` broadcast, and weights are [out_channels, depth]."""
    offset, stored, padding = result_offsets(row, channel, C), is_row & is_channel, load_padding(words, x, C)
    total = tl.zeros(offset.shape, tl.float32)
    for start in range(0, C.depth, C.unrolled):
        for step in tl.static_range(C.unrolled):
            k = start + step
            offsets, is_inside = _window_offsets(row, _cell_of(k, C.channels, C), is_row, C)
            seen = tl.load(x + offsets, is_inside, padding)
            total += widened(seen) * widened(tl.load(weights + channel * C.depth + k, is_channel, 0))
    if bias is not None:
        total += widened(tl.load(bias + channel, is_channel, 0))
    tl.store(y + offset, finish(total, load_epilogue(words, channel, C), words, other, offset, stored, C), stored)


@triton.jit
def result_offsets(row: tl.tensor, channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.output_is_nchw:
        return (row // C.places * C.out_channels + channel) * C.places + row % C.places
    else:
        return row * C.out_channels + channel


@triton.jit
def read_step(
    x: tl.tensor, row: tl.tensor, is_row: tl.tensor, start: tl.tensor, padding: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The left factor of one step of the matrix product."""
    k = start + tl.arange(0, C.block_depth)[None, :]
    mask = is_row & below(k, C.depth, C.block_depth)
    if C.input_is_nchw and not C.is_pointwise:
        return _read_planes(x, row, k, mask, C)
    elif C.input_is_nchw:
        seen = tl.load(x + nchw_offsets(row, as_index(k, C), C.places, C.channels), by_channel(mask, C.places), 0)
        return by_row(seen, C.block_rows, C.block_depth)
    elif C.is_pointwise:
        return tl.load(x + row * C.channels + k, mask, 0)
    elif C.group_depth % C.block_depth == 0:  # the step stays within a tap
        tap = start // C.group_depth
        return read_window(x, row, tap, k - tap * C.group_depth, mask, padding, C)
    else:
        return read_window(x, row, k // C.group_depth, k % C.group_depth, mask, padding, C)


@triton.jit
def read_window(
    x: tl.tensor,
    row: tl.tensor,
    tap: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    padding: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    offsets, mask = _window_offsets(row, (tap // C.kernel_width, tap % C.kernel_width, channel), mask, C)
    return tl.load(x + offsets, mask, padding)


@triton.jit
def _read_planes(x: tl.tensor, row: tl.tensor, k: tl.tensor, mask: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Windows of NCHW images."""
    offsets, mask = _window_offsets(row, _cell_of(k, C.group_depth, C), mask, C)
    if C.has_taps_inside and C.stride_x == C.kernel_width and C.kernel_width > 1:  # a patch's line lies together
        return tl.load(x + offsets, mask, 0)
    else:
        run: tl.constexpr = C.out_width if C.stride_x == 1 else 1
        return by_row(tl.load(x + by_channel(offsets, run), by_channel(mask, run), 0), C.block_rows, C.block_depth)


@triton.jit
def _cell_of(k: tl.tensor, channels: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The line, the column and the channel of a filter's k-th weight."""
    if C.has_taps_inside:
        return k // C.kernel_width % C.kernel_height, k % C.kernel_width, k // (C.kernel_height * C.kernel_width)
    else:
        return k // channels // C.kernel_width, k // channels % C.kernel_width, k % channels


@triton.jit
def _window_offsets(row: tl.tensor, cell: tl.tuple, mask: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """With the mask, less the padding."""
    down, right, channel = cell[0] * C.dilation_y - C.pad_top, cell[1] * C.dilation_x - C.pad_left, cell[2]
    top, left = row // C.out_width % C.out_height * C.stride_y, row % C.out_width * C.stride_x
    if C.input_is_nchw:
        anchor = (row // C.places * (C.channels * C.height) + top) * C.width + left
        shift = (as_index(channel, C) * C.height + down) * C.width + right
    else:
        anchor = ((row // (C.out_width * C.out_height) * C.height + top) * C.width + left) * C.channels
        shift = (as_index(down, C) * C.width + right) * C.channels + channel
    if C.pads:
        mask &= ((top + down).to(tl.uint32) < C.height) & ((left + right).to(tl.uint32) < C.width)
    return anchor + shift, mask
