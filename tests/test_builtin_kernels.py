"""What XNNPACK leaves to LiteRT's optimized kernels in a converted transformer."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import tflite_gpu_ops as tgo

from .support.generators import Generator
from .support.litert import LiteRT, check_against_litert

pytestmark = pytest.mark.filterwarnings("error")


def check(content, inputs):
    check_against_litert(
        content, "reference", inputs, oracle=LiteRT(content, OpResolverType.AUTO), arithmetic="xnnpack"
    )


@pytest.mark.parametrize("size", [5, 64, 71])
def test_quantizing_to_int16_at_ties(size):
    for seed in range(4):
        g = Generator(seed, "float32")
        x, y = g.tensor((size,), "float32"), g.tensor((size,), "int16", g.scale(6e-4))
        ties = ((g.rng.integers(-34000, 34000, (40, size)) + 0.5) * g.scale_of(y)).astype(np.float32)
        ties[:4] = np.float32([np.nan, np.inf, -np.inf, 1e20])[:, None]
        check(g.done([x], g.operator("QUANTIZE", [x], y)), [ties])


@pytest.mark.parametrize("shapes", [((256, 256), (256, 256)), ((256, 1), (256,)), ((256,), (256, 1))])
@pytest.mark.parametrize("ratio", [3e-4, 1.4e-10])
def test_adding_a_faint_operand_in_int8(ratio, shapes):
    """As a norm's epsilon is. Each pair of bytes occurs."""
    g, values = Generator(0, "int8"), np.arange(-128, 128, dtype=np.int8)
    a, b = g.tensor(shapes[0], "int8", 0.0213, -7), g.tensor(shapes[1], "int8", 0.0213 * ratio, -128)
    content = g.done([a, b], g.operator("ADD", [a, b], g.tensor((256, 256), "int8", 0.02, 3)))
    first, second = (np.resize(values, shape) for shape in shapes)
    check(content, [first[None], (second.T if first.size > 256 else second)[None].copy()])


def test_a_sum_that_depends_on_the_loop_is_not_promised():
    """One pair of bytes then gives another result in the loop that broadcasts."""
    g = Generator(0, "int8")
    a, b = g.tensor((256, 1), "int8", 0.0213, -7), g.tensor((256,), "int8", 0.0213 * 6.7e-7, -128)
    content = g.done([a, b], g.operator("ADD", [a, b], g.tensor((256, 256), "int8", 0.02, 3)))
    with pytest.warns(UserWarning, match="ADD.*reference arithmetic"):
        tgo.load(content, arithmetic="xnnpack")


@pytest.mark.parametrize("bias_type", [None, "int32", "int64"])
def test_a_16x8_layer_rounds_by_the_width_of_its_bias(bias_type):
    """A decoder's layers have none."""
    for seed in range(12):
        g = Generator(seed, "int16")
        rows, units = g.pick(1, 9), g.pick(5, 37)
        scales = [g.scale(g.pick(0.01, 0.1, 2)) for _ in range(g.pick(1, units))]
        x, y = g.tensor((rows, 16), "int16", g.scale(0.3)), g.tensor((rows, units), "int16", g.scale(0.3))
        weights = g.constant(g.rng.integers(-9, 9, (units, 16), np.int8), scales)
        bias = -1
        if bias_type:
            bias = g.constant(g.rng.integers(-99, 99, units, bias_type), np.float32(scales) * g.scale_of(x))
        content = g.done([x], g.operator("FULLY_CONNECTED", [x, weights, bias], y))
        check(content, [g.rng.integers(-4000, 4000, (40, rows, 16), np.int16)])
