"""Depthwise and narrow groups. A program takes a run of (column, channel) pairs down rows that share lines."""

import triton
import triton.language as tl

from .common import program, slotted, wait_for_input, widened
from .epilogue import finish, load_epilogue, load_padding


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
    """Weights are [taps, inputs of a group, channels], and integer ones 32 bits. A dilated height has one row."""
    run: tl.constexpr = C.out_width * C.out_channels
    index = program(C) % C.runs * C.block + tl.arange(0, C.block)
    row, image = program(C) // C.runs % C.strips * C.rows, program(C) // (C.runs * C.strips)
    channel, left = index % C.out_channels, index // C.out_channels * C.stride_x - C.pad_left
    top = row * C.stride_y - C.pad_top
    x += ((image * C.height + top) * C.width + left) * C.channels + channel // C.group_columns * C.group_depth
    constants, padding = load_epilogue(words, channel, C), load_padding(words, x, C)
    if C.waits_for_weights:
        wait_for_input(C)
    first = tl.zeros((C.block,), tl.float32 if C.is_float else tl.int32)
    if bias is not None:
        first = widened(tl.load(bias + channel))

    totals = ()
    for _ in tl.static_range(C.rows):
        totals += (first,)
    for depth in tl.static_range(C.group_depth):
        filters = ()
        for tap in tl.static_range(C.kernel_height * C.kernel_width):
            filters += (widened(tl.load(weights + (tap * C.group_depth + depth) * C.out_channels + channel)),)
        if depth == 0 and not C.waits_for_weights:
            wait_for_input(C)
        totals = _with_products(totals, _lines(x + depth, top, left, padding, C), filters, C)

    offset = (image * C.out_height + row) * run + index
    for r in tl.static_range(C.rows):
        stored = index < tl.where(row + r < C.out_height, run, 0)
        value = finish(totals[r], constants, words, other, offset + r * run, stored, C)
        tl.store(y + slotted(offset + r * run, C), value, stored)


@triton.jit
def _lines(x: tl.tensor, top: tl.tensor, left: tl.tensor, padding: tl.tensor, C: tl.constexpr) -> tl.tuple:
    seen = ()
    for line in tl.static_range((C.rows - 1) * C.stride_y + C.kernel_height):
        width = tl.where((top + line * C.dilation_y).to(tl.uint32) < C.height, C.width, 0).to(tl.uint32)
        for pixel in tl.static_range(C.kernel_width):
            inside = (left + pixel * C.dilation_x).to(tl.uint32) < width
            seen += (tl.load(x + (line * C.dilation_y * C.width + pixel * C.dilation_x) * C.channels, inside, padding),)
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
