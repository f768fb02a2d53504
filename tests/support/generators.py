"""Seeded one-operator models. Scales are aimed at rounding ties, which random ones almost never hit."""

import math

import numpy as np
from tflite_writer import ModelWriter

from .litert import random_array

DTYPES = "float32", "int8", "uint8"
QUANTIZED = "int8", "uint8", "int16"
ACTIVATIONS = "NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1"


class Generator(ModelWriter):
    def __init__(self, seed, dtype):
        super().__init__()
        self.rng, self.dtype = np.random.default_rng([seed, *dtype.encode()]), dtype
        self.is_float = dtype == "float32"
        self.adjust, self.calls, self.runs_on, self.tolerance = lambda *inputs: inputs, 1, None, 1e-5

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def scale(self, near):
        """A power of two, a short decimal or any float. Products of the first two kinds land on ties."""
        power = 2.0 ** round(math.log2(near))
        return float(np.float32(self.pick(power, power, float(f"{near:.0e}"), near * self.rng.uniform(0.7, 1.4))))

    def zero_point(self, dtype):
        limits = np.iinfo(dtype)
        return 0 if dtype == "int16" else self.pick(limits.min, *(limits.min + z for z in self.between(60, 200, 3)))

    def activation(self, shape, scale, dtype=None):
        dtype = dtype or self.dtype
        return self.tensor(
            shape,
            dtype,
            *(
                ()
                if dtype not in QUANTIZED
                else (scale / 128 if dtype == "int16" == self.dtype else scale, self.zero_point(dtype))
            ),
        )

    def like(self, x):
        quantization = self.subgraph.tensors[x].quantization
        return self.tensor([], self.dtype, *((quantization.scale, quantization.zeroPoint) if quantization else ()))

    def scale_of(self, tensor):
        return (
            1.0
            if self.subgraph.tensors[tensor].quantization is None
            else float(self.subgraph.tensors[tensor].quantization.scale[0])
        )

    def integers(self, *values, dtype="int32"):
        return self.constant(np.array(values[0] if len(values) == 1 else values, dtype))

    def shape(self, least=1, most=4):
        return self.between(1, 5, self.between(least, most))

    def variable(self, *arguments):
        index = self.tensor(*arguments)
        self.subgraph.tensors[index].isVariable = True
        return index

    def done(self, inputs, *outputs):
        self.connect(inputs, outputs)
        return self.content()

    def filtered(self, name, x, shape, axis=0, bias=True, **options):
        """An operator with weights of `shape`, and a result whose scale keeps most values off the clamps."""
        channels = shape[axis]
        weights, depth = random_array(self.rng, shape, self.dtype), math.prod(shape) // channels
        options.setdefault("fusedActivationFunction", self.pick(*ACTIVATIONS))
        if self.is_float:
            weights /= math.sqrt(depth)
            inputs = self.constant(weights), self.constant(random_array(self.rng, channels, "float32")) if bias else -1
            return self.operator(name, [x, *inputs], self.tensor([], "float32"), **options)
        span = self.pick(3, 3, 127, 255)  # small weights give large multipliers, where ties are frequent
        zero_point = self.pick(128, *self.between(1, 254, 2)) if self.dtype == "uint8" else 0
        if span < 255:
            weights = np.clip(self.rng.integers(-span, span + 1, shape) + zero_point, *_range(self.dtype))
        per_channel = self.dtype == "int8" and self.pick(True, True, False)
        weights = weights.astype(self.dtype) if self.dtype == "uint8" else weights.astype("int8").clip(-127)
        spread = max(np.abs(weights.astype(int) - zero_point).mean(), 1) * math.sqrt(depth) * self.pick(0.3, 1, 2, 4)
        out_scale = self.scale(self.pick(0.01, 0.03, 0.1))
        scales = [self.scale(out_scale / self.scale_of(x) / spread) for _ in range(channels if per_channel else 1)]
        biases = self.rng.integers(-40 * spread, 40 * spread + 1, channels).astype(np.int32)
        inputs = [x, self.constant(weights, scales, zero_point, axis if per_channel else 0)]
        inputs.append(self.constant(biases, np.float32(scales) * self.scale_of(x)) if bias else -1)
        return self.operator(name, inputs, self.activation([], out_scale), **options)

    def window(self, largest_kernel=4, dilates=True):
        """Options, a kernel, and an image that it fits."""
        kernel = self.pick(
            (1, 1), (3, 3), (3, 3), self.between(1, largest_kernel, 2), self.between(1, largest_kernel, 2)
        )
        strides = self.pick((1, 1), (1, 1), (2, 2), self.between(1, 4, 2))
        dilations = self.pick((1, 1), (1, 1), self.between(1, 3, 2)) if dilates else (1, 1)
        options = {"padding": self.pick("SAME", "SAME", "VALID"), "strideH": strides[0], "strideW": strides[1]}
        if dilates:
            options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
        least = [(k - 1) * d * (options["padding"] == "VALID") for k, d in zip(kernel, dilations, strict=True)]
        return options, kernel, (self.pick(1, 1, 1, 2), *(size + self.between(1, 9) for size in least))


