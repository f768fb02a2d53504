"""Diagonals, reversed sequences, and operators on bits."""

import numpy as np

from .registry import case


@case("MATRIX_DIAG MATRIX_SET_DIAG", "float32")
def diagonal(g, name):
    x = g.tensor(shape := g.between(1, 5, g.between(2, 4)), g.dtype)
    inputs = [x] if name == "MATRIX_DIAG" else [x, g.tensor([*shape[:-2], min(shape[-2:])], g.dtype)]
    return g.done(inputs, g.operator(name, inputs, g.like(x)))


@case("REVERSE_SEQUENCE", "float32")
def reverse_sequence(g, name):
    shape = g.between(2, 5, g.between(2, 4))
    time, batch = g.rng.permutation(len(shape))[:2].tolist()
    x, lengths = g.tensor(shape, g.dtype), g.tensor([shape[batch]], g.pick("int32", "int64"))
    g.adjust = lambda x, lengths: [x, lengths % (shape[time] + 2) - 1]
    return g.done([x, lengths], g.operator(name, [x, lengths], g.like(x), seqDim=time, batchDim=batch))


@case("RIGHT_SHIFT", "int32")
def right_shift(g, name):
    x, counts = g.tensor([3, 2, 9], g.dtype), g.tensor(g.pick([3, 2, 9], [2, 1], [9]), g.dtype)
    g.adjust = lambda x, counts: [x * x * x, counts % 40 - 3]
    return g.done([x, counts], g.operator(name, [x, counts], g.like(x)))


@case("BITCAST", "float32")
def bitcast(g, name, result=None):
    result = result or g.pick("uint8", "int16", "int32", "int64")
    parts = np.dtype(result).itemsize // np.dtype(g.dtype).itemsize
    x = g.tensor([3, 5, *([parts] if parts > 1 else [])], g.dtype)
    return g.done([x], g.operator(name, [x], g.tensor([], result)))
