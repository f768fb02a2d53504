"""The layers of 16x8 files, each as one kernel."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import TensorType

from .support.generators import Generator
from .support.litert import LiteRT, check_against_litert

on_triton = pytest.mark.parametrize("backend", ["triton"])
SAME = {"padding": "SAME", "strideH": 1, "strideW": 1}
# The operator, the shapes of its input and its weights, and its options.
LAYERS = {
    "stem": ("CONV_2D", (1, 9, 8, 3), (20, 5, 5, 3), SAME | {"strideH": 2, "strideW": 2}),
    "patches": ("CONV_2D", (1, 6, 8, 3), (70, 3, 4, 3), {"padding": "VALID", "strideH": 3, "strideW": 4}),
    "dilated": ("CONV_2D", (2, 4, 5, 32), (8, 2, 2, 32), SAME | {"dilationHFactor": 2, "dilationWFactor": 3}),
    "depthwise": ("DEPTHWISE_CONV_2D", (1, 5, 6, 70), (1, 3, 2, 70), SAME | {"depthMultiplier": 1, "strideH": 2}),
    "shallow": ("FULLY_CONNECTED", (5, 40), (33, 40), {}),
    "deep": ("FULLY_CONNECTED", (3, 1100), (16, 1100), {}),
}


def layer(g, name, shape, weight_shape, options, spread, bias_type="int64"):
    """The channels' scales lie within a factor of `spread`."""
    axis = 3 * (name == "DEPTHWISE_CONV_2D")
    channels, codes = weight_shape[axis], g.rng.integers(-127, 128, weight_shape, "i1")
    scales = [g.scale(spread ** -g.rng.random() / (80 * (codes.size / channels) ** 0.5)) for _ in range(channels)]
    x, bias = g.tensor(shape, "int16", 1.0), g.rng.integers(-(2**20), 2**20, channels, bias_type)
    inputs = [x, g.constant(codes, scales, 0, axis), g.constant(bias, scales)]
    if not axis:
        options = options | {"quantizedBiasType": getattr(TensorType, bias_type.upper())}
    return x, g.operator(name, inputs, g.tensor([], "int16", 1.0), **options)


@on_triton
@pytest.mark.parametrize(
    ("kind", "spread", "bias_type"),
    [*((kind, 8, "int64") for kind in LAYERS), ("stem", 2**22, "int64"), ("dilated", 8, "int32")],
)
def test_a_layer_is_one_kernel(kind, spread, bias_type, backend):
    g = Generator(0, "int16")
    x, y = layer(g, *LAYERS[kind], spread, bias_type)
    content = g.done([x], y)
    assert check_against_litert(content, backend) == ["triton.int16_convolution"]
    oracle = LiteRT(content)
    assert len(np.unique(oracle.run(oracle.random_inputs(np.random.default_rng(0), 1))[0])) > 30


@on_triton
def test_a_residual_sum_is_its_tail(backend):
    g = Generator(1, "int16")
    x, y = layer(g, "CONV_2D", (1, 4, 4, 16), (16, 3, 3, 16), SAME, 4)
    total = g.operator("ADD", [x, y], g.tensor([], "int16", 1.7), fusedActivationFunction="RELU")
    assert check_against_litert(g.done([x], total), backend) == ["triton.int16_convolution"]
