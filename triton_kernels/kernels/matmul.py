"""A product of two stacks of strided matrices."""

import triton
import triton.language as tl

from .common import program, wait_for_input
from .epilogue import finish, load_epilogue, with_bias
from .matrix import below, dot


@triton.jit(do_not_specialize=["samples"])
def kernel(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    right: tl.tensor,
    zero_points: tl.tuple,
    C: tl.constexpr,
) -> None:
    """A matrix is a start and two strides. With zero points, the sum is Σab - zb·Σa - za·Σb + depth·za·zb."""
    chunk, strip, matrix = program(C) % C.chunks, program(C) // C.chunks % C.strips, program(C) // (C.chunks * C.strips)
    row = strip * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    column = chunk * C.block_columns + tl.arange(0, C.block_columns)[None, :]
    is_row, is_column = below(row, C.rows, C.block_rows), below(column, C.columns, C.block_columns)
    x += _start(matrix, 1, C) + C.left[0] + row * C.left[1]
    right += _start(matrix, 2, C) + C.right[0] + column * C.right[2]
    constants = load_epilogue(words, 0, C)
    wait_for_input(C)

    total = tl.zeros((C.block_rows, C.block_columns), tl.float32 if C.sums_floats else tl.int32)
    row_sums, column_sums = tl.zeros((C.block_rows, 1), tl.int32), tl.zeros((1, C.block_columns), tl.int32)
    for start in range(0, C.depth, C.block_depth):
        k = start + tl.arange(0, C.block_depth)
        a = tl.load(x + k[None, :] * C.left[2], is_row & below(k[None, :], C.depth, C.block_depth), 0)
        b = tl.load(right + k[:, None] * C.right[1], is_column & below(k[:, None], C.depth, C.block_depth), 0)
        total = dot(a, b, total, C)
        if not C.sums_floats:
            row_sums += tl.sum(a.to(tl.int32), 1, keep_dims=True)
            column_sums += tl.sum(b.to(tl.int32), 0, keep_dims=True)
    if not C.sums_floats:
        left_zero, right_zero = tl.cast(zero_points[0], tl.int32), tl.cast(zero_points[1], tl.int32)
        total = with_bias(total, left_zero * (C.depth * right_zero - column_sums) - right_zero * row_sums)

    offset, stored = _start(matrix, 3, C) + row * C.result[1] + column * C.result[2], is_row & is_column
    tl.store(y + offset, finish(total, constants, words, other, offset, stored, C), stored)


@triton.jit
def _start(matrix: tl.tensor, tensor: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """An axis of the stack is a size and a stride in each tensor. The last has the samples, and no end."""
    offset = matrix * 0
    for axis in tl.static_range(len(C.stack) - 1):
        offset += matrix % C.stack[axis][0] * C.stack[axis][tensor]
        matrix //= C.stack[axis][0]
    return offset + matrix * C.stack[len(C.stack) - 1][tensor]
