"""Depthwise and narrow groups. A program takes a run of (column, channel) pairs down rows that share lines."""

import triton
import triton.language as tl

from .common import program, slotted, wait_for_input, widened
from .epilogue import finish, load_epilogue, load_padding
from .matrix import centred


@triton.jit(do_not_specialize=["samples"])
def kernel(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    weights: tl.tensor,
    bias: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Integer weights are packed or 32 bits. A dilated height has one row. In NCHW the pairs are (channel, column)."""
    run: tl.constexpr = C.out_width * C.out_channels
    index = program(C) % C.runs * C.block + tl.arange(0, C.block)
    row, image = program(C) // C.runs % C.strips * C.rows, program(C) // (C.runs * C.strips)
    top = row * C.stride_y - C.pad_top
    if C.is_nchw:
        channel = index // C.out_width % C.out_channels
        left = index % C.out_width * C.stride_x - C.pad_left
        x += ((image * C.channels + channel // C.group_columns * C.group_depth) * C.height + top) * C.width + left
        offset = ((image * C.out_channels + channel) * C.out_height + row) * C.out_width + index % C.out_width
    else:
        channel = index % C.out_channels
        left = index // C.out_channels * C.stride_x - C.pad_left
        x += ((image * C.height + top) * C.width + left) * C.channels + channel // C.group_columns * C.group_depth
        offset = (image * C.out_height + row) * run + index
    constants, padding = load_epilogue(words, channel, C), load_padding(words, x, C)
    if C.waits_for_weights:
        wait_for_input(C)
    first = tl.zeros((C.block,), tl.float32 if C.is_float else tl.int32)
    if bias is not None:
        first = widened(tl.load(bias + channel))

    totals = ()
    for _ in tl.static_range(C.rows):
        totals += (first,)
    if C.loops:
        totals = (first + _looped_sum(x, top, left, padding, weights, channel, C),)
    for depth in tl.static_range(0 if C.loops else C.group_depth):
        filters = ()
        for down in tl.static_range(C.kernel_height):
            for right in tl.static_range(C.kernel_width):
                filters += (_weight(weights, channel, down, right, depth, C),)
        if depth == 0 and not C.waits_for_weights:
            wait_for_input(C)
        seen = _lines(x + depth * (C.height * C.width if C.is_nchw else 1), top, left, padding, C)
        totals = _with_products(totals, seen, filters, C)

    pitch: tl.constexpr = C.out_width if C.is_nchw else run
    for r in tl.static_range(C.rows):
        stored = index < tl.where(row + r < C.out_height, run, 0)
        value = finish(totals[r], constants, words, other, offset + r * pitch, stored, C)
        tl.store(y + slotted(offset + r * pitch, C), value, stored)


@triton.jit
def _looped_sum(
    x: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    channel: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Of integers, for one row of outputs."""
    wait_for_input(C)
    total = tl.zeros((C.block,), tl.int32)
    for down in range(C.kernel_height):
        width = tl.where((top + down * C.dilation_y).to(tl.uint32) < C.height, C.width, 0).to(tl.uint32)
        line = x + down * (C.dilation_y * C.width * C.channels)
        for right in tl.range(C.kernel_width, loop_unroll_factor=min(C.kernel_width, 16)):
            inside = (left + right * C.dilation_x).to(tl.uint32) < width
            value = widened(tl.load(line + right * C.dilation_x * C.channels, inside, padding))
            total += value * _weight(weights, channel, down, right, 0, C)
    return total


@triton.jit
def _weight(
    weights: tl.tensor,
    channel: tl.tensor,
    down: tl.tensor,
    right: tl.tensor,
    depth: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """With `C.weight_bits`, the weights are the arrays of `PackedFilters`."""
    if C.weight_bits:
        bit = ((down * C.kernel_width + right) * C.group_depth + depth) * C.weight_bits
        byte = tl.load(weights[0] + channel + bit // 8 * C.out_channels).to(tl.int32)
        weight = (byte << (32 - C.weight_bits - bit % 8)) >> (32 - C.weight_bits)
        if C.is_float:
            weight = centred(weight, 0)
        if C.has_zero_points:
            weight -= tl.load(weights[1] + channel)
        if C.has_scales:
            weight *= tl.load(weights[2] + channel)
        return widened(weight.to(tl.float16)) if C.has_half_weights else weight
    else:
        cell = down * C.weight_strides[1] + right * C.weight_strides[2] + depth * C.weight_strides[3]
        return widened(tl.load(weights + channel * C.weight_strides[0] + cell))


@triton.jit
def _lines(x: tl.tensor, top: tl.tensor, left: tl.tensor, padding: tl.tensor, C: tl.constexpr) -> tl.tuple:
    pitch: tl.constexpr = 1 if C.is_nchw else C.channels
    seen = ()
    for line in tl.static_range((C.rows - 1) * C.stride_y + C.kernel_height):
        width = tl.where((top + line * C.dilation_y).to(tl.uint32) < C.height, C.width, 0).to(tl.uint32)
        for pixel in tl.static_range(C.kernel_width):
            inside = (left + pixel * C.dilation_x).to(tl.uint32) < width
            seen += (tl.load(x + (line * C.dilation_y * C.width + pixel * C.dilation_x) * pitch, inside, padding),)
    return seen


@triton.jit
def _with_products(totals: tl.tuple, seen: tl.tuple, filters: tl.tuple, C: tl.constexpr) -> tl.tuple:
    sums = ()
    for r in tl.static_range(C.rows):
        total = totals[r]
        for tap in tl.static_range(len(filters)):
            value = widened(seen[r * C.stride_y * C.kernel_width + tap])
            if C.is_float:  # spelled out, since a tail may have turned contraction off
                total = tl.fma(value, filters[tap], total)
            else:
                total += value * filters[tap]
        sums += (total,)
    return sums
