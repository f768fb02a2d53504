"""TFLite's softmaxes of bytes over rows, in three passes: the maximum, the sum and the result."""

import triton
import triton.language as tl

from tflite_gpu_ops.quantization.softmax import NEWTON_INTERCEPT, NEWTON_SLOPE

from .common import as_index, program, wait_for_input, widened
from .epilogue import finish, load_epilogue

INTERCEPT, SLOPE = tl.constexpr(NEWTON_INTERCEPT), tl.constexpr(NEWTON_SLOPE)


@triton.jit(do_not_specialize=["samples"])
def in_fixed_point(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    exponentials: tl.tensor,
    C: tl.constexpr,
) -> None:
    """`exponentials` has one for each distance below the maximum."""
    row = program(C) * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    column, is_row = tl.arange(0, C.block)[None, :], row < as_index(samples, C) * C.rows
    offset = row * C.width + column
    constants = load_epilogue(words, 0, C)
    wait_for_input(C)

    peak = _peak(x + row * C.width, column, is_row, C)
    totals = tl.zeros((C.block_rows, C.block), tl.int64)
    for start in range(0, C.width, C.block):
        term = _exponential(x + offset + start, is_row & (start + column < C.width), peak, exponentials)
        totals += (term.to(tl.int64) + 2**11) >> 12
    total = tl.where(is_row, tl.sum(totals, 1, keep_dims=True), 2**19)
    bits = bit_length(total)
    reciprocal, shift = reciprocal_of(total << 62 - bits >> 31), bits + 11 - C.output_bits

    for start in range(0, C.width, C.block):
        inside = is_row & (start + column < C.width)
        term = _exponential(x + offset + start, inside, peak, exponentials)
        result = ((_high(term.to(tl.int64), reciprocal) >> shift - 1) + 1 >> 1).to(tl.int32)
        tl.store(y + offset + start, finish(result, constants, words, other, offset + start, inside, C), inside)


@triton.jit(do_not_specialize=["samples"])
def in_float32(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    exponentials: tl.tensor,
    out_scale: float,
    C: tl.constexpr,
) -> None:
    """The order of the sum decides its bits, so it takes one value at a time."""
    row = program(C) * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    column, is_row = tl.arange(0, C.block)[None, :], row < as_index(samples, C) * C.rows
    offset = row * C.width + column
    constants = load_epilogue(words, 0, C)
    wait_for_input(C)

    peak, total = _peak(x + row * C.width, column, is_row, C), tl.zeros((C.block_rows, 1), tl.float32)
    for at in tl.range(C.width, loop_unroll_factor=16):
        total += _exponential(x + row * C.width + at, is_row, peak, exponentials)
    reciprocal = tl.div_rn(tl.full(total.shape, 1, tl.float32), total * out_scale)

    for start in range(0, C.width, C.block):
        inside = is_row & (start + column < C.width)
        share = tl.minimum(_exponential(x + offset + start, inside, peak, exponentials) * reciprocal, 1048576.0)
        whole = tl.floor(share + 0.5) if C.adds_half else tl.floor(share) + (share - tl.floor(share) >= 0.5)
        result = tl.where(inside, whole, 0).to(tl.int32)
        tl.store(y + offset + start, finish(result, constants, words, other, offset + start, inside, C), inside)


@triton.jit
def _peak(x: tl.tensor, column: tl.tensor, is_row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    peaks = widened(tl.load(x + column * 0, is_row, 0))
    for start in range(0, C.width, C.block):
        inside = is_row & (start + column < C.width)
        peaks = tl.where(inside, tl.maximum(peaks, widened(tl.load(x + start + column, inside, 0))), peaks)
    return tl.max(peaks, 1, keep_dims=True)


@triton.jit
def _exponential(x: tl.tensor, inside: tl.tensor, peak: tl.tensor, exponentials: tl.tensor) -> tl.tensor:
    return tl.load(exponentials + (peak - widened(tl.load(x, inside, 0))), inside, 0)


@triton.jit
def bit_length(n: tl.tensor) -> tl.tensor:
    """Exact, as these sums fit a float64."""
    return (n.to(tl.float64).to(tl.int64, bitcast=True) >> 52) - 1022


@triton.jit
def _high(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a * b + 2**30) >> 31


@triton.jit
def reciprocal_of(half: tl.tensor) -> tl.tensor:
    y = INTERCEPT + _high(half, SLOPE)
    for _ in tl.static_range(3):
        y += 4 * _high(y, 2**29 - _high(half, y))
    return tl.minimum(2 * y, 2**31 - 1)
