"""The sums of an 8-bit fully connected layer with many rows. Weights are [channels, depth], in whole tiles."""

import triton
import triton.language as tl

from .matrix import dot


@triton.jit
def held_weights(weights: tl.tensor, column: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """All steps of a program's columns if it holds them, and otherwise the pointers to the first."""
    cells = weights + column * C.depth + tl.arange(0, C.block_depth)[:, None]
    if C.holds:
        steps = ()
        for step in tl.static_range(C.depth // C.block_depth):
            steps += (tl.load(cells + step * C.block_depth),)
        return steps
    else:
        return (cells,)


@triton.jit
def tall_sums(x: tl.tensor, held: tl.tuple, row: tl.tensor, is_row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    cells = x + row * C.depth + tl.arange(0, C.block_depth)[None, :]
    total = tl.zeros((C.block_rows, C.block_columns), tl.int32)
    if C.holds:
        for step in tl.static_range(C.depth // C.block_depth):
            total = dot(tl.load(cells + step * C.block_depth, is_row, 0), held[step], total, C)
    else:
        for start in range(0, C.depth, C.block_depth):
            total = dot(tl.load(cells + start, is_row, 0), tl.load(held[0] + start), total, C)
    return total
