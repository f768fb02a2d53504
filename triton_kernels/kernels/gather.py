"""Rows picked by indices that are known only at run time, and the check of those indices."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input


@triton.jit(do_not_specialize=["samples"])
def kernel(x: tl.tensor, indices: tl.tensor, y: tl.tensor, samples: int, C: tl.constexpr) -> None:
    """A sample of x is [outer, count, width] units, and one of y is [outer, picks, width]."""
    index = program(C) * C.block + tl.arange(0, C.block)
    stored, row = index < as_index(samples, C) * (C.outer * C.picks * C.width), index // C.width
    sample = row // (C.outer * C.picks)
    word: tl.constexpr = tl.pointer_type(tl.int8 if C.unit == 1 else tl.int32)
    wait_for_input(C)
    place = _place(indices, sample * C.index_step + row % C.picks, stored, C)
    place = tl.minimum(tl.maximum(place, 0), C.count - 1)
    first = (sample * C.outer_step + row // C.picks % C.outer) * C.count
    tl.store(y.to(word) + index, tl.load(x.to(word) + (first + place) * C.width + index % C.width, stored), stored)


@triton.jit
def any_outside(indices: tl.tensor, y: tl.tensor, C: tl.constexpr) -> None:
    """A program for each sample."""
    found = tl.zeros((C.block,), tl.int32)
    wait_for_input(C)
    for start in range(0, C.picks, C.block):
        pick = start + tl.arange(0, C.block)
        place = _place(indices, program(C) * C.picks + pick, pick < C.picks, C)
        found |= ((place < 0) | (place >= C.count)) & (pick < C.picks)
    tl.store(y + program(C), tl.max(found))


@triton.jit
def _place(indices: tl.tensor, pick: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tensor:
    place = tl.zeros(pick.shape, tl.int64)
    for axis in tl.static_range(len(C.sizes)):
        place = place * C.sizes[axis] + tl.load(indices + pick * len(C.sizes) + axis, exists, 0)
    return place
