"""Networks of pointwise steps, moves and reductions, written without their scales."""

import math

import numpy as np

from .generators import Generator
from .litert import random_array
from .networks import SAME

_OWN_RANGES = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}


class Sketch(Generator):
    """It follows each tensor's shape."""

    def __init__(self, seed, dtype):
        super().__init__(seed, dtype)
        self.inputs, self.shapes, self.names = [], {}, []

    def input(self, shape):
        self.inputs.append(self.shaped(self.activation(shape, self.scale(0.02)), shape))
        return self.inputs[-1]

    def weights(self, shape):
        scale = self.scale(0.01) if self.dtype in ("int8", "uint8") else None
        return self.shaped(self.constant(random_array(self.rng, shape, self.dtype), scale), shape)

    def finish(self, *outputs):
        return self.done(self.inputs, *outputs)

    def shaped(self, x, shape):
        self.shapes[x] = tuple(shape)
        return x

    def operator_on(self, name, inputs, shape=None, result=None, **options):
        """By default the result has the first input's shape and scale."""
        self.names.append(name)
        y = self.operator(name, inputs, self.like(inputs[0]) if result is None else result, **options)
        return self.shaped(y, self.shapes[inputs[0]] if shape is None else shape)

    def unary(self, name, x, **options):
        result = self.tensor([], "int8", *_OWN_RANGES[name]) if self.dtype == "int8" and name in _OWN_RANGES else None
        return self.operator_on(name, [x], result=result, **options)

    def binary(self, name, a, b):
        result = None if name in ("MAXIMUM", "MINIMUM") else self.activation([], self.scale(0.03))
        return self.operator_on(name, [a, b], np.broadcast_shapes(self.shapes[a], self.shapes[b]), result)

    def reduce(self, name, x, axes, keeps=True):
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shapes[x]) if keeps or axis not in axes]
        return self.operator_on(name, [x, self.integers(axes)], shape, keepDims=keeps)

    def reshape(self, x, shape):
        return self.operator_on("RESHAPE", [x, self.integers(list(shape))], shape)

    def transpose(self, x, order):
        return self.operator_on("TRANSPOSE", [x, self.integers(order)], [self.shapes[x][axis] for axis in order])

    def slice(self, x, axis, start, size):
        shape = [size if at == axis else n for at, n in enumerate(self.shapes[x])]
        starts = [start * (at == axis) for at in range(len(shape))]
        return self.operator_on("SLICE", [x, self.integers(starts), self.integers(shape)], shape)

    def pad(self, name, x, pads):
        shape = [size + sum(pair) for size, pair in zip(self.shapes[x], pads, strict=True)]
        return self.operator_on(name, [x, self.integers(pads)], shape)

    def concatenate(self, parts, axis):
        """It gives its parts one scale."""
        for part in parts[1:]:
            self.subgraph.tensors[part].quantization = self.subgraph.tensors[parts[0]].quantization
        shape = list(self.shapes[parts[0]])
        shape[axis] = sum(self.shapes[part][axis] for part in parts)
        return self.operator_on("CONCATENATION", parts, shape, axis=axis)

    def convolution(self, x, channels, size, stride=1):
        images, height, width, depth = self.shapes[x]
        options = SAME | {"strideH": stride, "strideW": stride, "fusedActivationFunction": "NONE"}
        y = self.filtered("CONV_2D", x, (channels, size, size, depth), **options)
        return self.shaped(y, (images, -(-height // stride), -(-width // stride), channels))

    def depthwise(self, x):
        y = self.filtered("DEPTHWISE_CONV_2D", x, (1, 3, 3, self.shapes[x][3]), 3, depthMultiplier=1, **SAME)
        return self.shaped(y, self.shapes[x])

    def matmul(self, a, b):
        (*first, rows, depth), (*second, _, columns) = self.shapes[a], self.shapes[b]
        result = self.activation([], self.scale(100 * math.sqrt(depth) * self.scale_of(a) * self.scale_of(b)))
        return self.operator_on("BATCH_MATMUL", [a, b], (*np.broadcast_shapes(first, second), rows, columns), result)

    def silu(self, x):
        return self.binary("MUL", x, self.unary("LOGISTIC", x))

    def batch_norm(self, x):
        """As a converter leaves one that no convolution takes in."""
        for name in "SUB", "MUL", "MUL", "ADD":
            x = self.binary(name, x, self.weights(self.shapes[x][-1:]))
        return x

    def rms_norm(self, x, axes):
        return self._scaled(x, self.binary("MUL", x, x), axes)

    def layer_norm(self, x, axes):
        mean = self.reduce("MEAN", x, axes)
        y = self._scaled(self.binary("SUB", x, mean), self.binary("SQUARED_DIFFERENCE", x, mean), axes)
        return self.binary("ADD", y, self.weights(self.shapes[x][-1:]))

    def c2f(self, x, channels, repeats):
        """YOLOv8's block."""
        both, half = self.silu(self.convolution(x, channels, 1)), channels // 2
        parts = [self.slice(both, 3, start, half) for start in (0, half)]
        for _ in range(repeats):
            inner = self.silu(self.convolution(self.silu(self.convolution(parts[-1], half, 3)), half, 3))
            parts.append(self.binary("ADD", parts[-1], inner))
        return self.silu(self.convolution(self.concatenate(parts, 3), channels, 1))

    def _scaled(self, x, squares, axes):
        mean = self.reduce("MEAN", squares, axes)
        if self.is_float:
            factor = self.unary("RSQRT", self.binary("ADD", mean, self.shaped(self.integers(1e-3, dtype="f4"), ())))
        else:  # an 8-bit RSQRT checks its input, which is a step of its own
            factor = self.unary("LOGISTIC", mean)
        return self.binary("MUL", self.binary("MUL", x, factor), self.weights(self.shapes[x][-1:]))


def random_network(seed, dtype):
    """A dozen steps, with diamonds, broadcasts and several results."""
    s = Sketch(seed, dtype)
    tensors = [s.input([s.pick(2, 3, 4, 6) for _ in range(3)])]
    read = set()
    for _ in range(14):
        x = tensors[-s.pick(1, 1, 1, *range(1, len(tensors) + 1))]
        read.add(x)
        y, other = _random_step(s, x, tensors)
        read.add(other)
        tensors.append(y)
    s.finish(*(y for y in tensors[1:] if y not in read or s.rng.random() < 0.1))
    return s


def _random_step(s, x, tensors):
    shape = s.shapes[x]
    axis, order = s.between(0, 2), s.rng.permutation(3).tolist()
    kind = s.pick(*["binary"] * 6, "reduce", "reduce", "transpose", "reshape", "slice", "reverse", "pad", "join")
    if kind == "binary":
        fitting = [
            y for y in tensors if all(1 in pair or pair[0] == pair[1] for pair in zip(shape, s.shapes[y], strict=True))
        ]
        other = s.pick(*fitting[-3:], s.weights([s.pick(1, size) for size in shape]))
        return s.binary(s.pick("ADD", "SUB", "MUL"), *s.pick((x, other), (other, x))), other
    if kind == "reduce":
        name = s.pick("REDUCE_MAX", "REDUCE_MIN", "SUM")
        return s.reduce(name, x, s.pick([2], [2], [axis], sorted(order[:2]))), None
    if kind == "transpose":
        return s.transpose(x, order), None
    if kind == "reshape":
        return s.reshape(x, s.pick([shape[at] for at in order], (shape[0] * shape[1], 1, shape[2]))), None
    if kind == "slice":
        start = s.between(0, shape[axis] // 2)
        return s.slice(x, axis, start, s.between(1, shape[axis] - start)), None
    if kind == "reverse":
        return s.operator_on("REVERSE_V2", [x, s.integers([axis])]), None
    if kind == "pad":
        pads = [[0, int(size > 1)] if at == axis else [s.pick(0, 1) * (size > 1), 0] for at, size in enumerate(shape)]
        return s.pad(s.pick("PAD", "MIRROR_PAD"), x, pads), None
    return s.concatenate([x, s.operator_on("REVERSE_V2", [x, s.integers([order[0]])])], axis), None
