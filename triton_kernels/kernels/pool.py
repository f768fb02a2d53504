"""The maximum or the average over a window, of the cells that lie inside the image."""

import triton
import triton.language as tl

from .common import as_index, program, slotted, wait_for_input, widened
from .epilogue import INT32_MIN, finish, load_epilogue


@triton.jit(do_not_specialize=["samples"])
def kernel(x: tl.tensor, other: tl.tuple, y: tl.tensor, words: tl.tensor, samples: int, C: tl.constexpr) -> None:
    index = program(C) * C.block + tl.arange(0, C.block)
    channel, place = index % C.channels, index // C.channels
    stored = index < as_index(samples, C) * (C.images * C.out_height * C.out_width * C.channels)
    top, left = (
        place // C.out_width % C.out_height * C.stride_y - C.pad_top,
        place % C.out_width * C.stride_x - C.pad_left,
    )
    bottom, right = tl.minimum(top + C.kernel_height, C.height), tl.minimum(left + C.kernel_width, C.width)
    top, left = tl.maximum(top, 0), tl.maximum(left, 0)
    x += ((place // (C.out_width * C.out_height) * C.height + top) * C.width + left) * C.channels + channel
    constants = load_epilogue(words, channel, C)
    wait_for_input(C)

    lowest: tl.constexpr = -float("inf") if C.is_float else INT32_MIN
    total = tl.full((C.block,), 0 if C.average else lowest, tl.float32 if C.is_float else tl.int32)
    for down in range(min(C.kernel_height, C.height)):
        for across in range(min(C.kernel_width, C.width)):
            inside = stored & (top + down < bottom) & (left + across < right)
            value = widened(tl.load(x + (down * C.width + across) * C.channels, inside, 0))
            if C.average:
                total += value
            else:  # like LiteRT's, this maximum passes over NaN
                total = tl.where(inside & (value > total), value, total)

    if C.average:
        count = (bottom - top) * (right - left)
        if C.is_float:
            total = tl.div_rn(total, count.to(tl.float32))
            if C.drops_nan:
                total = tl.where(total == total, total, lowest)
        else:
            magnitude = (tl.abs(total) + count // 2) // count
            total = tl.where(total < 0, -magnitude, magnitude)
    tl.store(y + slotted(index, C), finish(total, constants, words, other, index, stored, C), stored)
