"""A depthwise convolution. A program takes a run of (column, channel) pairs down several rows, which share lines."""

import triton
import triton.language as tl

from .common import program, wait_for_input, widened
from .epilogue import finish, load_epilogue, load_padding


@triton.jit(do_not_specialize=["samples"])
def kernel(
    x: tl.tensor,
    other: tl.tensor,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    weights: tl.tensor,
    bias: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Weights are [taps, channels], in 32 bits if they are integers. With a dilated height there is one row."""
    run: tl.constexpr = C.out_width * C.out_channels
    index = program(C) % C.runs * C.block + tl.arange(0, C.block)
    row, image = program(C) // C.runs % C.strips * C.rows, program(C) // (C.runs * C.strips)
    channel, left = index % C.out_channels, index // C.out_channels * C.stride_x - C.pad_left
    top = row * C.stride_y - C.pad_top
    constants = load_epilogue(words, channel, C)
    padding = load_padding(words, x, C)
    if C.waits_for_weights:
        wait_for_input(C)
    filters = ()
    for tap in tl.static_range(C.kernel_height * C.kernel_width):
        filters += (widened(tl.load(weights + tap * C.out_channels + channel)),)
    x += ((image * C.height + top) * C.width + left) * C.channels + channel // (C.out_channels // C.channels)
    first = tl.zeros_like(filters[0])
    if bias is not None:
        first = widened(tl.load(bias + channel))
    if not C.waits_for_weights:
        wait_for_input(C)

    seen = ()
    for line in tl.static_range((C.rows - 1) * C.stride_y + C.kernel_height):
        width = tl.where((top + line * C.dilation_y).to(tl.uint32) < C.height, C.width, 0).to(tl.uint32)
        for pixel in tl.static_range(C.kernel_width):
            inside = (left + pixel * C.dilation_x).to(tl.uint32) < width
            seen += (tl.load(x + (line * C.dilation_y * C.width + pixel * C.dilation_x) * C.channels, inside, padding),)

    offset = (image * C.out_height + row) * run + index
    for r in tl.static_range(C.rows):
        total = first
        for tap in tl.static_range(C.kernel_height * C.kernel_width):
            total += widened(seen[r * C.stride_y * C.kernel_width + tap]) * filters[tap]
        stored = index < tl.where(row + r < C.out_height, run, 0)
        tl.store(y + offset + r * run, finish(total, constants, words, other + offset + r * run, stored, C), stored)
