import numpy as np

from ..generators import ACTIVATIONS, QUANTIZED, dequantize, quantize
from ..litert import random_array
from .registry import MOVED, NUMBERS, case


@case("RELU RELU6 LEAKY_RELU GELU", "float32 int8 uint8 int16")
@case("RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH", "float32 int8 uint8")
@case("ABS EXP NEG", "float32 int8 int16")
@case("ELU", "float32 int8")
@case("ABS NEG SIGN", "float32 int32")
@case("SIN COS FLOOR CEIL ROUND SQUARE", "float32")
@case("LOGICAL_NOT", "bool")
def unary(g, name):
    x = g.activation((3, 400), g.scale(g.pick(0.01, 0.03, 0.08)))
    options = {"LEAKY_RELU": {"alpha": g.pick(0.2, 0.01, 0.25, 1.5)}, "GELU": {"approximate": g.pick(False, True)}}
    if g.is_float:
        g.adjust = lambda x: [np.where(x > 0, np.round(8 * x) / 2, 4 * x)]
    return g.done([x], g.operator(name, [x], g.activation([], g.scale(g.pick(0.02, 0.04))), **options.get(name, {})))


@case("LOGISTIC TANH", "float32 int8 uint8 int16")
def curve(g, name):
    x, low = g.activation((3, 400), g.scale(g.pick(0.01, 0.03, 0.1))), {"int8": -128}.get(g.dtype, 0)
    quantization = (1 / 256, low) if name == "LOGISTIC" else (1 / 128, low + 128)
    quantization = {"float32": (), "int16": (2**-15, 0)}.get(g.dtype, quantization)
    return g.done([x], g.operator(name, [x], g.tensor([], g.dtype, *quantization)))


@case("LOG SQRT RSQRT", "float32 int8 int16")
def of_positives(g, name):
    x = g.activation((3, 400), g.scale(0.03))
    least = 0.01 if g.is_float else int(g.subgraph.tensors[x].quantization.zeroPoint[0])
    g.adjust = lambda x: [np.maximum(x, least)]
    return g.done([x], g.operator(name, [x], g.activation([], g.scale(0.02))))


def operands(g, same_scale=False, largest_rank=4):
    shape = [*g.shape(0, largest_rank - 1), 40]
    narrow = [[g.pick(size, size, 1) for size in shape][g.between(0, len(shape)) :] for _ in range(2)]
    shapes = g.pick((shape, shape), (shape, narrow[0]), (narrow[0], shape), (shape, []), narrow)
    a = g.activation(shapes[0], g.scale(g.pick(0.02, 0.05)))
    b = g.like(a) if same_scale else g.activation([], g.scale(g.pick(0.02, 0.05)))
    g.subgraph.tensors[b].shape = shapes[1]
    return a, b


def maybe_constant(g, a, b):
    if g.pick(True, True, False):
        return [a, b], [a, b]
    tensor = g.subgraph.tensors[b]
    constant = g.constant(np.asarray(random_array(g.rng, tensor.shape, g.dtype)))
    g.subgraph.tensors[constant].quantization = tensor.quantization
    return [a], g.pick([a, constant], [constant, a])


@case("ADD SUB MUL", NUMBERS)
@case("SQUARED_DIFFERENCE", "float32 int8 int32")
def binary(g, name):
    inputs, pair = maybe_constant(g, *operands(g))
    options = {} if name == "SQUARED_DIFFERENCE" else {"fusedActivationFunction": g.pick(*ACTIVATIONS)}
    options |= {"potScaleInt16": False} if name in ("ADD", "SUB") else {}
    return g.done(inputs, g.operator(name, pair, g.activation([], g.scale(g.pick(0.05, 0.1, 0.3))), **options))


@case("ADD SUB", "int16")
def by_shifts(g, name):
    a, b = (g.tensor((3, 300), "int16", 2.0**power, 0) for power in g.pick((-9, -9), (-9, -11), (-10, -9)))
    return g.done([a, b], g.operator(name, [a, b], g.tensor([], "int16", 2.0**-9, 0), potScaleInt16=True))


