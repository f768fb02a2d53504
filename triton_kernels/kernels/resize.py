"""Bilinear resizing, alone or with the search for each pixel's best channel."""

import triton
import triton.language as tl

from .common import as_index, program, slotted, wait_for_input, widened
from .extreme import best_in_lanes, rank
from .matrix import centred


@triton.jit(do_not_specialize=["samples"])
def kernel(x: tl.tensor, y: tl.tensor, tables: tl.tensor, samples: int, C: tl.constexpr) -> None:
    """A lane takes a `group` of neighbouring channels."""
    groups: tl.constexpr = C.channels // C.group
    index, within = program(C) * C.block + tl.arange(0, C.block)[:, None], tl.arange(0, C.group)[None, :]
    stored = index < as_index(samples, C) * (C.pixels * groups)
    corners, weights = _neighbours(tables, index // groups, stored, C)
    wait_for_input(C)
    value = _blended(x + (index % groups * C.group + within), corners, weights, C)
    tl.store(y + slotted(index * C.group + within, C), value, stored)


@triton.jit(do_not_specialize=["samples"])
def best_channel(x: tl.tensor, y: tl.tensor, tables: tl.tensor, samples: int, C: tl.constexpr) -> None:
    pixel = program(C) * C.block + tl.arange(0, C.block)
    stored = pixel < as_index(samples, C) * C.pixels
    corners, weights = _neighbours(tables, pixel, stored, C)
    wait_for_input(C)
    if C.loses_lanes:
        ranks = ()
        for channel in tl.static_range(C.channels):
            ranks += (rank(_blended(x + channel, corners, weights, C), C),)
        found = best_in_lanes(ranks)
    else:
        best, found = rank(_blended(x, corners, weights, C), C), tl.zeros((C.block,), tl.int32)
        for channel in tl.range(1, C.channels, loop_unroll_factor=4):
            value = rank(_blended(x + channel, corners, weights, C), C)
            found, best = tl.where(value > best, channel, found), tl.maximum(value, best)
    tl.store(y + pixel, found, stored)


@triton.jit
def _neighbours(tables: tl.tensor, pixel: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The tables have two neighbours and two weights for each row, and then for each column."""
    image = tl.where(exists, pixel // (C.out_height * C.out_width), 0)
    row, column = tables + pixel // C.out_width % C.out_height * 4, tables + (C.out_height + pixel % C.out_width) * 4
    corners, weights = (), ()
    for corner in tl.static_range(4):
        line = image * C.height + tl.load(row + corner % 2)
        corners += ((line * C.width + tl.load(column + corner // 2)) * C.channels,)
        weight = tl.load((row if corner < 2 else column) + 2 + corner % 2)
        weights += (weight if C.fraction_bits else weight.to(tl.float32, bitcast=True),)
    return corners, weights


@triton.jit
def _blended(x: tl.tensor, corners: tl.tuple, weights: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Floats are multiplied and added in LiteRT's order."""
    terms = ()
    for corner in tl.static_range(4):
        value = tl.load(x + corners[corner])
        value = widened(value) if C.fraction_bits or C.is_float else centred(value, 0)
        terms += (value if C.lerps else value * weights[corner % 2],)
    if C.lerps:
        top = terms[0] + (terms[2] - terms[0]) * weights[3]
        bottom = terms[1] + (terms[3] - terms[1]) * weights[3]
        total = top + (bottom - top) * weights[1]
    elif C.fraction_bits:
        total = (terms[0] + terms[1]) * weights[2] + (terms[2] + terms[3]) * weights[3]
        if C.ties_away:
            total += total >> 31
        total = (total + C.half) >> C.fraction_bits
    else:
        total = terms[0] * weights[2] + terms[1] * weights[2] + terms[2] * weights[3] + terms[3] * weights[3]
        if not C.is_float:
            total = (total + 0.5).to(tl.int32)
    return total
