"""Two fully connected layers and their sum. Each argument of a layer comes as a pair."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input, widened
from .epilogue import clamp_float, finish
from .matrix import below, centred, product

LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit(do_not_specialize=["samples"])
def kernel(
    xs: tl.tuple,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    weights: tl.tuple,
    biases: tl.tuple,
    scales: tl.tuple,
    zero_points: tl.tuple,
    C: tl.constexpr,
) -> None:
    strips = tl.cdiv(as_index(samples, C) * C.rows, C.block_rows)
    row = program(C) % strips * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    column = program(C) // strips * C.block_columns + tl.arange(0, C.block_columns)
    is_row, is_column = row < as_index(samples, C) * C.rows, below(column, C.columns, C.block_columns)
    wait_for_input(C)

    bias = tl.zeros((C.block_columns,), tl.float32)  # fetched first, so that the wait for it is hidden
    own_biases = ()
    for layer in tl.static_range(len(biases)):
        own_biases += (widened(tl.load(biases[layer] + column, is_column, 0)),)
        if not C.keeps_finite:
            bias += own_biases[layer]
    if C.block_rows == 1:
        sums = _matrix_vector(xs, program(C) % strips, weights, column, is_column, bias, scales, zero_points, C)
        if C.keeps_finite:
            total = (_finite(sums[0] + own_biases[0]) + _finite(sums[1] + own_biases[1]))[None, :]
        else:
            total = sums[0][None, :]
    else:
        total = tl.zeros((C.block_rows, C.block_columns), tl.float32)
        for layer in tl.static_range(2):
            rows, columns = xs[layer] + row * C.depths[layer], weights[layer] + column[None, :] * C.depths[layer]
            if C.is_quantized:
                part = tl.zeros_like(total)
                part = product(part, rows, is_row, columns, is_column[None, :], zero_points[layer], C.depths[layer], C)
                total += part * scales[layer]
            elif C.keeps_finite:
                part = tl.zeros_like(total)
                part = product(part, rows, is_row, columns, is_column[None, :], None, C.depths[layer], C)
                total += _finite(part + own_biases[layer][None, :])
            else:
                total = product(total, rows, is_row, columns, is_column[None, :], None, C.depths[layer], C)
        total += bias[None, :]
    stored = is_row & is_column[None, :]
    offset = row * C.columns + column[None, :]
    tl.store(y + offset, finish(total, (), None, other, offset, stored, C), stored)


@triton.jit
def _matrix_vector(
    xs: tl.tuple,
    row: tl.tensor,
    weights: tl.tuple,
    column: tl.tensor,
    is_column: tl.tensor,
    bias: tl.tensor,
    scales: tl.tuple,
    zero_points: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    """One loop takes both layers, so that their loads are in flight together. Only `keeps_finite` sums them apart."""
    total = tl.where(tl.arange(0, C.block_depth)[None, :] == 0, bias[:, None], 0)
    second = tl.zeros_like(total)
    for start in range(0, max(C.depths[0], C.depths[1]), C.block_depth):
        k = start + tl.arange(0, C.block_depth)[None, :] + 0 * column[:, None]
        vectors, matrices = (), ()
        for layer in tl.static_range(2):
            inside, cells = k < C.depths[layer], weights[layer] + column[:, None] * C.depths[layer] + k
            matrices += (tl.load(cells, inside & is_column[:, None], 0, eviction_policy=C.evictions[layer]),)
            vectors += (tl.load(xs[layer] + row * C.depths[layer] + k, inside, 0),)
        if C.is_quantized:
            for layer in tl.static_range(2):
                total += widened(vectors[layer]) * scales[layer] * centred(matrices[layer], zero_points[layer])
        elif C.keeps_finite:
            total += widened(vectors[0]) * widened(matrices[0])
            second += widened(vectors[1]) * widened(matrices[1])
        else:
            total += widened(vectors[0]) * widened(matrices[0]) + widened(vectors[1]) * widened(matrices[1])
    return tl.sum(total, 1), tl.sum(second, 1)


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return clamp_float(x, (-LARGEST, LARGEST))
