"""Float softmax over the middle axis of [outer, width, inner]. Sizes are run-time multiples of compile-time units."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input, widened
from .epilogue import INFINITY, finish, load_epilogue


@triton.jit(do_not_specialize=["samples"])
def whole(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    sizes: tl.tuple,
    rate: float,
    C: tl.constexpr,
) -> None:
    """Rows that fit in registers, as several pieces side by side. `rate` is |beta| / ln 2."""
    _, is_row, first, stride, width = _rows(program(C), samples, sizes, C)
    first, width, ends, is_end = _body_and_ends(first, width, is_row, C)
    column = as_index(tl.arange(0, C.block), C)[None, :]
    constants = load_epilogue(words, 0, C)
    wait_for_input(C)

    values, peaks = (), tl.full((C.block_rows, C.block), -INFINITY, tl.float32)
    for piece in tl.static_range(C.pieces):
        at = column + piece * C.block
        values += (_load(x + first + at * stride, is_row & (at < width), C),)
        peaks = tl.maximum(peaks, values[piece])
    peak = _row_max(peaks)
    if C.has_ends:
        end_values = _load(x + ends, is_end, C)
        peak = tl.maximum(peak, _row_max(end_values))

    terms, totals = (), tl.zeros((C.block_rows, C.block), tl.float32)
    for piece in tl.static_range(C.pieces):
        terms += (_term(values[piece], peak, rate, column + piece * C.block < width),)
        totals += terms[piece]
    total = _row_sum(totals)
    if C.has_ends:
        end_terms = _term(end_values, peak, rate, is_end)
        total += _row_sum(end_terms)
        tl.store(y + ends, finish(end_terms / total, constants, words, other, ends, is_end, C), is_end)

    reciprocal = 1 / total
    for piece in tl.static_range(C.pieces):
        at = column + piece * C.block
        offset, stored = first + at * stride, is_row & (at < width)
        tl.store(y + offset, finish(terms[piece] * reciprocal, constants, words, other, offset, stored, C), stored)


@triton.jit(do_not_specialize=["samples", "parts"])
def summarize(
    x: tl.tensor, summaries: tl.tensor, samples: int, sizes: tl.tuple, rate: float, parts: int, C: tl.constexpr
) -> None:
    """The maximum and the sum of each part of a long row. Part p has blocks p, p + parts, and so on."""
    part = program(C) % parts
    row, is_row, first, stride, width = _rows(program(C) // parts, samples, sizes, C)
    first, body, ends, is_end = _body_and_ends(first, width, is_row, C)
    wait_for_input(C)

    total = _row_sum(tl.zeros((C.block_rows, 1), tl.float32))
    peak = total - INFINITY
    for start in range(part * C.block, width, parts * C.block):
        at = start + tl.arange(0, C.block)[None, :]
        peak, total = _including(peak, total, x + first + at * stride, is_row & (at < body), rate, C)
    if C.has_ends and part == 0:
        peak, total = _including(peak, total, x + ends, is_end, rate, C)
    tl.store(summaries + (row * parts + part) * 2, peak, is_row)
    tl.store(summaries + (row * parts + part) * 2 + 1, total, is_row)


@triton.jit(do_not_specialize=["samples", "parts"])
def normalize(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    sizes: tl.tuple,
    rate: float,
    parts: int,
    summaries: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Programs run in reverse, to find in the cache what `summarize` read last."""
    index = tl.num_programs(0) - 1 - program(C)
    row, is_row, first, stride, width = _rows(index // parts, samples, sizes, C)
    first, body, ends, is_end = _body_and_ends(first, width, is_row, C)
    every = tl.arange(0, C.block_parts)[None, :]
    summaries += (row * parts + every) * 2
    constants = load_epilogue(words, 0, C)
    wait_for_input(C)

    peaks = tl.load(summaries, is_row & (every < parts), -INFINITY)
    totals, peak = tl.load(summaries + 1, is_row & (every < parts), 0), _row_max(peaks)
    reciprocal = 1 / _row_sum(totals * _term(peaks, peak, rate, totals != 0))
    for start in range(index % parts * C.block, width, parts * C.block):
        at = start + tl.arange(0, C.block)[None, :]
        offset, stored = first + at * stride, is_row & (at < body)
        result = tl.exp2((_load(x + offset, stored, C) - peak) * rate) * reciprocal
        tl.store(y + offset, finish(result, constants, words, other, offset, stored, C), stored)
    if C.has_ends and index % parts == 0:
        end_results = tl.exp2((_load(x + ends, is_end, C) - peak) * rate) * reciprocal
        tl.store(y + ends, finish(end_results, constants, words, other, ends, is_end, C), is_end)


@triton.jit
def _including(
    last: tl.tensor, total: tl.tensor, x: tl.tensor, inside: tl.tensor, rate: float, C: tl.constexpr
) -> tl.tuple:
    value = _load(x, inside, C)
    peak = tl.maximum(last, _row_max(value))
    base = tl.where(peak == -INFINITY, 0, peak)  # the rest of the row may be finite
    return peak, total * _term(last, base, rate, total != 0) + _row_sum(_term(value, base, rate, inside))


@triton.jit
def _body_and_ends(first: tl.tensor, width: tl.tensor, is_row: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The start and the width of a row's whole vectors, then the places before and after those, and which exist."""
    if C.has_ends:
        start, stop, lane = (first + 7) // 8 * 8, (first + width) // 8 * 8, tl.arange(0, 16)[None, :]
        ends = tl.where(lane < 8, start, stop) + lane - 8
        return start, stop - start, ends, is_row & (ends >= first) & (ends < first + width)
    else:
        return first, width, first, is_row


@triton.jit
def _rows(index: tl.tensor, samples: int, sizes: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """A block's rows, which of them exist, where they start, the stride along them, and their width."""
    lane, width = tl.arange(0, C.block_rows)[:, None], as_index(sizes[1], C) * C.width_unit
    if C.is_strided:
        inner = as_index(sizes[2], C) * C.inner_unit
        outer, across = (
            index // tl.cdiv(inner, C.block_rows),
            index % tl.cdiv(inner, C.block_rows) * C.block_rows + lane,
        )
        return outer * inner + across, across < inner, outer * width * inner + across, inner, width
    else:
        row = index * C.block_rows + lane
        return row, row < as_index(samples, C) * sizes[0], row * width, 1, width


@triton.jit
def _load(x: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tensor:
    value = widened(tl.load(x, inside, 0))
    return tl.where(inside, -value if C.negates else value, -INFINITY)


@triton.jit
def _term(value: tl.tensor, peak: tl.tensor, rate: float, inside: tl.tensor) -> tl.tensor:
    return tl.where(inside, tl.exp2((value - peak) * rate), 0)


@triton.jit
def _row_max(x: tl.tensor) -> tl.tensor:
    """A lone row gives a scalar, which meets tensors of any layout without a trip through shared memory."""
    if x.shape[0] == 1:
        return tl.max(x)
    else:
        return tl.max(x, 1, keep_dims=True)


@triton.jit
def _row_sum(x: tl.tensor) -> tl.tensor:
    if x.shape[0] == 1:
        return tl.sum(x)
    else:
        return tl.sum(x, 1, keep_dims=True)
