"""gemmlowp's pipeline, with weights, bias and multipliers that arrive at run time."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input
from .epilogue import INT32_MIN, clamp, high_word, with_bias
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
    """Usually both roundings are one high multiply and a shift. Only the GPU can tell if a vector's scalings all are.

    Then a tile is written that way, and again in strips if they were not: a branch would cost it too many registers.
    """
    first = program(C) // C.chunks * C.block_rows
    columns = program(C) % C.chunks * C.block_columns + tl.arange(0, C.block_columns)
    is_column = below(columns, C.columns, C.block_columns)
    wait_for_input(C)

    multipliers = _for_columns(multiplier, columns, is_column, C.has_multipliers)
    shifts = _for_columns(shift, columns, is_column, C.has_shifts)
    row = first + tl.arange(0, C.block_rows)[:, None]
    _store(x, weights, y, samples, bias, row_sums, column_sums, multiplier, shift, numbers, row, C.tries_short_form, C)
    if C.has_multipliers or C.has_shifts:
        is_usual = (multipliers == 0) | ((multipliers > 0) & (shifts < 0) & (shifts >= -31)) | ~is_column
        if tl.min(is_usual.to(tl.int32)) == 0:
            tl.debug_barrier()
            for start in range(0, C.block_rows, 16):
                strip = first + start + tl.arange(0, 16)[:, None]
                _store(x, weights, y, samples, bias, row_sums, column_sums, multiplier, shift, numbers, strip, False, C)


@triton.jit
def _store(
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
    row: tl.tensor,
    is_short_form: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The zero points enter through the sums of each row of x and of the weights, and through `offset`."""
    row_factor, column_factor, offset = _int32(numbers[0]), _int32(numbers[1]), _int32(numbers[2])
    zero_point, bounds = _int32(numbers[3]), (_int32(numbers[4]), _int32(numbers[5]))
    column = program(C) % C.chunks * C.block_columns + tl.arange(0, C.block_columns)[None, :]
    is_row, is_column = row < as_index(samples, C), below(column, C.columns, C.block_columns)
    total = tl.zeros((row.shape[0], C.block_columns), tl.int32)
    total = product(total, x + row * C.depth, is_row, weights + column * C.depth, is_column, None, C.depth, C)
    if bias is not None:
        offset += tl.load(bias + column, is_column, 0)
    if column_sums is not None:
        offset += tl.load(column_sums + column, is_column, 0) * column_factor
    total = with_bias(total, offset)
    if row_sums is not None:
        total += tl.load(row_sums + row, is_row, 0) * row_factor

    multipliers = _for_columns(multiplier, column, is_column, C.has_multipliers)
    shifts = _for_columns(shift, column, is_column, C.has_shifts)
    if is_short_form:
        right = clamp(-1 - shifts, (0, 30))  # a multiplier of zero may come with any shift
        addend = (tl.full((), 2**31, tl.int64) << right.to(tl.int64)) + 2**30 + (total & INT32_MIN).to(tl.int64)
        total = high_word(total, multipliers, addend, C) >> right
    else:
        total = _step_by_step(total, multipliers, shifts)
    tl.store(y + row * C.columns + column, clamp(total + zero_point, bounds), is_row & is_column)


@triton.jit
def _int32(number: int) -> tl.tensor:
    return tl.cast(number, tl.int32)


@triton.jit
def _for_columns(value: tl.tensor, column: tl.tensor, is_column: tl.tensor, is_vector: tl.constexpr) -> tl.tensor:
    if is_vector:
        return tl.load(value + column, is_column, 0)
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
