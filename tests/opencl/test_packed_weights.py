"""Every convolution reads low-bit weights as the file stores them."""

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo

from ..support.generators import Generator
from ..support.litert import assert_same, runtime_for, with_shapes
from ..support.low_bit import blockwise, packed
from ..support.networks import SAME
from ..support.vendors import GPUS
from ..test_low_bit import dense, dequantized
from ..test_packed_weights import RECIPES, LowBitSketch
from .test_sharing import latest_weights

pytestmark = pytest.mark.opencl


def check(content, tolerance=1e-5, vendor="nvidia", arithmetic="reference", twin=None):
    """Returns the model, after a call. LiteRT runs the `twin` of a file that it does not take."""
    model = tgo.load(content, backend="opencl", gpu_info=GPUS[vendor], arithmetic=arithmetic)
    oracle = runtime_for(arithmetic, twin or content)
    inputs = oracle.random_inputs(np.random.default_rng(0), 3)
    assert_same(model(*map(torch.from_numpy, inputs)), oracle.run(inputs)[0], tolerance)
    reasons = [step.why for step in model.steps(3) if (step.backend, step.kernel) == ("opencl", "convolution")]
    assert reasons
    assert all("unpacked from" in why for why in reasons)
    return model


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("channels", "outputs", "groups"), [(1, 6, 1), (5, 7, 1), (16, 10, 2), (21, 27, 3)])
def test_any_channels_and_groups(channels, outputs, groups, recipe):
    s = LowBitSketch(recipe)
    content = with_shapes(s.finish(s.convolution(s.input((1, 4, 5, channels)), outputs, 3, groups)))
    check(content, 1e-5 * (recipe == "weights only"))


@pytest.mark.parametrize("vendor", GPUS)
@pytest.mark.parametrize(("recipe", "bits"), [("static", 4), ("weights only", 2)])
def test_each_vendors_tiles(recipe, bits, vendor):
    s, strides = LowBitSketch(recipe, bits), {"strideH": 2, "strideW": 2}
    y = s.layer("CONV_2D", s.input((2, 7, 6, 30)), (42, 3, 3, 15), **SAME | strides)
    check(with_shapes(s.finish(y)), vendor=vendor)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("channels", "groups"), [(256, 1), (255, 1), (512, 2), (510, 2)])
def test_the_device_holds_the_codes_and_nothing_as_large(channels, groups, recipe):
    s = LowBitSketch(recipe)
    model = check(with_shapes(s.finish(s.convolution(s.input((1, 2, 2, channels)), 32, 3, groups))))
    assert len(latest_weights(model, s.packed_bytes)) == 1
    assert not latest_weights(model, s.packed_bytes + 1)


@pytest.mark.parametrize("depth", [24, 22])
@pytest.mark.parametrize("zero_point", [-3, 127])
def test_integer_weights_with_a_zero_point(zero_point, depth):
    """Less 127, they no longer fit a byte."""
    contents = []
    for is_twin in False, True:
        g = Generator(0, "int8")
        x, y = g.activation((9, depth), 0.05), g.activation((9, 7), 0.005 * abs(zero_point) + 0.02)
        weights, codes = packed(g, (7, depth), 4, 0.01, zero_point)
        weights = g.constant(codes, 0.01, zero_point) if is_twin else weights
        contents.append(g.done([x], g.operator("FULLY_CONNECTED", [x, weights, -1], y)))
    check(contents[0], twin=contents[1])


def test_blocks_that_end_within_a_slice():
    g = Generator(0, "float32")
    weights, _ = blockwise(g, (7, 24), 4, 6, has_shape=True, has_zero_points=True)
    check(dense(g, weights, 9), arithmetic="xnnpack")


@pytest.mark.parametrize("size", [1, 3, 4])
def test_a_transposed_convolution_of_odd_channels(size):
    s = LowBitSketch("weights only")
    check(with_shapes(s.finish(s.transposed(s.input((1, 2, 3, 7)), 3, size, zero_points=[2, 0, -3]))))


def test_depthwise_filters_with_several_scales_each():
    contents = []
    for is_twin in False, True:
        s = LowBitSketch("weights only")
        x, bias, (weights, real) = s.input((1, 4, 5, 6)), s.weights((6,)), blockwise(s, (1, 3, 3, 6), 4, 3)
        inputs = [x, s.constant(real) if is_twin else dequantized(s, weights), bias]
        contents.append(s.finish(s.operator_on("DEPTHWISE_CONV_2D", inputs, (1, 4, 5, 6), depthMultiplier=1, **SAME)))
    check(contents[0], twin=contents[1])
