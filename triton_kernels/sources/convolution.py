"""Any convolution as a matrix product: a row for each output pixel, and a column for each channel of a group."""

import triton
import triton.language as tl

from .common import wait_for_input
from .epilogue import finish, load_epilogue


@triton.jit(do_not_specialize=["samples"])
def kernel(
    x: tl.tensor,
    other: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    words: tl.tensor,
    samples: tl.int32,
    C: tl.constexpr,
) -> None:
    """Weights are [planes, groups, padded columns, padded depth]. Integer ones are the sum of their int8 planes."""
    chunk, group = tl.program_id(0) % C.chunks, tl.program_id(0) // C.chunks % C.groups
    row = tl.program_id(0) // (C.chunks * C.groups) * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    column = chunk * C.block_columns + tl.arange(0, C.block_columns)[None, :]
    channel, is_row = group * C.group_columns + column, row < samples * C.places
    constants = load_epilogue(words, channel, C)
    padding = tl.load(words + C.WORD_PADDING).to(x.dtype.element_ty)
    weights += (group * (C.chunks * C.block_columns) + column) * C.padded_depth + tl.arange(0, C.block_depth)[:, None]
    wait_for_input(C)

    total = tl.zeros((C.block_rows, C.block_columns), tl.float32 if C.is_float else tl.int32)
    for start in range(0, C.padded_depth, C.block_depth):
        k = start + tl.arange(0, C.block_depth)[None, :]
        seen = _read(x + group * C.group_depth, row, k, is_row & (k < C.depth), padding, C)
        if C.is_float:
            total = tl.dot(seen, tl.load(weights + start), total, input_precision="ieee")
        else:
            seen = _as_int8(seen, C)
            for plane in tl.static_range(C.planes):
                total = tl.dot(seen, tl.load(weights + plane * C.plane_size + start), total, out_dtype=tl.int32)

    offset, stored = row * C.out_channels + channel, is_row & (column < C.group_columns)
    tl.store(y + offset, finish(total, constants, words, other + offset, stored, C), stored)


@triton.jit
def _read(
    x: tl.tensor, row: tl.tensor, k: tl.tensor, mask: tl.tensor, padding: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    if C.is_pointwise:
        return tl.load(x + row * C.channels + k, mask, 0)
    else:
        tap = k // C.group_depth
        down, right = tap // C.kernel_width * C.dilation_y - C.pad_top, tap % C.kernel_width * C.dilation_x - C.pad_left
        top, left = row // C.out_width % C.out_height * C.stride_y, row % C.out_width * C.stride_x
        anchor = ((row // (C.out_width * C.out_height) * C.height + top) * C.width + left) * C.channels
        if C.pads:
            mask &= ((top + down).to(tl.uint32) < C.height) & ((left + right).to(tl.uint32) < C.width)
        return tl.load(x + (anchor + ((down * C.width + right) * C.channels + k % C.group_depth)), mask, padding)


@triton.jit
def _as_int8(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """tl.dot takes no uint8, so 128 is taken off. The bias makes up for it."""
    if x.dtype == tl.int8:
        return x
    elif C.is_nvidia:
        return tl.inline_asm_elementwise(
            "xor.b32 $0, $1, 0x80808080;", "=r,r", [x], dtype=tl.int8, is_pure=True, pack=4
        )
    else:
        return (x ^ 0x80).to(tl.int8, bitcast=True)
