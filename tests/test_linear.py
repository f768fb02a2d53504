"""Triton's generated fully connected layers, and the passes that feed them."""

from unittest import mock

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import OpResolverType

from tflite_gpu_ops.backends.triton_kernels.heuristics import linear
from tflite_gpu_ops.backends.triton_kernels.heuristics.linear import LayerTiling

from .support.backends import HAS_GPU, each_general_backend, launched_kernels, load
from .support.generators import Generator
from .support.litert import LiteRT, assert_same, check_against_litert, random_array, run_alone, with_shapes
from .support.low_bit import blockwise, by_channel, dynamic_layer
from .support.sketch import Sketch
from .test_dynamic_range import at_boundaries, check, each_profile
from .test_low_bit import dense, dequantized

IS_NVIDIA = HAS_GPU and not torch.version.hip
TILINGS = {
    "vector": LayerTiling(1, 4, 128, 4, 1, prefetches=IS_NVIDIA),
    "split": LayerTiling(16, 16, 128, splits=4, prefetches=IS_NVIDIA),
    "plain": LayerTiling(64, 32, 64),
    "swapped": LayerTiling(64, 64, 64, swaps=True),
}
each_tiling = pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)


@each_tiling
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_each_tiling_gives_literts_floats_in_dynamic_range(bits, tiling):
    g = Generator(bits, "float32")
    dense(g, by_channel(g, (21, 208), bits)[0], 1)
    with mock.patch.object(linear, "choose_tiling", return_value=tiling), launched_kernels() as kernels:
        check(g, (1, 208), "xnnpack", "triton", samples=1)
    assert "triton.linear" in kernels


@each_tiling
@pytest.mark.parametrize("kind", ["2 bits", "4 bits", "8 bits", "blocks", "blocks with zero points"])
def test_each_tiling_multiplies_the_real_weights(kind, tiling):
    g, shape = Generator(0, "float32"), (21, 192)
    if "bits" in kind:
        weights, real = by_channel(g, shape, int(kind[0]), g.between(-1, 1, 21))
    else:
        weights, real = blockwise(g, shape, 4, 32, has_shape=True, has_zero_points=kind != "blocks")
    source = g.tensor((3, 192), "float32")
    y = g.operator(
        "FULLY_CONNECTED", [source, weights if "blocks" in kind else dequantized(g, weights), -1], g.like(source)
    )
    x = g.rng.integers(-127, 128, (3, 192)).astype("f")
    x[:, 0] = 127  # so that a dynamic-range layer's step is 1
    with mock.patch.object(linear, "choose_tiling", return_value=tiling), launched_kernels() as kernels:
        got = load(g.done([source], y), "triton")(torch.from_numpy(x))
    assert_same(got, (x @ real.astype(float).T).astype("f"), 2e-6)
    assert "triton.linear" in kernels


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 2100])
@pytest.mark.parametrize("kind", ["2 bits", "8 bits", "blocks", "weights only", "integers"])
def test_large_layers_in_the_tilings_that_they_get(kind, rows):
    g, shape = Generator(0, "int8"), (1100, 1088)
    if kind == "integers":
        x, y = g.activation((rows, shape[1]), 0.05), g.activation((rows, shape[0]), 1)
        content = g.done([x], g.operator("FULLY_CONNECTED", [x, by_channel(g, shape, 4)[0], -1], y))
    elif kind == "weights only":
        content = dense(g, dequantized(g, by_channel(g, shape, 4)[0]), rows)
    else:
        content = dense(
            g, (blockwise(g, shape, 4, 32) if kind == "blocks" else by_channel(g, shape, int(kind[0])))[0], rows
        )
    oracle, tolerance = LiteRT(content, OpResolverType.AUTO), 0 if "bits" in kind else 1e-5
    assert "triton.linear" in check_against_litert(content, "triton", None, 1, tolerance, oracle, arithmetic="xnnpack")


@each_profile
def test_three_layers_share_one_quantized_input(arithmetic):
    s = Sketch(0, "float32")
    x = s.input((1, 5, 24))
    content = with_shapes(s.finish(*(dynamic_layer(s, s.reshape(x, (5, 24)), units) for units in (8, 16, 24))))
    model, x = load(content, "triton", arithmetic=arithmetic), at_boundaries(s.rng, 5, 24)[None, None]
    assert [step.kernel for step in model.steps() if step.kernel != "view"] == ["fully_connected", *["linear"] * 3]
    for got, want in zip(model(torch.from_numpy(x)), run_alone(arithmetic, content, [[x]])[0], strict=True):
        assert_same(got[0], want[0], 0)


def test_a_layer_norm_quantizes_its_rows_for_the_next_layer():
    s = Sketch(0, "float32")
    x = s.input((1, 9, 40))
    total = s.binary("ADD", dynamic_layer(s, x, 40), x)
    content = with_shapes(s.finish(dynamic_layer(s, s.layer_norm(total, [2]), 16), total))
    kernels = check_against_litert(content, "triton", None, 2, 1e-2)  # a last place can become a step
    assert kernels == ["triton.fully_connected", "triton.linear", "triton.fused_rows", "triton.linear"]


@each_profile
@each_general_backend
def test_patches_are_the_rows_of_a_product(backend, arithmetic):
    g = Generator(0, "float32")
    x, scales = g.tensor((2, 4, 9, 3), "float32"), g.rng.uniform(0.01, 0.02, 5)
    inputs = [x, g.constant(random_array(g.rng, (5, 2, 3, 3), "int8"), scales), g.constant(np.ones(5, "f"))]
    options = {"strideH": 2, "strideW": 3, "dilationHFactor": 1, "dilationWFactor": 1}
    g.connect([x], [g.operator("CONV_2D", inputs, g.tensor([], "float32"), **options)])
    with launched_kernels() as kernels:
        check(g, (2, 4, 9, 3), arithmetic, backend, samples=2)
    assert backend != "triton" or "triton.linear" in kernels


@each_general_backend
def test_a_rotation_of_halves_is_one_step(backend):
    s = Sketch(0, "float32")
    x = s.input((1, 3, 16))
    turned = s.concatenate([s.unary("NEG", s.slice(x, 2, 8, 8)), s.slice(x, 2, 0, 8)], 2)
    kernels = check_against_litert(s.finish(s.binary("ADD", s.binary("MUL", turned, s.weights((16,))), x)), backend)
    assert set(kernels) == {f"{backend}.fused_pointwise"}