def _range(dtype):
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def convolution(g, groups=1):
    options, kernel, image = g.window()
    depth, width = g.pick(1, 3, 5, 8, 12, 16, 24, 72, 80), g.pick(1, 6, 8, 16, 21, 32, 40)
    x = g.activation((*image, depth * groups), g.scale(0.05))
    return g.done([x], g.filtered("CONV_2D", x, (width * groups, *kernel, depth), **options))


def grouped_convolution(g):
    return convolution(g, g.pick(2, 3))


def depthwise(g, channels=None, multiplier=None):
    options, kernel, image = g.window(largest_kernel=g.pick(5, 7))
    channels, multiplier = channels or g.pick(2, 3, 8, 17), multiplier or g.pick(1, 2, 3)
    x = g.activation((*image, channels), g.scale(0.05))
    shape = 1, *kernel, channels * multiplier
    return g.done([x], g.filtered("DEPTHWISE_CONV_2D", x, shape, 3, depthMultiplier=multiplier, **options))


def aligned_depthwise(g):
    return depthwise(g, g.pick(4, 8, 20, 48), 1)


def fully_connected(g):
    depth, keeps = g.pick(1, 7, 16, 33, 64, 200, 320), g.pick(False, True)
    shape = g.pick((1, depth), (19, depth), (2, 3, depth), (depth,) if keeps else (3, depth, 2))
    x, units = g.activation(shape, g.scale(0.05)), g.pick(1, 10, 32, 67)
    return g.done([x], g.filtered("FULLY_CONNECTED", x, (units, depth), bias=g.pick(True, False), keepNumDims=keeps))


def added(g, a, b):
    scale = g.scale(max(g.scale_of(a), g.scale_of(b)) * g.pick(0.3, 1, 2, 2, 4))
    return g.operator("ADD", [a, b], g.activation([], scale), fusedActivationFunction=g.pick(*ACTIVATIONS))


def add(g):
    shape = g.between(1, 6, g.between(1, 5))
    broadcast = [[g.pick(size, size, 1) for size in shape][g.between(0, len(shape)) :] for _ in range(2)]
    shapes = g.pick((shape, shape), (shape, broadcast[0]), broadcast)
    a, b = (g.activation(shape, g.scale(g.pick(0.02, 0.05))) for shape in shapes)
    if g.pick(True, True, False):
        return g.done([a, b], added(g, a, b))
    quantization = () if g.is_float else (g.scale(0.03), g.zero_point(g.dtype))
    constant = g.constant(random_array(g.rng, shapes[1], g.dtype), *quantization)
    return g.done([a], added(g, *g.pick((a, constant), (constant, a))))


