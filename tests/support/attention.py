"""Attention as the converter spells it."""

import math

import numpy as np

from .sketch import Sketch


class AttentionSketch(Sketch):
    def real(self, shape, largest):
        """A tensor whose integers reach about that far."""
        return self.activation(shape, self.scale(largest / 128))

    def input(self, shape):
        self.inputs.append(self.shaped(self.real(shape, 2), shape))
        return self.inputs[-1]

    def scaled(self, x, factor):
        if self.is_float:
            number = self.integers(factor, dtype="f4")
        else:
            number = self.constant(np.array(100, self.dtype), factor / 100)
        return self.operator_on("MUL", [x, number], result=self.real([], 2 * abs(factor)))

    def product(self, a, b, largest, transposes=False):
        shape = *self.shapes[a][:-1], self.shapes[b][-2 if transposes else -1]
        return self.operator_on("BATCH_MATMUL", [a, b], shape, self.real([], largest), adjY=transposes)

    def softmax(self, x, beta=1.0):
        ranges = {"int8": (1 / 256, -128), "int16": (1 / 32768, 0)}.get(self.dtype, ())
        return self.operator_on("SOFTMAX", [x], result=self.tensor([], self.dtype, *ranges), beta=beta)

    def selected(self, logits, shape, hidden):
        """Where a new input is false, the logit is `hidden`, or else the least integer."""
        self.inputs.append(self.tensor(shape, "bool"))
        least = np.array(hidden if self.is_float else np.iinfo(self.dtype).min, self.dtype)
        instead = self.constant(least)
        self.subgraph.tensors[instead].quantization = self.subgraph.tensors[logits].quantization
        return self.operator_on("SELECT_V2", [self.inputs[-1], logits, instead], self.shapes[logits], self.like(logits))

    def attended(self, q, k, v, mask=lambda logits: logits, beta=1.0):
        logits = self.product(q, k, 2 * math.sqrt(self.shapes[q][-1]), transposes=True)
        return self.product(self.softmax(mask(logits), beta), v, 2)


def vision(dtype, heads, tokens, depth):
    """The queries, keys and values are slices of one tensor, and the first two are scaled."""
    s = AttentionSketch(0, dtype)
    parts = s.transpose(s.input((1, tokens, 3, heads, depth)), [2, 0, 3, 1, 4])
    q, k, v = (s.reshape(s.slice(parts, 0, at, 1), (1, heads, tokens, depth)) for at in range(3))
    return s.finish(s.transpose(s.attended(s.scaled(q, 0.8), s.scaled(k, 0.6), v), [0, 2, 1, 3]))


def text(dtype, heads, rows, depth, keys, columns):
    """A mask is added, which all heads share."""
    s = AttentionSketch(1, dtype)
    shapes = (rows, heads, depth), (keys, heads, depth), (keys, heads, columns)
    q, k, v = (s.transpose(s.input((1, *shape)), [0, 2, 1, 3]) for shape in shapes)

    def mask(logits):
        return s.operator_on("ADD", [logits, s.input((1, 1, rows, keys))], result=s.real([], 12))

    return s.finish(s.transpose(s.attended(q, k, v, mask, beta=0.5), [0, 2, 1, 3]))


def grouped(dtype, groups, members, rows, depth, keys, hidden=-1e30):
    """The heads of a group are folded into its rows, and are apart for the mask."""
    s = AttentionSketch(2, dtype)
    q, k, v = (s.input((1, groups, length, depth)) for length in (members * rows, keys, keys))

    def mask(logits):
        apart = s.reshape(logits, (1, groups * members, rows, keys))
        return s.reshape(s.selected(apart, (1, 1, rows, keys), hidden), s.shapes[logits])

    return s.finish(s.attended(q, k, v, mask))


def repeated(dtype, groups, members, rows, depth, keys):
    """Each group's keys and values are broadcast to its heads."""
    s = AttentionSketch(3, dtype)
    q, wide = s.input((1, groups * members, rows, depth)), (groups, members, keys, depth)
    k, v = (s.operator_on("BROADCAST_TO", [s.input((groups, 1, keys, depth)), s.integers(wide)], wide) for _ in "kv")
    return s.finish(s.attended(q, *(s.reshape(x, (1, groups * members, keys, depth)) for x in (k, v))))
