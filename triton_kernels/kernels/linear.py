"""The sums of a fully connected layer. Its weights stay as a file stores them, and are unpacked tile by tile."""

import triton
import triton.language as tl

from .matrix import below, centred, dot


@triton.jit
def layer_sums(
    x: tl.tensor, weights: tl.tuple, row: tl.tensor, is_row: tl.tensor, first_column: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """[block_rows, block_columns]. `weights` are the codes, their zero points and their scales."""
    channel = first_column + tl.arange(0, C.block_columns)
    if C.columns % C.block_columns:  # spare lanes repeat the last channel, so that its loads need no mask
        channel = tl.minimum(channel, C.columns - 1)
    if C.block_rows == 1:
        total = _vector_product(x, row, weights, channel[:, None], C)
    else:
        total = _matrix_product(x, row, is_row, weights, channel[:, None], C)
    if C.has_scales and C.run == C.depth:
        total *= tl.load(weights[2] + channel[None, :]).to(tl.float32)
    return total


@triton.jit
def tile_inputs(x: tl.tensor, row: tl.tensor, is_row: tl.tensor, start: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A step of the rows. Where it quantizes them, x is their ends and the arguments of their region."""
    k = start + tl.arange(0, C.block_depth)[None, :]
    is_inside = below(k, C.depth, C.block_depth)
    if C.quantizes:
        seen = C.quantized_at(0, x[0], x[1], row, is_row, k, is_inside, C)
        return tl.where(is_inside, seen, tl.zeros_like(seen))
    else:
        return tl.load(x + row * C.depth + k, is_row & is_inside, 0)


@triton.jit
def tile_factors(weights: tl.tuple, channel: tl.tensor, start: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A step's weights for tensor cores. They reshape to [block_columns, block_depth]."""
    if C.is_float:
        factors = _centered_codes(weights, channel, start, C)
        if C.has_scales and C.run < C.depth:
            factors *= _by_group(weights[2], channel, start, C)[:, :, None]
        return factors.to(tl.float16 if C.multiplies_halves else tl.float32)
    elif C.bits < 8:
        bits_above = (tl.arange(0, 32 // C.bits) + 1) * -C.bits + 32
        return ((_words(weights[0], channel, start, C) << bits_above) >> (32 - C.bits)).to(tl.int8)
    else:
        k = start + tl.arange(0, C.block_depth)[None, :]
        return tl.load(weights[0] + channel * C.depth + k, below(k, C.depth, C.block_depth), 0)


@triton.jit
def prefetch(weights: tl.tuple, first_column: tl.tensor, C: tl.constexpr) -> None:
    """Asks for a program's weights and scales in the L2 cache, while the kernels before it still run."""
    _prefetch_rows(weights[0], first_column, C.depth * C.bits // 8, C)
    if C.has_scales and C.run < C.depth:
        scale_bytes: tl.constexpr = weights[2].dtype.element_ty.primitive_bitwidth // 8
        _prefetch_rows(weights[2], first_column, C.depth // C.run * scale_bytes, C)


@triton.jit
def _prefetch_rows(rows: tl.tensor, first: tl.tensor, row_bytes: tl.constexpr, C: tl.constexpr) -> None:
    """Each of 128 lanes asks for a line of 128 bytes at a time."""
    begin = rows.to(tl.int64) + first.to(tl.int64) * row_bytes
    last = tl.minimum(C.block_columns, C.columns - first) * row_bytes - 1
    for start in range(0, C.block_columns * row_bytes, 128 * 128):
        address = begin + tl.minimum(start + tl.arange(0, 128) * 128, last)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [address], tl.int32, False, 1)


@triton.jit
def _matrix_product(
    x: tl.tensor, row: tl.tensor, is_row: tl.tensor, weights: tl.tuple, channel: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    kind: tl.constexpr = tl.float32 if C.is_float else tl.int32
    if C.splits > 1:
        total = tl.zeros((C.splits, C.block_columns, C.block_rows), kind)
    elif C.swaps:
        total = tl.zeros((C.block_columns, C.block_rows), kind)
    else:
        total = tl.zeros((C.block_rows, C.block_columns), kind)
    for start in range(0, C.depth, C.block_depth):
        seen = tile_inputs(x, row, is_row, start, C)
        factors = tile_factors(weights, channel, start, C)
        seen = seen.to(factors.dtype)
        if C.splits > 1:
            part: tl.constexpr = C.block_depth // C.splits
            left = factors.reshape(C.block_columns, C.splits, part).permute(1, 0, 2)
            total = dot(left, seen.reshape(C.block_rows, C.splits, part).permute(1, 2, 0), total, C)
        elif C.swaps:
            total = dot(factors.reshape(C.block_columns, C.block_depth), seen.T, total, C)
        else:
            total = dot(seen, factors.reshape(C.block_columns, C.block_depth).T, total, C)
    if C.splits > 1:
        total = tl.sum(total, 0).T
    elif C.swaps:
        total = total.T
    return total


@triton.jit
def _vector_product(x: tl.tensor, row: tl.tensor, weights: tl.tuple, channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """One row, without tensor cores. A group's sum of bytes is exact in float32."""
    groups: tl.constexpr = C.block_depth // C.group
    total = tl.zeros((C.block_columns, groups), tl.float32 if C.is_float else tl.int32)
    for start in range(0, C.depth, C.block_depth):
        seen = tile_inputs(x, row, tl.full((1, 1), True, tl.int1), start, C).reshape(1, groups, C.group)
        seen = seen.to(tl.float32) if C.is_float else centred(seen, 0)
        sums = tl.sum(_centered_codes(weights, channel, start, C) * seen, 2)
        if C.has_scales and C.run < C.depth:
            sums *= _by_group(weights[2], channel, start, C)
        total += sums.to(total.dtype)
    return tl.sum(total, 1)[None, :]


@triton.jit
def _words(codes: tl.tensor, channel: tl.tensor, start: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """[block_columns, words, 1]. Codes fill a word from its low end."""
    width: tl.constexpr = C.depth * C.bits // 32
    block: tl.constexpr = C.block_depth * C.bits // 32
    word = start // C.block_depth * block + tl.arange(0, block)[None, :]
    words = tl.load(codes.to(tl.pointer_type(tl.int32)) + channel * width + word, below(word, width, block), 0)
    return words.reshape(C.block_columns, block, 1)


@triton.jit
def _centered_codes(weights: tl.tuple, channel: tl.tensor, start: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Floats of [block_columns, groups, group].

    Each code stays where it is in its half of the word, under an exponent that gives its lowest bit the value 1.
    So a mask and a subtraction stand for two shifts and a conversion.
    """
    first_bit = tl.arange(0, 32 // C.bits)[None, None, :] * C.bits
    place = first_bit % 16
    zero = ((150 - place) << 23) | (2 ** (C.bits - 1) << place)
    fields = (_words(weights[0], channel, start, C) >> (first_bit - place)) & ((2**C.bits - 1) << place)
    # The grid has one axis. Adding its 0 keeps `zero` in a register, so that one instruction masks and flips.
    codes = (fields ^ (zero + tl.program_id(1))).to(tl.float32, bitcast=True) - zero.to(tl.float32, bitcast=True)
    codes = codes.reshape(C.block_columns, C.block_depth // C.group, C.group)
    if C.has_zero_points:
        codes -= _by_group(weights[1], channel, start, C)[:, :, None]
    return codes


@triton.jit
def _by_group(factors: tl.tensor, channel: tl.tensor, start: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """[block_columns, groups] of the scales or the zero points, each of which serves a run of weights."""
    runs: tl.constexpr = C.depth // C.run
    if runs == 1:
        return tl.load(factors + channel).to(tl.float32)
    else:
        block: tl.constexpr = C.block_depth // C.group
        run = (start // C.block_depth * block + tl.arange(0, block)[None, :]) // (C.run // C.group)
        return tl.load(factors + channel * runs + run, (run < runs) | (C.depth % C.block_depth == 0), 0).to(tl.float32)
