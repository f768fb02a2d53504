"""The index of the first largest or smallest value along an axis."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input, widened
from .epilogue import INT32_MIN


@triton.jit(do_not_specialize=["samples"])
def kernel(x: tl.tensor, y: tl.tensor, samples: int, C: tl.constexpr) -> None:
    index, end = program(C) * C.block + tl.arange(0, C.block), as_index(samples, C) * C.outputs
    own = tl.minimum(index, end - 1)[None, :]
    x += own // C.inner * (C.width * C.inner) + own % C.inner
    first = tl.minimum(tl.arange(0, C.block_terms), C.width - 1)[:, None]
    wait_for_input(C)

    if C.loses_lanes:
        ranks = ()
        for term in tl.static_range(C.width):
            ranks += (rank(widened(tl.load(x + term)), C),)
        tl.store(y + index[None, :], best_in_lanes(ranks), index[None, :] < end)
    else:
        tl.store(y + index, _best(x, first, C), index < end)


@triton.jit
def _best(x: tl.tensor, first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    best = rank(widened(tl.load(x + first * C.inner)), C)
    found = tl.broadcast_to(first, (C.block_terms, C.block))
    for start in tl.range(C.block_terms, C.width, C.block_terms, loop_unroll_factor=4):
        term = tl.minimum(start + first, C.width - 1)
        value = rank(widened(tl.load(x + term * C.inner)), C)
        found, best = tl.where(value > best, term, found), tl.maximum(value, best)
    return tl.min(tl.where(best == tl.max(best, 0)[None, :], found, C.width), 0)


@triton.jit
def best_in_lanes(ranks: tl.tuple) -> tl.tensor:
    """LiteRT's search of a short row. A first lane of NaN hides all four lanes, and a third one hides the fourth."""
    end: tl.constexpr = len(ranks) // 4 * 4
    hides_all, hides_last = ranks[0] == INT32_MIN, ranks[2] == INT32_MIN
    for term in tl.static_range(4, end, 4):
        hides_all &= ranks[term] == INT32_MIN
        hides_last &= ranks[term + 2] == INT32_MIN
    best, found = tl.full(hides_all.shape, INT32_MIN, tl.int32), tl.zeros(hides_all.shape, tl.int32)
    for term in tl.static_range(len(ranks)):
        value = ranks[term]
        if term < end:
            value = tl.where(hides_all | hides_last if term % 4 == 3 else hides_all, INT32_MIN, value)
        found, best = tl.where(value > best, term, found), tl.maximum(value, best)
    return found


@triton.jit
def rank(value: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The wanted value ranks highest. Floats rank by their bits, so that NaN can be below -inf."""
    if value.dtype.is_floating():
        size = value.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        is_low = value < 0 if C.is_largest else value > 0
        return tl.where(value == value, tl.where(is_low, -size, size), INT32_MIN)
    else:
        return value if C.is_largest else ~value
