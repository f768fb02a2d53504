"""Joins rows side by side. Widths count units of up to 16 bytes, and arrive at run time."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input


@triton.jit(do_not_specialize=["samples"])
def kernel(xs: tl.tuple, widths: tl.tuple, y: tl.tensor, samples: int, sizes: tl.tuple, C: tl.constexpr) -> None:
    """A lane finds its input once, then copies the same column at `repeats` distances of `period` rows.

    Lanes run on through the ends of rows, so that narrow ones are still written in whole lines.
    """
    rows, period = as_index(samples, C) * sizes[0], as_index(sizes[1], C)
    joined, start, out_width = as_index(sizes[2], C), as_index(sizes[3], C), as_index(sizes[4], C)
    chunks = tl.cdiv(tl.minimum(rows, period) * joined, C.block)
    index = program(C) % chunks * C.block + tl.arange(0, C.block)
    within, column = index // joined, index % joined
    row = program(C) // chunks * C.repeats * period + within

    word: tl.constexpr = tl.pointer_type(tl.int8 if C.unit == 1 else tl.int16 if C.unit == 2 else tl.int32)
    words: tl.constexpr = (C.unit + 3) // 4
    x, width, at, end = xs[0].to(word) + 0 * index, widths[0] + 0 * index, column, as_index(widths[0], C)
    for i in tl.static_range(1, len(xs)):
        is_past = column >= end
        x, width = tl.where(is_past, xs[i].to(word), x), tl.where(is_past, widths[i], width)
        at, end = tl.where(is_past, column - end, at), end + widths[i]
    x = tl.multiple_of(
        x[:, None] + ((row * width + at) * words)[:, None] + tl.arange(0, words)[None, :], (C.unit, C.unit)
    )
    y = y.to(word) + ((row * out_width + start + column) * words)[:, None] + tl.arange(0, words)[None, :]
    left = tl.where(within < period, rows - row, 0)[:, None]
    wait_for_input(C)

    values = ()
    for turn in tl.static_range(C.repeats):
        values += (tl.load(x + (turn * period * width * words)[:, None], turn * period < left),)
    for turn in tl.static_range(C.repeats):
        tl.store(y + turn * period * out_width * words, values[turn], turn * period < left)
