"""precision="float16"."""

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of

from .support import networks
from .support.backends import each_general_backend
from .support.generators import Generator
from .support.litert import LiteRT, as_tuple, check_against_litert
from .support.networks import SAME, segmenter


def stored_dtypes(content):
    graph = runner_of(tgo.load(content, backend="reference", precision="float16")).declared_program.graph
    return {"+".join(node.operators): node.output.dtype.name for node in graph.nodes}


@each_general_backend
def test_all_but_the_ends_is_stored_as_float16(backend):
    kernels = check_against_litert(segmenter(), backend, tolerance=3e-3, precision="float16")
    assert {name.partition(".")[0] for name in kernels} == {backend}
    assert set(stored_dtypes(segmenter()).values()) == {"float16", "float32"}
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_against_litert(segmenter(), backend, precision="float16")


def test_what_could_overflow_or_is_quantized_stays_float32():
    g = Generator(0, "float32")
    x = g.activation((1, 4, 4, 8), 1)
    first = g.filtered("CONV_2D", x, (8, 1, 1, 8), **SAME)
    second = g.filtered("DEPTHWISE_CONV_2D", first, (1, 3, 3, 8), 3, depthMultiplier=1, **SAME)
    squares = g.operator("SQUARE", [second], g.like(x))
    total = g.operator("SUM", [squares, g.integers(3)], g.like(x))
    content = g.done([x], g.operator("QUANTIZE", [total], g.tensor([], "int8", 0.1)))
    assert stored_dtypes(content) == {
        "CONV_2D": "float16",
        "DEPTHWISE_CONV_2D": "float32",
        "SQUARE+SUM+QUANTIZE": "int8",
    }


@each_general_backend
def test_dynamic_range_layers_hand_on_halves(backend):
    g = Generator(0, "float32")
    y = x = g.activation((6, 32), 1)
    for _ in range(2):
        weights = g.constant(g.rng.integers(-127, 128, (32, 32), "i1"), 0.003)
        y = g.operator("GELU", [g.operator("FULLY_CONNECTED", [y, weights, -1], g.like(x))], g.like(x))
    content = g.done([x], y)
    check_against_litert(content, backend, tolerance=2e-2, precision="float16")
    graph = runner_of(tgo.load(content, backend=backend, precision="float16")).declared_program.graph
    assert [y.shape for node in graph.nodes for y in node.outputs if y.dtype == np.float16] == [(6, 32)]


def test_the_command_line_takes_it(command, tmp_path):
    x = np.random.default_rng(0).standard_normal((1, 6, 6, 3), "f")
    (tmp_path / "model.tflite").write_bytes(segmenter())
    np.save("x.npy", x)
    command("run", "model.tflite", "x.npy", "--precision", "float16", "--output", "y.npz")
    (got,), (want,) = np.load("y.npz").values(), LiteRT(segmenter()).run([x[None]])
    assert 1e-5 < np.abs(got - want).max() / np.abs(want).max() < 3e-3


def test_integer_models_keep_their_bits(backend):
    assert check_against_litert(networks.classifier(), backend, precision="float16")


@pytest.mark.parametrize("backend", ["reference", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name", ["blazeface_float16", "blazeface_sparse_float16", "vww_float32", "conformer_float32", "dtln_float32"]
)
def test_real_models_stay_near_litert(data, name, backend):
    content = (data / "models" / f"{name}.tflite").read_bytes()
    oracle = LiteRT(content)
    inputs = [x.clip(-1, 1) if x.dtype.kind == "f" else x for x in oracle.random_inputs(np.random.default_rng(0), 1)]
    results = as_tuple(tgo.load(content, backend=backend, precision="float16")(*map(torch.from_numpy, inputs)))
    for got, want in zip(results, oracle.run(inputs), strict=True):
        assert got.numpy().dtype == want.dtype
        np.testing.assert_allclose(got, want, 0, 1e-2 * np.abs(want).max())
