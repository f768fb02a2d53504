"""Convolutions and matrix products, in the kinds of quantization that converters write."""

import math
import struct

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType
from flatbuffers import flexbuffers

from .. import generators
from ..generators import ACTIVATIONS
from ..litert import random_array
from .registry import case

FILTERED = "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED"


@case(FILTERED, "float32 int8 uint8")
def plain(g, name):
    makers = generators.convolution, generators.depthwise, generators.fully_connected
    return makers[FILTERED.split().index(name)](g)


def geometry(g, name):
    """The shapes of the input and the weights, the weights' axis of scales, and the options."""
    activation = {"fusedActivationFunction": g.pick(*ACTIVATIONS)}
    if name == "FULLY_CONNECTED":
        return (g.pick(1, 5), 24), (10, 24), 0, activation
    options, kernel, image = g.window(dilates=name != "TRANSPOSE_CONV")
    if name == "DEPTHWISE_CONV_2D":
        return (*image, 4), (1, *kernel, 8), 3, options | activation | {"depthMultiplier": 2}
    return (*image, 6), (g.pick(3, 8), *kernel, 6), 0, options | activation


def signed_weights(g, shape, axis, scale, is_int4=False):
    values = g.rng.integers(-7, 8, shape) if is_int4 else g.rng.integers(-127, 128, shape)
    scales = [
        g.scale(scale * (16 if is_int4 else 1)) for _ in range(shape[axis] if axis else g.pick(1, shape[0], shape[0]))
    ]
    weights = g.constant(values.astype("int8"), scales, 0, axis if len(scales) > 1 else 0)
    if is_int4:
        nibbles = np.append(values, [0] * (values.size % 2)).astype("uint8") & 15
        g.subgraph.tensors[weights].type, g.model.buffers[-1].data = TensorType.INT4, nibbles[::2] | nibbles[1::2] << 4
    return weights, np.float32(scales)


def filtered(g, name, is_int4=False, bias_type="int32"):
    shape, weight_shape, axis, options = geometry(g, name)
    x, depth = g.activation(shape, g.scale(0.05)), math.prod(weight_shape) // weight_shape[axis]
    weights, scales = signed_weights(g, weight_shape, axis, 0.01 / depth**0.5, is_int4)
    bias = g.constant(random_array(g.rng, weight_shape[axis], "float32"))
    if not g.is_float:
        reach = 3000 * 128 ** (g.dtype == "int16")
        bias = g.constant(g.rng.integers(-reach, reach, weight_shape[axis]).astype(bias_type), scales * g.scale_of(x))
    inputs = [x, weights, bias]
    if name == "TRANSPOSE_CONV":
        inputs = [transposed_size(g, shape, weight_shape, options), weights, x, bias]
    if name == "FULLY_CONNECTED" and g.is_float:
        options["asymmetricQuantizeInputs"] = g.pick(False, True)
    if g.dtype == "int16":
        options |= {} if name == "DEPTHWISE_CONV_2D" else {"quantizedBiasType": getattr(TensorType, bias_type.upper())}
    return g.done([x], g.operator(name, inputs, g.activation([], g.scale(0.05)), **options))


def transposed_size(g, shape, weight_shape, options):
    axes = zip(shape[1:3], weight_shape[1:3], (options["strideH"], options["strideW"]), strict=True)
    sizes = [(n - 1) * s + (k if options["padding"] == "VALID" else 1) + g.between(0, s - 1) for n, k, s in axes]
    return g.integers(shape[0], *sizes, weight_shape[0])


@case(f"{FILTERED} TRANSPOSE_CONV", "float32")
def dynamic_range(g, name):
    return filtered(g, name)


@case("CONV_2D FULLY_CONNECTED", "float32 int8 int16")
@case("DEPTHWISE_CONV_2D", "int8")
def int4_weights(g, name):
    return filtered(g, name, is_int4=True, bias_type="int64" if g.dtype == "int16" else "int32")


@case(f"{FILTERED} TRANSPOSE_CONV", "int16")
def wide_bias(g, name):
    return filtered(g, name, bias_type="int64")


@case("CONV_2D FULLY_CONNECTED TRANSPOSE_CONV", "int16")
@case("TRANSPOSE_CONV", "int8")
def narrow_bias(g, name):
    return filtered(g, name)


@case("TRANSPOSE_CONV", "float32 uint8")
def transposed(g, name):
    shape, weight_shape, _, options = geometry(g, name)
    x, quantization = g.activation(shape, g.scale(0.05)), () if g.is_float else (g.scale(0.002), 125)
    weights = g.constant(random_array(g.rng, weight_shape, g.dtype), *quantization)
    inputs = [transposed_size(g, shape, weight_shape, options), weights, x]
    return g.done([x], g.operator(name, inputs, g.activation([], g.scale(0.05)), **options))


@case("Convolution2DTransposeBias", "float32")
def mediapipe(g, name):
    g.runs_on = "xnnpack"
    (mode, kernel), (height, width) = g.pick((1, 2), (2, 2), (2, 3), (2, 4)), g.between(1, 3, 2)
    height, width = 2 * height, 2 * width
    x, y = (
        g.tensor((1, height, width, 5), "float32"),
        g.tensor((1, 2 * height + kernel - 2, 2 * width + kernel - 2, 3), "float32"),
    )
    inputs = [x, *(g.constant(random_array(g.rng, shape, "float32")) for shape in ((3, kernel, kernel, 5), 3))]
    return g.done([x], *g.custom(name, inputs, [y], struct.pack("<3i", mode, 2, 2)))


@case("aeq.hadamard_rotation", "float32")
def hadamard_rotation(g, name):
    g.runs_on, g.tolerance = "xnnpack", 0
    size = g.pick(1, 2, 16, 32, 256, 512)
    shape = *g.pick((1,), (3,), (2, 2)), size * g.pick(1, 3)
    x, y = g.tensor(shape, "float32"), g.tensor(shape, "float32")
    options = flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": [1] * size})
    return g.done([x], *g.custom(name, [x], [y], bytes(options)))


@case("BATCH_MATMUL", "float32 int8 int16")
def batch_matmul(g, name):
    (rows, depth, columns), flips = g.between(1, 9, 3), (g.pick(False, True), g.pick(False, True))
    leads = g.pick(((), ()), ((3,), (3,)), ((2, 3), ()), ((2, 1), (1, 3)), ((), (2,)))
    shapes = [
        (*lead, *sizes[:: -1 if flip else 1])
        for lead, sizes, flip in zip(leads, ((rows, depth), (depth, columns)), flips, strict=True)
    ]
    inputs = [g.activation(shape, g.scale(0.02)) for shape in shapes]
    pair = inputs
    if g.dtype != "int16" and g.pick(False, True):
        is_quantized = not g.is_float or len(leads[0]) < 2  # LiteRT mixes up the scales of more leading axes
        values = random_array(g.rng, shapes[1], "int8" if is_quantized else "float32")
        inputs, pair = inputs[:1], [inputs[0], g.constant(values.clip(-127), g.scale(0.01) if is_quantized else None)]
    options = {"adjX": flips[0], "adjY": flips[1], "asymmetricQuantizeInputs": g.pick(False, True)}
    return g.done(inputs, g.operator(name, pair, g.activation([], g.scale(0.1)), **options))