def residual_block(g):
    channels, is_depthwise = g.pick(8, 12, 32), g.pick(False, False, True)
    x = g.activation((1, *g.between(3, 9, 2), channels), g.scale(0.05))
    options = {"padding": "SAME", "strideH": 1, "strideW": 1}
    if is_depthwise:
        branch = g.filtered("DEPTHWISE_CONV_2D", x, (1, 3, 3, channels), 3, depthMultiplier=1, **options)
    else:
        branch = g.filtered("CONV_2D", x, (channels, *g.pick((1, 1), (3, 3)), channels), **options)
    return g.done([x], added(g, *g.pick((x, branch), (branch, x))))


def pool(g, name):
    options, kernel, image = g.window(largest_kernel=5, dilates=False)
    x = g.activation((*image, g.pick(1, 5, 16)), g.scale(0.05))
    options |= {"filterHeight": kernel[0], "filterWidth": kernel[1], "fusedActivationFunction": g.pick(*ACTIVATIONS)}
    return g.done([x], g.operator(name, [x], g.like(x), **options))


def max_pool(g):
    return pool(g, "MAX_POOL_2D")


def average_pool(g):
    return pool(g, "AVERAGE_POOL_2D")


def global_average_pool(g):
    height, width = g.between(1, 8, 2)
    x = g.activation((g.pick(1, 2), height, width, g.pick(3, 64, 100)), g.scale(0.05))
    options = {"padding": "VALID", "strideH": g.pick(1, height), "strideW": 1, "filterHeight": height}
    options |= {"filterWidth": width, "fusedActivationFunction": g.pick(*ACTIVATIONS)}
    return g.done([x], g.operator("AVERAGE_POOL_2D", [x], g.like(x), **options))


def mean(g):
    shape = [g.pick(1, 2, 3, 4, 7, 8) for _ in range(g.between(1, 5))]
    x, axes = g.activation(shape, g.scale(0.05)), g.between(-len(shape), len(shape) - 1, g.between(1, 3))
    y = g.pick(g.like(x), g.activation([], g.scale(g.pick(0.02, 0.05, 0.1))))
    return g.done([x], g.operator("MEAN", [x, g.constant(np.array(axes, np.int32))], y, keepDims=g.pick(False, True)))


def softmax(g):
    # LiteRT ends the process when a row's exponentials add up to 512, so long rows get steep scales.
    width = g.pick(1, 2, 10, 33, 256, 1001, 2500)
    x = g.activation(
        (*g.between(1, 3, g.between(0, 3)), width), g.scale(0.2 if width > 500 else g.pick(0.004, 0.05, 0.5))
    )
    dtype = g.dtype if g.is_float else g.pick(g.dtype, g.dtype, "int16")
    y = g.tensor([], dtype, *(() if g.is_float else (2.0 ** -np.iinfo(dtype).bits, np.iinfo(dtype).min)))
    return g.done([x], g.operator("SOFTMAX", [x], y, beta=g.pick(1.0, 1.0, 0.5, 2.25)))


def quantize(g):
    shape, dtype = (2, 3, g.pick(5, 300)), g.pick("int8", "uint8", "int16")
    x = g.activation(shape, g.scale(0.05))
    if g.is_float and g.pick(True, False):
        axis, zero_point = g.between(0, 2), g.zero_point(dtype)
        y = g.tensor(shape, dtype, [g.scale(0.02) for _ in range(shape[axis])], zero_point, axis)
    else:
        y = g.activation(shape, g.scale(g.pick(0.02, 0.05, 0.1, 0.4)), dtype)
    return g.done([x], g.operator("QUANTIZE", [x], y))


def dequantize(g):
    shape, axis = (2, 3, 50), g.between(0, 2)
    if g.is_float:
        x = g.tensor(shape, "float16")
    else:
        count = 1 if g.dtype == "int16" else g.pick(1, shape[axis])
        zero_points = [g.zero_point(g.dtype) for _ in range(count)]
        x = g.tensor(shape, g.dtype, [g.scale(0.05) for _ in range(count)], zero_points, axis)
    return g.done([x], g.operator("DEQUANTIZE", [x], g.tensor(shape, "float32")))
