"""TFLite_Detection_PostProcess with one class for each box. A sample's `boxes` are five planes: sides, then scores."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input
from .epilogue import INFINITY


@triton.jit(do_not_specialize=["samples"])
def decode(
    encodings: tl.tensor, scores: tl.tensor, anchors: tl.tensor, boxes: tl.tensor, samples: int, C: tl.constexpr
) -> None:
    index, end = program(C) * C.block + tl.arange(0, C.block), as_index(samples, C) * C.count
    own = tl.minimum(index, end - 1)
    boxes += own // C.count * (5 * C.count) + own % C.count
    wait_for_input(C)
    for axis in tl.static_range(2):
        step, growth = _pair(encodings + own * C.encoding_width + axis, 0, C)
        middle, size = _pair(anchors + own % C.count * 4 + axis, 2, C)
        centre = (step / tl.full((), C.box_scales[axis], tl.float64) * size + middle).to(tl.float32)
        half = (tl.exp(growth / tl.full((), C.box_scales[axis + 2], tl.float64)) / 2 * size).to(tl.float32)
        tl.store(boxes + axis * C.count, centre - half, index < end)
        tl.store(boxes + (axis + 2) * C.count, centre + half, index < end)

    best = tl.full((C.block, 16), -INFINITY, tl.float32)
    for start in tl.range(0, C.classes, 16, loop_unroll_factor=3):
        label = tl.minimum(start + tl.arange(0, 16), C.classes - 1)[None, :] + (C.score_width - C.classes)
        best = tl.maximum(best, tl.load(scores + own[:, None] * C.score_width + label).to(tl.float32))
    score = _real(tl.max(best, 1), 1, C)
    tl.store(boxes + 4 * C.count, tl.where(score >= C.score_threshold, score, -INFINITY), index < end)


@triton.jit
def suppress(scores: tl.tensor, boxes: tl.tensor, results: tl.tuple, C: tl.constexpr) -> None:
    """A program takes a sample. Each turn drops what overlaps the last choice, and chooses the best of the rest."""
    boxes += program(C) * (5 * C.count)
    scores += program(C) * (C.count * C.score_width) + (C.score_width - C.classes)
    first = program(C) * C.detections
    chosen, total = tl.full((), -1, tl.int32), tl.zeros((), tl.float32)
    label, side = tl.arange(0, C.block_classes), tl.arange(0, 4)
    wait_for_input(C)
    for turn in range(C.detections):
        best, found = tl.full((C.block,), -INFINITY, tl.float32), tl.zeros((C.block,), tl.int32)
        for start in range(0, C.count, C.block):
            index = start + tl.arange(0, C.block)
            score = tl.load(boxes + 4 * C.count + index, index < C.count, -INFINITY)
            drops = (index == chosen) | _overlap(
                boxes + tl.maximum(chosen, 0), boxes + tl.minimum(index, C.count - 1), C
            )
            score = tl.where(drops, tl.where(chosen >= 0, -INFINITY, score), score)
            tl.store(boxes + 4 * C.count + index, score, index < C.count)
            found, best = tl.where(score > best, index, found), tl.maximum(score, best)
        top = tl.max(best, 0)
        chosen, exists = tl.min(tl.where(best == top, found, C.count), 0), top > -INFINITY
        each = tl.load(scores + chosen * C.score_width + tl.minimum(label, C.classes - 1)).to(tl.float32)
        winner = tl.min(tl.where(each == tl.max(each, 0), label, C.classes), 0)
        tl.store(results[0] + 4 * (first + turn) + side, tl.where(exists, tl.load(boxes + side * C.count + chosen), 0))
        tl.store(results[1] + first + turn, tl.where(exists, winner, 0))
        tl.store(results[2] + first + turn, tl.where(exists, top, 0))
        total += exists.to(tl.float32)
        tl.debug_barrier()
    tl.store(results[3] + program(C), total)


@triton.jit
def _real(stored: tl.tensor, position: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return (stored.to(tl.float32) - C.zero_points[position]) * C.scales[position]


@triton.jit
def _pair(first: tl.tensor, position: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    return _real(tl.load(first), position, C).to(tl.float64), _real(tl.load(first + 2), position, C).to(tl.float64)


@triton.jit
def _overlap(one: tl.tensor, many: tl.tensor, C: tl.constexpr) -> tl.tensor:
    shared, area, areas = 1.0, 1.0, 1.0
    for axis in tl.static_range(2):
        low, high = tl.load(one + axis * C.count), tl.load(one + (axis + 2) * C.count)
        lows, highs = tl.load(many + axis * C.count), tl.load(many + (axis + 2) * C.count)
        shared *= tl.maximum(tl.minimum(high, highs) - tl.maximum(low, lows), 0)
        area, areas = area * (high - low), areas * (highs - lows)
    return (tl.div_rn(shared, area + areas - shared) > C.overlap_threshold) & (tl.minimum(area, areas) > 0)
