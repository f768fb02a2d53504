"""Scatters, segments, searches and suppression. tests/test_rare_operators.py runs them in their other types."""

import math

import numpy as np

from ..litert import random_array
from .registry import case


def values(g, shape):
    return g.constant(random_array(g.rng, shape, g.dtype))


@case("SCATTER_ND", "float32")
def scatter_nd(g, name):
    shape = g.between(2, 4, g.between(1, 4))
    depth, outer = g.between(1, len(shape)), g.between(2, 4, g.between(1, 2))
    updates, picks = g.tensor([*outer, *shape[depth:]], g.dtype), g.tensor([*outer, depth], "int32")
    g.adjust = lambda updates, picks: [updates, picks % np.int32(shape[:depth])]
    return g.done([updates, picks], g.operator(name, [picks, updates, g.integers(shape)], g.like(updates)))


@case("SPARSE_TO_DENSE", "float32")
def sparse_to_dense(g, name):
    shape, count, index_type = g.between(2, 4, g.between(1, 4)), g.between(2, 9), g.pick("int32", "int64")
    picks = g.tensor([count] if len(shape) == 1 else [count, len(shape)], index_type)
    x, default = g.tensor(g.pick([count], [count], []), g.dtype), g.tensor([], g.dtype)
    g.adjust = lambda x, picks, default: [x, picks % np.array(shape, index_type), default]
    inputs = [picks, g.integers(shape, dtype=index_type), x, default]
    return g.done([x, picks, default], g.operator(name, inputs, g.like(x)))


@case("SEGMENT_SUM", "float32")
def sorted_segments(g, name):
    x, ids = g.tensor([9, *g.shape(0, 2)], g.dtype), np.cumsum([0, *g.between(0, 1, 8)])
    return g.done([x], g.operator(name, [x, g.integers(ids)], g.like(x)))


@case("UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM", "float32")
def unsorted_segments(g, name):
    outer, segments = g.between(2, 4, g.between(1, 2)), g.between(1, 6)
    x, ids = g.tensor([*outer, *g.shape(0, 2)], g.dtype), g.tensor(outer, "int32")
    used = g.pick(ids, ids, g.integers(g.between(-1, segments - 1, outer)))
    g.adjust = lambda x, ids: [x, ids % (segments + 2) - 2]
    return g.done([x, ids], g.operator(name, [x, used, g.integers(segments)], g.like(x)))


@case("EMBEDDING_LOOKUP_SPARSE", "float32")
def bags(g, name):
    sizes, count = g.between(2, 3, g.between(1, 2)), 7
    weights, ids = g.tensor([count], "float32"), g.tensor([count], "int32")
    entries = g.tensor([count, len(sizes) + 1], "int32")

    def adjust(weights, ids, entries):
        places = np.unravel_index(np.sort(entries[..., 0] % math.prod(sizes)), sizes)
        return [abs(weights) + 0.1, ids % 5, np.stack([*places, ids], -1).astype(np.int32)]

    g.adjust = adjust
    inputs = [ids, entries, g.integers([*sizes, 4]), weights, values(g, [5, *g.shape(1, 2)])]
    return g.done([weights, ids, entries], g.operator(name, inputs, g.like(weights), combiner=g.between(0, 2)))


@case("BUCKETIZE", "float32")
def bucketize(g, name):
    x, spread = g.tensor([*g.shape(1, 2), 9], g.dtype), 1 if g.dtype.startswith("float") else 200
    boundaries = np.sort(np.round(2 * spread * g.rng.standard_normal(g.between(1, 20)))) / 2
    g.adjust = lambda x: [np.round(x * 4) / 4 if x.dtype.kind == "f" else x]
    return g.done([x], g.operator(name, [x], g.tensor([], "int32"), boundaries=boundaries.tolist()))


@case("HASHTABLE_LOOKUP", "float32")
def keyed_rows(g, name):
    wanted, keys = g.tensor([12], "int32"), np.sort(g.between(-6, 6, g.between(1, 14)))
    table = values(g, [len(keys), *g.shape(0, 2)])
    g.adjust = lambda wanted: [wanted % 15 - 7]
    results = [g.like(table), g.tensor([], "uint8")]
    return g.done([wanted], *g.operator(name, [wanted, g.integers(keys), table], results))


@case("UNIQUE", "float32")
def unique(g, name):
    """Samples may differ in their number of distinct values, so those are looked up again."""
    x, (index_type, number) = g.tensor([14], g.dtype), g.pick(("int32", 2), ("int64", 4))
    g.adjust = lambda x: [x.round() if g.is_float else x % 7]
    distinct, places = g.operator(name, [x], [g.like(x), g.tensor([], index_type)], idxOutType=number)
    return g.done([x], places, g.operator("GATHER", [distinct, places], g.like(x)))


@case("LSH_PROJECTION", "int32")
def projection(g, name, row_size=None):
    x = g.tensor([5, row_size or g.between(1, 3)], g.dtype)
    seeds = g.constant(random_array(g.rng, (3, g.pick(2, 7, 31)), "float32"))
    weights = g.pick([], [g.constant(random_array(g.rng, 5, "float32"))])
    return g.done([x], g.operator(name, [seeds, x, *weights], g.tensor([], "int32"), type=g.between(1, 2)))


@case("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", "float32")
def suppression(g, name):
    """Scores tie, as those of a quantized detector do."""
    boxes, scores = g.tensor([40, 4], "float32"), g.tensor([40], "float32")
    numbers = [g.pick(0.1, 0.4, 1.0), g.pick(-9, -0.5, 0, 1)] + [g.pick(0, 0.1, 0.5)] * name.endswith("5")
    inputs = [boxes, scores, g.integers(g.pick(3, 12, 50)), *(g.integers(x, dtype="float32") for x in numbers)]
    g.adjust = lambda boxes, scores: [boxes, np.round(scores * 2) / 2]
    types = ["int32", "float32", "int32"] if name.endswith("5") else ["int32", "int32"]
    return g.done([boxes, scores], *g.operator(name, inputs, [g.tensor([], kind) for kind in types]))
