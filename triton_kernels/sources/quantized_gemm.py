"""gemmlowp's pipeline, with weights, bias and multipliers that arrive at run time."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input
from .epilogue import INT32_MIN, clamp, high_word
from .matrix import below, product


@triton.jit(do_not_specialize=["samples", "multiplier", "shift"])
def kernel(
    x: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    samples: int,
    bias: tl.tensor,
    row_sums: tl.tensor,
    column_sums: tl.tensor,
    multiplier: tl.tensor,
    shift: tl.tensor,
    numbers: tl.tuple,
    C: tl.constexpr,
) -> None:
    """The zero points enter through the sums of each row of x and of the weights, and through `offset`."""
    row_factor, column_factor, offset = _int32(numbers[0]), _int32(numbers[1]), _int32(numbers[2])
    zero_point, bounds = _int32(numbers[3]), (_int32(numbers[4]), _int32(numbers[5]))
    row = program(C) // C.chunks * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    column = program(C) % C.chunks * C.block_columns + tl.arange(0, C.block_columns)[None, :]
    is_row, is_column = row < as_index(samples, C), below(column, C.columns, C.block_columns)
    wait_for_input(C)

    total = tl.zeros((C.block_rows, C.block_columns), tl.int32)
    total = product(total, x + row * C.depth, is_row, weights + column * C.depth, is_column, None, C.depth, C)
    if bias is not None:
        offset += tl.load(bias + column, is_column, 0)
    if column_sums is not None:
        offset += tl.load(column_sums + column, is_column, 0) * column_factor
    total += offset
    if row_sums is not None:
        total += tl.load(row_sums + row, is_row, 0) * row_factor

    multipliers = _for_columns(multiplier, column, is_column, C.has_multipliers)
    shifts = _for_columns(shift, column, is_column, C.has_shifts)
    if C.has_multipliers or C.has_shifts:
        is_usual = tl.min(((multipliers >= 0) & (shifts < 0) & (shifts >= -31) | ~is_column).to(tl.int32)) == 1
    else:
        is_usual: tl.constexpr = C.is_usual
    if is_usual:  # both roundings are one high multiply and a shift
        addend = (tl.full((), 2**30, tl.int64) << (-shifts).to(tl.int64)) + 2**30 + (total & INT32_MIN).to(tl.int64)
        total = high_word(total, multipliers, addend, C) >> (-1 - shifts)
    else:
        total = _step_by_step(total, multipliers, shifts)
    tl.store(y + row * C.columns + column, clamp(total + zero_point, bounds), is_row & is_column)


@triton.jit
def _int32(number: int) -> tl.tensor:
    return tl.cast(number, tl.int32)


@triton.jit
def _for_columns(value: tl.tensor, column: tl.tensor, is_column: tl.tensor, is_vector: tl.constexpr) -> tl.tensor:
    if is_vector:
        return tl.load(value + column, is_column, -1)
    else:
        return _int32(value)


@triton.jit
def _step_by_step(total: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The result stops well inside int32, so that adding a zero point cannot wrap."""
    left, right = clamp(shift, (0, 32)).to(tl.int64), (-clamp(shift, (-62, 0))).to(tl.int64)
    wide = clamp(total.to(tl.int64) << left, (INT32_MIN, 2**31 - 1))
    wide = tl.minimum(wide * multiplier + 2**30 >> 31, 2**31 - 1)
    magnitude = tl.minimum(tl.abs(wide) + (tl.full((), 1, tl.int64) << right >> 1) >> right, 2**30).to(tl.int32)
    return tl.where(wide < 0, -magnitude, magnitude)
