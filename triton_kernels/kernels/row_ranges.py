"""A product's tiles leave the extremes of their rows. The dynamic-range layer after it then quantizes as it loads.

A row has `C.extreme_parts` of the largest size if its range is symmetric, and otherwise of each end.
"""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input
from .linear import tile_factors, tile_inputs
from .matrix import below, dot


@triton.jit(do_not_specialize=["samples"])
def quantizing_layer(
    arguments: tl.tuple, y: tl.tensor, samples: int, region: tl.tuple, weights: tl.tuple, C: tl.constexpr
) -> None:
    """A program takes several tiles side by side, so that each value is quantized only `C.shares` times."""
    row = program(C) // C.shares * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    is_row, columns = row < as_index(samples, C) * C.rows, tl.arange(0, C.block_columns)
    first = program(C) % C.shares * (C.chunks * C.block_columns)
    wait_for_input(C)

    ends, totals = row_ends(region, row, is_row, C), ()
    for _ in tl.static_range(C.chunks):
        totals += (tl.zeros((C.block_rows, C.block_columns), tl.int32),)
    for start in range(0, C.depth, C.block_depth):
        seen, sums = tile_inputs((ends, region), row, is_row, start, C), ()
        for at in tl.static_range(C.chunks):
            factors = tile_factors(weights, _channels(first + at * C.block_columns, C), start, C)
            sums += (dot(seen, factors.reshape(C.block_columns, C.block_depth).T, totals[at], C),)
        totals = sums

    for at in tl.static_range(C.chunks):
        column = first + at * C.block_columns + columns[None, :]
        is_column = below(column, C.columns, C.chunks * C.block_columns)
        place, value = C.result_at(totals[at], ends, arguments, row, is_row, column, is_column, C)
        tl.store(y + place, value, is_row & is_column)


@triton.jit
def row_ends(region: tl.tuple, row: tl.tensor, is_row: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """From the extremes, which are the region's first argument, or else from the rows themselves."""
    if C.scans:
        return _scanned_ends(region, row, is_row, C)
    elif C.is_symmetric:
        return (tl.max(_load_parts(region[0] + row * C.extreme_pitch, is_row, C), 1, keep_dims=True),)
    else:
        extremes = region[0] + row * (2 * C.extreme_pitch)
        least = tl.min(_load_parts(extremes, is_row, C), 1, keep_dims=True)
        return least, tl.max(_load_parts(extremes + C.extreme_pitch, is_row, C), 1, keep_dims=True)


@triton.jit
def _scanned_ends(region: tl.tuple, row: tl.tensor, is_row: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Any range includes zero, which fills spare lanes and stands for NaN."""
    k = tl.arange(0, C.block_parts)[None, :]
    x = C.float_at(0, (), region, row, is_row, k, below(k, C.depth, C.block_parts), C).to(tl.float32)
    if C.is_symmetric:
        return (tl.max(tl.maximum(tl.abs(x), 0.0), 1, keep_dims=True),)
    else:
        return tl.min(tl.minimum(x, 0.0), 1, keep_dims=True), tl.max(tl.maximum(x, 0.0), 1, keep_dims=True)


@triton.jit
def _load_parts(parts: tl.tensor, is_row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """In vectors. Triton gives the rows' own tiles the layout of this one."""
    part = tl.arange(0, C.block_parts)[None, :]
    loaded = tl.load(parts + part, is_row & (part < C.extreme_pitch), 0)
    return tl.where(part < C.extreme_parts, loaded, 0).to(tl.float32)


@triton.jit
def _channels(first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Spare lanes repeat the last."""
    channel = first + tl.arange(0, C.block_columns)[:, None]
    return tl.minimum(channel, C.columns - 1) if C.columns % (C.chunks * C.block_columns) else channel
