"""Low-bit weights stay packed on the GPU, in every kind of layer."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

from tflite_gpu_ops.backends import cuda
from tflite_gpu_ops.runtime.model import runner_of

from .support.backends import HOPPER, load_on_cpu, selectors_for
from .support.litert import LiteRT, assert_same, check_against_litert, with_shapes
from .support.low_bit import packed
from .support.networks import SAME
from .support.one_launch import forced, load_in_one_launch
from .support.sketch import Sketch
from .test_low_bit import dequantized

RECIPES = {"static": "int8", "16x8": "int16", "dynamic range": "float32", "weights only": "float32"}
SELECTORS = selectors_for(HOPPER)


class LowBitSketch(Sketch):
    def __init__(self, recipe, bits=4):
        super().__init__(0, RECIPES[recipe])
        self.recipe, self.bits, self.packed_bytes = recipe, bits, 0

    def operands(self, x, shape, axis=0, zero_points=0):
        """The weights and the bias."""
        channels, source = shape[axis], 1 if self.is_float else self.scale_of(x)
        scales = (self.rng.uniform(1, 2, channels) / 2**self.bits / math.sqrt(math.prod(shape) / channels)).astype("f")
        weights, _ = packed(self, shape, self.bits, scales, zero_points)
        self.subgraph.tensors[weights].quantization.quantizedDimension = axis
        self.packed_bytes += math.prod(shape) * self.bits // 8
        if self.is_float:
            bias = self.weights((channels,))
        else:
            bias = self.constant(
                self.rng.integers(-99, 99, channels, "i8" if "16" in self.dtype else "i4"), scales * source
            )
        return dequantized(self, weights) if self.recipe == "weights only" else weights, bias

    def layer(self, name, x, shape, axis=0, zero_points=0, **options):
        _, *sides, _ = self.shapes[x]
        size = (self.shapes[x][0], *(-(-side // options.get("strideH", 1)) for side in sides), shape[axis])
        result = self.activation([], 1 if self.is_float else self.scale_of(x))
        return self.operator_on(name, [x, *self.operands(x, shape, axis, zero_points)], size, result, **options)

    def depthwise(self, x, size=3, stride=1, multiplier=1, zero_points=0):
        options = SAME | {"strideH": stride, "strideW": stride, "depthMultiplier": multiplier}
        shape = 1, size, size, multiplier * self.shapes[x][3]
        return self.layer("DEPTHWISE_CONV_2D", x, shape, 3, zero_points, **options)

    def transposed(self, x, channels, size, zero_points=0):
        _, height, width, depth = self.shapes[x]
        weights, bias = self.operands(x, (channels, size, size, depth), 0, zero_points)
        shape, options = (1, 2 * height, 2 * width, channels), {"padding": "SAME", "strideH": 2, "strideW": 2}
        return self.operator_on(
            "TRANSPOSE_CONV", [self.integers(shape), weights, x, bias], shape, self.like(x), **options
        )

    def convolution(self, x, channels, size, groups=1):
        return self.layer("CONV_2D", x, (channels, size, size, self.shapes[x][3] // groups), **SAME)

    def dense(self, x, units):
        return self.layer("FULLY_CONNECTED", x, (units, self.shapes[x][-1]), keepNumDims=True)


def held_bytes(program, batch):
    """Of the constants that the kernels put on the device."""
    kernels = program.kernels(batch)
    arrays = [array for kernel in kernels.values() for array in kernel._arrays]
    arrays += [x.constant for node in kernels for x in node.inputs if x.constant is not None]
    return sum(array.nbytes for array in {id(array): array for array in arrays}.values())


def program_of(content, backends=SELECTORS, **options):
    return runner_of(load_on_cpu(content, {name: SELECTORS[name] for name in backends}, **options)).declared_program


LAYERS = {
    "3x3": lambda s: s.convolution(s.input((1, 4, 4, 256)), 128, 3),
    "1x1": lambda s: s.convolution(s.input((1, 4, 4, 2048)), 128, 1),
    "dense": lambda s: s.dense(s.input((1, 8, 2048)), 128),
    "ragged": lambda s: s.dense(s.input((1, 8, 2046)), 128),
    "two added": lambda s: s.binary("ADD", *(s.dense(s.input((1, 8, 2048)), 128) for _ in "ab")),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_device_holds_little_more_than_the_codes(recipe, layer):
    s = LowBitSketch(recipe)
    content = s.finish(LAYERS[layer](s))
    for backends in [SELECTORS, ["triton"]][: 1 + (recipe == "static")]:
        for batch in 1, 4096:
            assert s.packed_bytes <= held_bytes(program_of(content, backends), batch) < 1.2 * s.packed_bytes


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_transposed_convolution_holds_little_more_than_the_codes(size):
    s = LowBitSketch("weights only")
    content = s.finish(s.transposed(s.input((1, 4, 4, 512)), 64, size))
    assert s.packed_bytes <= held_bytes(program_of(content), 1) < 1.2 * s.packed_bytes


@pytest.mark.parametrize(
    ("recipe", "bits", "backend", "channel_bytes"),
    [("static", 4, "cuda", 6), ("static", 4, "triton", 5), ("weights only", 2, "triton", 3)],
)
def test_a_depthwise_kernel_gets_packed_filters(recipe, bits, backend, channel_bytes):
    """Nine taps are filled up to whole bytes, or for dp4a to rows of four."""
    s = LowBitSketch(recipe, bits)
    (kernel,) = program_of(s.finish(s.depthwise(s.input((1, 4, 4, 64)))), [backend]).kernels(1).values()
    (filters,) = (array for array in kernel._arrays if array.dtype == np.int8)
    assert (len(kernel.specs), filters.nbytes) == (1, 64 * channel_bytes)


def test_half_precision_keeps_them_packed():
    s = LowBitSketch("weights only")
    content = s.finish(s.dense(s.convolution(s.convolution(s.input((1, 2, 2, 64)), 128, 3), 256, 3), 64))
    assert held_bytes(program_of(content, precision="float16"), 256) < 1.2 * s.packed_bytes


@pytest.mark.parametrize("units", [1024, 1032])
def test_2_bits_take_a_quarter(units):
    s = LowBitSketch("static", 2)
    program = program_of(s.finish(s.dense(s.input((2, 1024)), units)))
    assert held_bytes(program, 1) < 1.2 * s.packed_bytes
    assert [kernel.backend for kernel in program.kernels(1).values()] == ["cuda" if units == 1024 else "triton"]


@pytest.mark.parametrize("recipe", ["static", "weights only"])
def test_a_network_in_one_launch_keeps_them_packed(recipe):
    s = LowBitSketch(recipe)
    content = with_shapes(s.finish(s.dense(s.dense(s.input((1, 1024)), 32), 8)))
    inputs = LiteRT(content).random_inputs(np.random.default_rng(0), 1)
    with forced():
        model = load_in_one_launch(content)
        assert_same(model(torch.from_numpy(inputs[0])), LiteRT(content).run(inputs)[0])
        assert held_bytes(runner_of(model).declared_program, 1) < 1.2 * s.packed_bytes


def test_layers_unpack_into_the_same_scratch():
    s = LowBitSketch("static")
    x = s.input((1, 2, 2, 64))
    program = program_of(s.finish(*(s.convolution(x, 64, 3) for _ in range(4))), ["triton"])
    assert 64 * 9 * 64 <= program.arena_bytes(1) < 1.2 * 64 * 9 * 64
    assert program.prerequisites(1) == [[], [0], [1], [2]]


@pytest.mark.parametrize(("recipe", "backend"), [*((recipe, "triton") for recipe in RECIPES), ("static", "cuda")])
@pytest.mark.parametrize(("channels", "groups"), [(5, 1), (16, 1), (32, 2)])
def test_a_convolution_gives_literts_values(channels, groups, recipe, backend):
    if backend == "cuda" and groups > 1:
        channels, groups = 80, 1
    s = LowBitSketch(recipe)
    content = with_shapes(s.finish(s.convolution(s.input((1, 4, 5, channels)), 22, 3, groups)))
    kernels = check_against_litert(content, backend, samples=2, tolerance=1e-5 * (recipe == "weights only"))
    assert any(name.startswith(backend) and "convolution" in name for name in kernels)


@pytest.mark.parametrize(("recipe", "backend"), [("static", "cuda"), ("static", "triton"), ("16x8", "triton")])
@pytest.mark.parametrize(("bits", "depth"), [(2, 24), (4, 70)])
def test_an_integer_layer_gives_literts_values(bits, depth, recipe, backend):
    s = LowBitSketch(recipe, bits)
    check_against_litert(with_shapes(s.finish(s.dense(s.input((3, depth)), 19))), backend, samples=2)


GENERAL = ["triton", pytest.param("opencl", marks=pytest.mark.opencl)]


@pytest.mark.parametrize(("backend", "kernel"), [("cuda", "depthwise_lines"), ("triton", "depthwise")])
def test_a_large_static_depthwise_layer_gives_literts_values(backend, kernel):
    s = LowBitSketch("static")
    content = with_shapes(s.finish(s.depthwise(s.input((1, 4, 5, 6)), 9)))
    assert check_against_litert(content, backend, samples=1) == [f"{backend}.{kernel}"]


@pytest.mark.parametrize("backend", ["cuda", *GENERAL])
def test_a_static_depthwise_layer_gives_literts_values(backend):
    s = LowBitSketch("static")
    content = with_shapes(s.finish(s.depthwise(s.input((1, 4, 5, 12)), 5 if backend == "cuda" else 3)))
    assert check_against_litert(content, backend, samples=2) == [f"{backend}.depthwise"]


@pytest.mark.parametrize("backend", GENERAL)
@pytest.mark.parametrize(("bits", "zero_points"), [(4, 0), (2, [1, -1, 0] * 2)])
def test_dequantized_depthwise_filters_give_literts_values(bits, zero_points, backend):
    s = LowBitSketch("weights only", bits)
    content = with_shapes(s.finish(s.depthwise(s.input((1, 4, 5, 3)), multiplier=2, zero_points=zero_points)))
    assert check_against_litert(content, backend, samples=2) == [f"{backend}.depthwise"]


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("size", [1, 3, 4])
def test_a_transposed_convolution_gives_literts_values(size, backend):
    s = LowBitSketch("weights only")
    content = with_shapes(s.finish(s.transposed(s.input((1, 2, 3, 8)), 3, size, zero_points=[2, 0, -3])))
    check_against_litert(content, backend, samples=2)


@pytest.mark.parametrize("backend", ["triton"])
def test_a_16_bit_convolution_by_channel_gives_literts_values(backend):
    s = LowBitSketch("16x8")
    content = with_shapes(s.finish(s.convolution(s.input((1, 3, 3, 8)), 8, 3, groups=8)))
    assert check_against_litert(content, backend, samples=2) == ["triton.int16_convolution"]


@pytest.mark.parametrize("backend", ["triton"])
def test_half_precision_gives_literts_values(backend):
    s = LowBitSketch("weights only")
    content = with_shapes(s.finish(s.dense(s.depthwise(s.convolution(s.input((1, 3, 3, 8)), 16, 3)), 8)))
    check_against_litert(content, backend, samples=2, tolerance=3e-3, precision="float16")


@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize(("size", "stride", "channel_bytes"), [(3, 1, 18), (5, 2, 63)])
def test_a_block_gives_literts_values(size, stride, channel_bytes, backend):
    """Tensor cores take a filter twice, in whole words, with an eighth of zeros."""
    s = LowBitSketch("static")
    y = s.convolution(s.depthwise(s.convolution(s.input((1, 6, 14, 24)), 48, 1), size, stride), 24, 1)
    content = with_shapes(s.finish(y))
    with mock.patch.object(cuda, "tuned", lambda choice, target: next(each for each in choice.tilings if each.rows)):
        assert check_against_litert(content, backend, samples=2) == ["cuda.block"]
        (kernel,) = program_of(content).kernels(1).values()
    assert kernel.specs[0].arguments[-1].nbytes == 48 * channel_bytes
