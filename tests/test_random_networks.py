"""Seeded networks of many operators, where fusion and the reuse of memory could go wrong."""

import numpy as np
import pytest
import torch

from .support.backends import each_general_backend, load
from .support.generators import ACTIVATIONS, Generator, added
from .support.litert import as_tuple, assert_same, random_array, run_alone, with_shapes
from .support.networks import SAME

SHAPE = 1, 4, 4, 8
KINDS = (
    *("CONV_2D", "CONV_2D", "ADD", "ADD", "MUL", "SUB", "RELU", "RELU6", "LOGISTIC", "TANH", "LEAKY_RELU"),
    *("TRANSPOSE", "PAD", "JOIN", "POOL"),
)


def step(g, a, b):
    """Every result has the shape of the input."""
    fresh, low = g.activation([], g.scale(0.05)), -128 * (g.dtype == "int8")
    match name := g.pick(*KINDS):
        case "CONV_2D":
            return g.filtered(
                name, a, (8, 1, g.pick(1, 3), 8), **SAME | {"fusedActivationFunction": g.pick(*ACTIVATIONS)}
            )
        case "ADD":
            return added(g, a, b)
        case "MUL" | "SUB":
            return g.operator(name, [a, b], g.activation([], g.scale(0.1)))
        case "LOGISTIC" | "TANH":
            quantization = (1 / 256, low) if name == "LOGISTIC" else (1 / 128, low + 128)
            return g.operator(name, [a], g.tensor([], g.dtype, *(() if g.is_float else quantization)))
        case "TRANSPOSE":
            return g.operator(name, [a, g.integers(0, 2, 1, 3)], g.like(a))
        case "PAD" | "JOIN":
            if name == "PAD":
                wide = g.operator(name, [a, g.integers([(0, 0), (0, 0), (0, 0), (3, 2)])], g.like(a))
            else:
                wide = g.operator("CONCATENATION", [a, a], g.like(a), axis=3)
            return g.operator("SLICE", [wide, g.integers(0, 0, 0, 2), g.integers(SHAPE)], g.like(a))
        case "POOL":
            return g.operator("MAX_POOL_2D", [a], g.like(a), filterHeight=2, filterWidth=2, **SAME)
    return g.operator(name, [a], g.like(a) if name == "RELU6" else fresh, **({"alpha": 0.3} if "LEAKY" in name else {}))


QUANTIZED = [("uint8", "reference"), *(("int8", name) for name in ("reference", "xnnpack", "micro"))]
pytestmark = pytest.mark.filterwarnings("error:.*reference arithmetic")


@each_general_backend
@pytest.mark.parametrize("seed", range(8))
def test_a_float_network(seed, backend):
    check("float32", "reference", seed, backend)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("dtype", "arithmetic"), QUANTIZED)
def test_a_quantized_network(dtype, arithmetic, seed, backend):
    check(dtype, arithmetic, seed, backend)


def check(dtype, arithmetic, seed, backend):
    g = Generator(seed, dtype)
    tensors = [g.activation(SHAPE, 0.05)]
    for _ in range(12):
        tensors.append(step(g, g.pick(*tensors[-2:], tensors[-1]), g.pick(*tensors)))
    inner = g.pick(*tensors[1:-1])
    last = g.filtered("CONV_2D", inner, (8, 1, 1, 8), **SAME)  # so that CUDA has a kernel in each
    content = with_shapes(g.done(tensors[:1], tensors[-1], inner, last))
    x = random_array(np.random.default_rng(seed), (2, *SHAPE), dtype)
    results = as_tuple(load(content, backend, arithmetic=arithmetic)(torch.from_numpy(x)))
    for pair in zip(results, run_alone(arithmetic, content, [[x]])[0], strict=True):
        assert_same(*pair)
