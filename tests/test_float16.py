"""Operators on float16 tensors, against whichever of LiteRT's kernels takes them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from tflite_writer import ModelWriter

from tflite_gpu_ops.importer.lowerings.half import OPERATORS

from .support.backends import each_general_backend, load
from .support.cases import CASES
from .support.litert import LiteRT, check_against_litert
from .support.plain_torch import generated

# LiteRT rounds or approximates inside these, by a few last places of the largest result.
INEXACT = {
    *("AVERAGE_POOL_2D", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "ELU", "EXP", "FULLY_CONNECTED", "GELU"),
    *("HARD_SWISH", "LEAKY_RELU", "LOG", "MEAN", "RSQRT", "SOFTMAX", "SQRT", "SQUARED_DIFFERENCE", "SUM"),
}
# With these instructions XNNPACK also keeps its sums in float16, and its exponential overflows sooner.
COMPUTES_IN_HALVES = Path("/proc/cpuinfo").exists() and "avx512_fp16" in Path("/proc/cpuinfo").read_text()
TOLERANCE = 2e-2 if COMPUTES_IN_HALVES else 3e-3
KEYS = {key[0]: key for key in reversed(CASES) if key[0] in OPERATORS and key[1] == "float32"}


def halved(content):
    writer = ModelWriter()
    writer.model = schema.ModelT.InitFromPackedBuf(content)
    for tensor in writer.model.subgraphs[0].tensors:
        if tensor.type == schema.TensorType.FLOAT32:
            tensor.type, buffer = schema.TensorType.FLOAT16, writer.model.buffers[tensor.buffer]
            if buffer.data is not None:
                buffer.data = np.array(buffer.data).view(np.float32).astype(np.float16).view(np.uint8)
    return writer.content()


def check(name, seed, backend):
    """Gives whether LiteRT took the model."""
    g, content = generated(KEYS[name], seed)
    content = halved(content)
    for arithmetic, resolver in ("reference", OpResolverType.BUILTIN_REF), ("xnnpack", OpResolverType.AUTO):
        try:
            oracle = LiteRT(content, resolver)
            inputs = g.adjust(*oracle.random_inputs(g.rng, 3))
            inputs = [x.astype(np.float16) if x.dtype.kind == "f" else x for x in inputs]
            inputs = [x.clip(max=10) for x in inputs] if name == "EXP" and COMPUTES_IN_HALVES else inputs
            oracle.run(inputs)
        except RuntimeError:
            continue
        check_against_litert(content, backend, inputs, 3, TOLERANCE * (name in INEXACT), oracle, arithmetic=arithmetic)
        return True
    return False


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator(name):
    assert sum(check(name, seed, "reference") for seed in range(3))


@each_general_backend
@pytest.mark.parametrize("name", ["ADD", "FULLY_CONNECTED", "LESS", "SOFTMAX"])
def test_on_every_back_end(name, backend):
    assert check(name, 0, backend)


@pytest.mark.parametrize("name", ["ADD", "MUL"])
@pytest.mark.parametrize(("arithmetic", "resolver"), [("reference", "BUILTIN_REF"), ("xnnpack", "AUTO")])
def test_overflow(name, arithmetic, resolver):
    writer = ModelWriter()
    x = writer.tensor((5,), "float16")
    writer.connect([x], [writer.operator(name, [x, x], writer.tensor((5,), "float16"))])
    inputs, oracle = (
        [np.float16([[6e4, -6e4, np.inf, np.nan, 6e-8]])],
        LiteRT(writer.content(), OpResolverType[resolver]),
    )
    check_against_litert(writer.content(), "reference", inputs, tolerance=0, oracle=oracle, arithmetic=arithmetic)


def test_the_reported_file(data):
    path = data / "reports" / "missing_float16_arithmetic.tflite"
    model, arrays = load(path, "reference"), np.load(path.with_suffix(".npz"))
    got = model(*(torch.from_numpy(arrays[name]) for name in arrays if name.startswith("in")))
    np.testing.assert_array_equal(got.numpy(), arrays["want0"])
