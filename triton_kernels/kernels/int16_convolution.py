"""The sums of a convolution of int16 values with int8 weights. A generated kernel finishes them."""

import triton
import triton.language as tl

from .convolution import read_step, read_window
from .matrix import below, dot


@triton.jit
def dense_int16_sums(
    x: tl.tensor, weights: tl.tensor, row: tl.tensor, is_row: tl.tensor, first_column: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Of x - 128, whose bytes are both signed. Weights are [channels, depth], padded to whole tiles."""
    weights += (first_column + tl.arange(0, C.block_columns)[None, :]) * C.stored_depth
    upper = tl.zeros((C.block_rows, C.block_columns), tl.int32)
    lower = tl.zeros((C.block_rows, C.block_columns), tl.int32)
    for start in tl.range(0, C.depth, C.block_depth, loop_unroll_factor=C.unrolled):
        step = tl.arange(0, C.block_depth)
        high, low = _bytes(read_step(x, row, is_row, start, 0, C), C)
        factors = tl.load(weights + start + step[:, None])
        upper = dot(high, factors, upper, C)
        lower = dot(low, factors, lower, C)
    if C.is_long:
        upper = upper.to(tl.int64)
    return (upper << 8) + lower


@triton.jit
def depthwise_int16_sums(
    x: tl.tensor, weights: tl.tensor, row: tl.tensor, is_row: tl.tensor, first_column: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Weights are [taps, channels]."""
    channel = first_column + tl.arange(0, C.block_columns)[None, :]
    is_channel = below(channel, C.channels, C.block_columns)
    total = tl.zeros((C.block_rows, C.block_columns), tl.int32)
    for tap in tl.static_range(C.kernel_height * C.kernel_width):
        seen = read_window(x, row, tl.full((), tap, tl.int32), channel, is_row & is_channel, 0, C)
        total += seen.to(tl.int32) * tl.load(weights + tap * C.channels + channel, is_channel, 0)
    return total


@triton.jit
def _bytes(x: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The high one, and the low one less 128."""
    if C.is_nvidia:
        code: tl.constexpr = (
            "{.reg .b32 t; prmt.b32 t, $2, $3, 0x6420; prmt.b32 $0, $2, $3, 0x7531; xor.b32 $1, t, 0x80808080;}"
        )
        return tl.inline_asm_elementwise(code, "=r,=r,r,r", [x], (tl.int8, tl.int8), True, 4)
    else:
        return (x >> 8).to(tl.int8), (x ^ 128).to(tl.int8)