@case("DIV", "float32 int8 uint8 int16 int32")
@case("FLOOR_DIV FLOOR_MOD", "float32 int32 int16 int8")
@case("FLOOR_MOD", "int64")
def division(g, name):
    a, b = operands(g)
    zero = int(g.subgraph.tensors[b].quantization.zeroPoint[0]) if g.dtype in QUANTIZED and name == "DIV" else 0
    g.adjust = lambda x, y: [x, np.where(y == zero, zero + 1, y).astype(y.dtype)]
    options = {"fusedActivationFunction": g.pick(*ACTIVATIONS)} if name == "DIV" else {}
    return g.done([a, b], g.operator(name, [a, b], g.activation([], g.scale(0.05)), **options))


@case("POW", "float32 int32")
def power(g, name):
    a, b = operands(g)
    g.adjust = lambda x, y: [abs(x), y] if g.is_float else [x, y % 4]
    return g.done([a, b], g.operator(name, [a, b], g.like(a)))


@case("MAXIMUM MINIMUM", NUMBERS)
@case("LOGICAL_AND LOGICAL_OR", "bool")
@case("BITWISE_XOR", "int32")
def of_one_scale(g, name):
    a, b = operands(g, same_scale=True)
    inputs, pair = maybe_constant(g, a, b)
    return g.done(inputs, g.operator(name, pair, g.like(a)))


@case("ADD_N", "float32 int32")
@case("ATAN2", "float32")
def of_one_shape(g, name):
    shape = g.shape()
    inputs = [g.tensor(shape, g.dtype) for _ in range(2 if name == "ATAN2" else g.between(2, 4))]
    return g.done(inputs, g.operator(name, inputs, g.like(inputs[0])))


@case("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "float32 int8 uint8 int32 int64")
@case("EQUAL NOT_EQUAL", "bool")
@case("EQUAL LESS GREATER_EQUAL", "int16")
def comparison(g, name):
    a, b = operands(g, same_scale=g.pick(False, True))
    if g.dtype != "bool":
        g.adjust = lambda *inputs: [np.round(x) if g.is_float else x // 64 * 64 for x in inputs]
    return g.done([a, b], g.operator(name, [a, b], g.tensor([], "bool")))


@case("PRELU", "float32 int8 uint8")
def prelu(g, name):
    x, shape = g.activation((1, 5, 6, 7), g.scale(0.05)), g.pick((1, 1, 7), (5, 6, 7), (1,))
    quantization = () if g.is_float else (g.scale(0.005), g.zero_point(g.dtype))
    alpha = g.constant(random_array(g.rng, shape, g.dtype), *quantization)
    return g.done([x], g.operator(name, [x, alpha], g.activation([], g.scale(0.04))))


@case("SELECT SELECT_V2", MOVED)
def select(g, name):
    shape = g.shape(2)
    narrow = [g.pick(size, 1) for size in shape]
    shapes = (g.pick(shape, shape[:1]), shape) if name == "SELECT" else g.pick((narrow, shape), (shape, narrow[1:]))
    condition, a = g.tensor(shapes[0], "bool"), g.activation(shape, 0.1)
    b = g.like(a)
    g.subgraph.tensors[b].shape = shapes[1]
    return g.done([condition, a, b], g.operator(name, [condition, a, b], g.like(a)))


@case("CAST", f"{MOVED} uint32")
def cast(g, name):
    x, target = g.tensor(g.shape(), g.dtype), g.pick(*MOVED.split(), "uint32")
    if g.is_float:
        g.adjust = lambda x: [abs(30 * x) if target.startswith("u") else 30 * x]
    return g.done([x], g.operator(name, [x], g.tensor([], target)))


@case("QUANTIZE", "float32 int8 uint8")
def quantization(g, name):
    return quantize(g)


@case("QUANTIZE", "int16 int32")
def from_wide_integers(g, name):
    x, target = (
        g.tensor((3, 300), g.dtype, g.scale(0.001), 0),
        g.pick("int8", "int16", "int32" if g.dtype == "int16" else "int8"),
    )
    y = g.tensor([], target, g.scale(0.002 if g.dtype == "int32" else 0.05), 5 * (target == "int8"))
    return g.done([x], g.operator(name, [x], y))


@case("DEQUANTIZE", "float32 int8 uint8 int16")
def dequantization(g, name):
    return dequantize(g)


@case("RFFT2D COMPLEX_ABS REAL IMAG", "float32")
def spectrum(g, name):
    x = g.tensor((2, g.pick(1, 4), g.pick(12, 16, 20)), "float32")
    y = g.operator("RFFT2D", [x, g.integers(g.pick(1, 4), 16)], g.tensor([], "complex64"))
    return g.done([x], y if name == "RFFT2D" else g.operator(name, [y], g.like(x)))
