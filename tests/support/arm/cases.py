"""Seeded one-operator models at the shapes where Arm's kernels part ways, with enough values to meet ties."""

import numpy as np

from .. import generators
from ..generators import ACTIVATIONS


def _scale(g):
    return g.scale(g.pick(0.01, 0.03, 0.05, 0.1))


def _length(g):
    """Whole vectors, vectors with a tail, or less than one."""
    return g.pick(7, 64, 96, 1024, 1053)


def one_row(g):
    """LiteRT has a kernel for a matrix times a vector, from 4 units and a depth of 8 on."""
    depth, units = g.pick(7, 8, 40), g.pick(3, 4, 67, 300)
    if g.pick(True, False):
        x = g.activation((1, depth), _scale(g))
        return g.done([x], g.filtered("FULLY_CONNECTED", x, (units, depth)))
    size = g.pick(1, 2)
    x = g.activation((1, size, size, depth // size), _scale(g))
    options = {"padding": "VALID", "strideH": 1, "strideW": 1}
    return g.done([x], g.filtered("CONV_2D", x, (units, size, size, depth // size), **options))


def depthwise(g):
    """The builtin kernels have one for 3x3, and XNNPACK for up to 25 taps."""
    kernel, stride = g.pick((3, 3), (3, 3), (3, 3), (5, 5), (2, 13), (1, 1)), g.pick(1, 1, 2, 2, 3)
    padding, channels, multiplier = g.pick("SAME", "SAME", "VALID"), g.pick(1, 8, 8, 16, 21), g.pick(1, 1, 1, 2)
    image = [g.pick(1, 4, 7, 8) + (size - 1) * (padding == "VALID") for size in kernel]
    x = g.activation((1, *image, channels), _scale(g))
    options = {"padding": padding, "strideH": stride, "strideW": g.pick(stride, stride, 1)}
    shape = 1, *kernel, channels * multiplier
    return g.done([x], g.filtered("DEPTHWISE_CONV_2D", x, shape, 3, depthMultiplier=multiplier, **options))


def thin_convolution(g):
    """With one channel a group, XNNPACK may take it for a depthwise one."""
    channels, size = g.pick(1, 1, 4), g.pick(1, 3, 6)
    x = g.activation((1, 9, 10, channels), _scale(g))
    options = {"padding": g.pick("SAME", "VALID"), "strideH": g.pick(1, 2), "strideW": 1}
    return g.done([x], g.filtered("CONV_2D", x, (channels * g.pick(1, 1, 2), size, size, 1), **options))


def transposed(g):
    size, stride, kernel, channels = g.pick(1, 4, 5), g.pick(1, 2), g.pick(2, 3), g.pick(3, 8, 13, 16)
    x = g.activation((1, size, size, 5), _scale(g))
    options = {"padding": "SAME", "strideH": stride, "strideW": stride}
    y = g.filtered("TRANSPOSE_CONV", x, (channels, kernel, kernel, 5), **options)
    operator = g.subgraph.operators[-1]
    _, weights, bias = operator.inputs
    operator.inputs = [g.integers(1, size * stride, size * stride, channels), weights, x, bias]
    return g.done([x], y)


def binary(g):
    whole = [g.pick(1, 3), g.pick(2, 9), g.pick(5, 16), g.pick(1, 8, 21, 48)]
    partial = [[g.pick(size, size, 1) for size in whole] for _ in range(2)]
    shapes = g.pick((whole, whole), (whole, partial[0]), (partial[0], whole), partial)
    a, b = (g.activation(shape, _scale(g)) for shape in shapes)
    name = g.pick("ADD", "ADD", "ADD", "SUB", "MUL")
    near = 100 * g.scale_of(a) * g.scale_of(b) if name == "MUL" else max(g.scale_of(a), g.scale_of(b))
    y = g.activation([], g.scale(near * g.pick(0.3, 1, 2, 4) * (128 if g.dtype == "int16" else 1)))
    options = {"fusedActivationFunction": g.pick(*ACTIVATIONS)} | ({} if name == "MUL" else {"potScaleInt16": False})
    return g.done([a, b], g.operator(name, [a, b], y, **options))


def square(g):
    """XNNPACK makes a table of a tensor's product with itself."""
    x = g.activation((1, 700), _scale(g))
    y = g.activation([], g.scale(100 * g.scale_of(x) ** 2 * g.pick(0.3, 1, 2)))
    return g.done([x], g.operator("MUL", [x, x], y, fusedActivationFunction=g.pick(*ACTIVATIONS)))


def image_reduction(g):
    x = g.activation((g.pick(1, 2), g.pick(1, 2, 4, 7), g.pick(2, 4, 7), g.pick(9, 64, 203)), _scale(g))
    name, axes = g.pick("MEAN", "MEAN", "SUM"), g.pick([1, 2], [1, 2], [2, 1], [-3, -2], [1], [3])
    y = g.pick(g.like(x), g.activation([], _scale(g) * (4 if name == "SUM" else 1)))
    return g.done([x], g.operator(name, [x, g.integers(axes)], y, keepDims=g.pick(True, True, False)))


def softmax(g):
    x = g.activation((40, g.pick(2, 10, 16, 91)), g.scale(g.pick(0.004, 0.05, 0.3)))
    y = g.tensor([], g.dtype, 2.0**-8, np.iinfo(g.dtype).min)
    return g.done([x], g.operator("SOFTMAX", [x], y, beta=g.pick(1.0, 1.0, 0.5)))


def table(g):
    names = "HARD_SWISH", "HARD_SWISH", "GELU", "LEAKY_RELU", "LOGISTIC", "TANH"
    name = g.pick(*(("GELU", "EXP") if g.dtype == "int16" else names), *(("ELU", "EXP") * (g.dtype == "int8")))
    x = g.activation((1, _length(g)), _scale(g) * (10 if name == "EXP" and g.pick(True, False) else 1))
    if name in ("LOGISTIC", "TANH"):
        zero_point = np.iinfo(g.dtype).min + 128 * (name == "TANH")
        y = g.tensor([], g.dtype, 1 / 128 if name == "TANH" else 1 / 256, zero_point)
    else:
        y = g.activation([], max(_scale(g), g.scale_of(x) / 64))
    options = {"GELU": {"approximate": g.pick(False, True)}, "LEAKY_RELU": {"alpha": g.pick(0.1, 0.25)}}
    return g.done([x], g.operator(name, [x], y, **options.get(name, {})))


def conversion(g):
    """To another scale or type, from floats, or to them."""
    other = g.pick("float32", "float32", "int8", "uint8")
    source, target = g.pick((g.dtype, other), (other, g.dtype)) if g.dtype != "int16" else ("float32", "int16")
    x = g.activation((1, _length(g)), _scale(g), source)
    y = g.activation([], _scale(g) * g.pick(1, 4), target)
    if source == "float32":
        g.adjust = lambda x: [np.round(x * 64) / 64]  # on ties
    return g.done([x], g.operator("DEQUANTIZE" if target == "float32" else "QUANTIZE", [x], y))


def resize(g):
    image = g.between(2, 7, 2)
    size = g.pick([8 * n for n in image], [2 * n for n in image], g.between(3, 33, 2), g.between(3, 33, 2))
    x = g.activation((1, *image, g.pick(3, 8)), _scale(g))
    options = g.pick({}, {"alignCorners": True}, {"halfPixelCenters": True}, {"halfPixelCenters": True})
    return g.done([x], g.operator("RESIZE_BILINEAR", [x, g.integers(size)], g.like(x), **options))


def rescaling_concatenation(g):
    parts = [g.activation((1, 700), _scale(g)) for _ in range(2)]
    return g.done(parts, g.operator("CONCATENATION", parts, g.activation([], _scale(g)), axis=1))


_PRODUCTS = generators.convolution, generators.grouped_convolution, generators.fully_connected
_IN_BYTES = *_PRODUCTS, one_row, depthwise, thin_convolution, transposed, softmax, resize, square
_IN_ALL = binary, image_reduction, table, conversion
ARM_CASES = {
    **{(case.__name__, dtype): case for case in (*_IN_BYTES, *_IN_ALL) for dtype in ("int8", "uint8")},
    **{(case.__name__, "int16"): case for case in _IN_ALL},
    ("rescaling_concatenation", "uint8"): rescaling_concatenation,
}
