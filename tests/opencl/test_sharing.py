"""Signatures and batch sizes read one copy of the weights."""

import gc

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import OpResolverType

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of

from ..support.generators import Generator
from ..support.litert import LiteRT, assert_same, check_against_litert
from ..support.low_bit import blockwise, by_channel
from ..support.networks import SAME, decoder, one_convolution
from ..support.vendors import GPUS
from ..test_low_bit import dense

pytestmark = pytest.mark.opencl
TABLE = np.random.default_rng(0).standard_normal((512, 32), "f")


def latest_weights(model, least_bytes):
    """The handles of the large constants that the last call read."""
    engine = runner_of(model).engine
    *_, plan = engine._plans.values()
    held = [x for step in plan.steps for launch in step for x in launch.buffers if hasattr(x, "int_ptr")]
    return {x.int_ptr for x in held if x.size >= least_bytes} - {engine._arena.buffer.int_ptr}


def test_signatures_share_them_until_the_model_goes():
    from tflite_gpu_ops.backends.opencl_fallback import sharing

    gc.collect()
    before, model, held = {*sharing._alive}, tgo.load(decoder(TABLE), backend="opencl", gpu_info=GPUS["mali"]), []
    for name, signature in model.signatures.items():
        inputs = {x.keyword: torch.ones(x.shape, dtype=x.dtype) for x in signature.inputs}
        theirs = LiteRT(decoder(TABLE)).interpreter.get_signature_runner(name)
        want = theirs(**{key: x.numpy() for key, x in inputs.items()})
        np.testing.assert_allclose(signature(**inputs)["logits"], want["logits"], atol=1e-3)
        held.append(latest_weights(model, TABLE.nbytes))
    assert held[0] == held[1]
    assert len(held[0]) == 2  # the table, and its packed form
    del model, signature
    gc.collect()
    assert {*sharing._alive} <= before


@pytest.mark.parametrize("vendor", ["nvidia", "adreno"])
def test_thin_slabs_read_the_packing_of_thick_ones(vendor):
    content = one_convolution("int8", (2, 2), (44, 1, 1, 512))
    model, oracle = tgo.load(content, backend="opencl", gpu_info=GPUS[vendor]), LiteRT(content)
    assert model.steps(1)[0].why.split(",")[1][-1] < model.steps(100)[0].why.split(",")[1][-1]
    held = []
    for batch in 1, 100:
        inputs = oracle.random_inputs(np.random.default_rng(batch), batch)
        assert_same(model(*map(torch.from_numpy, inputs)), oracle.run(inputs)[0])
        held.append(latest_weights(model, 44 * 512 // 4))  # there may be four textures
    assert held[0] == held[1] != set()


@pytest.mark.parametrize(("vendor", "kind"), [("adreno", "blocks"), ("nvidia", 4), ("mali", 2)])
def test_many_rows_read_the_low_bit_weights_that_few_do(vendor, kind):
    g, shape = Generator(0, "float32"), (35, 256)
    content = dense(g, (blockwise(g, shape, 4, 32) if kind == "blocks" else by_channel(g, shape, kind))[0], 1)
    model = tgo.load(content, backend="opencl", arithmetic="xnnpack", gpu_info=GPUS[vendor])
    oracle, held = LiteRT(content, OpResolverType.AUTO), []
    for batch, kernel in (1, "packed_product"), (37, "convolution"):
        inputs = oracle.random_inputs(np.random.default_rng(batch), batch)
        assert_same(model(*map(torch.from_numpy, inputs)), oracle.run(inputs)[0], 1e-5)
        assert kernel in [step.kernel for step in model.steps(batch)]
        assert not latest_weights(model, 35 * 256)
        held.append(latest_weights(model, 35 * 256 // 4))
    assert held[0] & held[1]


def test_a_convolution_with_a_window_reads_them_too():
    g, steps = Generator(0, "int8"), {"strideH": 2, "strideW": 2}
    x, y = g.activation((2, 7, 6, 12), 0.05), g.activation((2, 4, 3, 22), 0.2)
    inputs = [x, by_channel(g, (22, 3, 3, 12), 4)[0], g.constant(np.arange(22, dtype="i4"), 0.001)]
    content = g.done([x], g.operator("CONV_2D", inputs, y, **SAME | steps))
    assert check_against_litert(content, "opencl") == ["opencl.convolution"]
    assert "unpacked from 4 bits" in tgo.load(content, backend="opencl").steps()[0].why


def test_layers_of_one_shape_keep_their_own():
    results = []
    for table in TABLE, -TABLE:
        model = tgo.load(decoder(table), backend="opencl", gpu_info=GPUS["mali"])
        results.append((model, model(*(torch.ones(x.shape, dtype=x.dtype) for x in model.inputs))))
    assert not latest_weights(results[0][0], TABLE.nbytes) & latest_weights(results[1][0], TABLE.nbytes)
