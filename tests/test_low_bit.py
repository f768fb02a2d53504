"""Weights of 2 and 4 bits, by channel and by block: their results, and that they stay packed."""

import tracemalloc

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import OpResolverType

import tflite_gpu_ops as tgo

from .support.backends import each_general_backend, load
from .support.generators import Generator
from .support.litert import LiteRT, assert_same, check_against_litert, random_array
from .support.low_bit import blockwise, by_channel, packed
from .test_dynamic_range import check, each_profile, inputs_for

# LiteRT's reference resolver has no kernel for blocks without a shape, so the builtin one stands for it.
BLOCK_RESOLVERS = {"reference": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, "xnnpack": OpResolverType.AUTO}


def dense(g, weights, rows, **options):
    units, depth = g.subgraph.tensors[weights].shape
    x, y = g.tensor((rows, depth), "float32"), g.tensor((rows, units), "float32")
    bias = g.constant(random_array(g.rng, units, "float32"))
    return g.done([x], g.operator("FULLY_CONNECTED", [x, weights, bias], y, **options))


def lookup(g, table, dtype="float32"):
    picks, y = g.tensor((5,), "int32"), g.tensor((5, g.subgraph.tensors[table].shape[1]), dtype)
    return g.done([picks], g.operator("EMBEDDING_LOOKUP", [picks, table], y))


def dequantized(g, weights):
    return g.operator("DEQUANTIZE", [weights], g.tensor(g.subgraph.tensors[weights].shape, "float32"))


@each_profile
def test_a_dynamic_range_layer_of_2_bits(arithmetic):
    for seed in range(10):
        g = Generator(seed, "float32")
        shape = g.pick(1, 7, 18), g.pick(4, 13, 22, 64, 72)
        weights = g.pick(by_channel(g, shape, 2), packed(g, shape, 2, 0.02))[0]
        dense(g, weights, 3, asymmetricQuantizeInputs=g.pick(False, True))
        check(g, (3, shape[1]), arithmetic, samples=4)


@pytest.mark.parametrize(("dtype", "arithmetic"), [("int8", "reference"), ("int8", "xnnpack"), ("int16", "reference")])
def test_an_integer_layer_of_2_bits(dtype, arithmetic):
    for seed in range(4):
        g = Generator(seed, dtype)
        x, y = g.activation((3, 48), 0.05), g.activation((3, 9), 0.03)
        content = g.done([x], g.operator("FULLY_CONNECTED", [x, by_channel(g, (9, 48), 2)[0], -1], y))
        oracle = LiteRT(content, OpResolverType.AUTO) if arithmetic == "xnnpack" else None
        check_against_litert(content, "reference", oracle=oracle, arithmetic=arithmetic)


@each_profile
@pytest.mark.parametrize(
    ("bits", "size", "details"),
    [
        *((4, size, {}) for size in (16, 32, 64, 128, 256)),
        (4, 32, {"scale_type": "float16"}),
        (2, 32, {"has_shape": True}),
        (8, 16, {"has_shape": True, "scale_type": "float32"}),
        (4, 8, {"has_shape": True, "has_zero_points": True}),
    ],
)
def test_a_blockwise_layer_takes_litert_s_steps(bits, size, details, arithmetic):
    for seed in range(4):
        g = Generator(seed, "float32")
        shape = g.pick(4, 19), size * g.pick(2, 5)
        options = {"fusedActivationFunction": g.pick("NONE", "RELU"), "asymmetricQuantizeInputs": bool(seed % 2)}
        content = dense(g, blockwise(g, shape, bits, size, **details)[0], 3, **options)
        x = inputs_for(g.rng, (3, shape[1]), 4)[:-1]  # on zeros, XNNPACK gives its own rounding noise
        got = load(content, "reference", arithmetic=arithmetic)(torch.from_numpy(x))
        for pair in zip(got, LiteRT(content, BLOCK_RESOLVERS[arithmetic]).run([x])[0], strict=True):
            assert_same(*pair, 1e-5)  # one wrong step is some fifty times this


@pytest.mark.parametrize("kind", ["blocks of 2 bits", "blocks of 8 bits", "a convolution of 2 bits"])
def test_what_the_quantizer_writes_and_litert_cannot_run(kind):
    """Whole numbers that span a byte are quantized without error, so the layer is the float one."""
    g = Generator(0, "float32")
    x = g.rng.integers(-127, 128, (1, 64)).astype(np.float32)
    x[0, :2] = (-127, 127) if "convolution" in kind else (-128, 127)
    if "convolution" in kind:
        weights, codes = packed(g, (5, 1, 1, 64), 2, 0.5)
        real, source, y = codes[:, 0, 0] * 0.5, g.tensor((1, 1, 1, 64), "float32"), g.tensor([], "float32")
        g.operator("CONV_2D", [source, weights, -1], y, padding="SAME", strideH=1, strideW=1)
    else:
        weights, real = blockwise(g, (5, 64), int(kind.split()[2]), 32)
        source, y = g.tensor((1, 64), "float32"), g.tensor([], "float32")
        g.operator("FULLY_CONNECTED", [source, weights, -1], y)
    with pytest.warns(UserWarning, match="reference arithmetic"):
        model = load(g.done([source], y), "reference", arithmetic="xnnpack")
    got = model(torch.from_numpy(x).view(model.inputs[0].shape))
    assert_same(got.view(1, 5), (x @ real.astype(float).T).astype(np.float32), 1e-6)


@each_general_backend
@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("kind", ["2 bits", "4 bits", "blocks", "float16 scales", "weights only", "integers"])
def test_few_rows_read_the_weights_packed(kind, rows, backend):
    g, shape = Generator(rows, "int8"), (7, 96)
    if kind == "integers":
        x, y = g.activation((rows, 96), 0.05), g.activation((rows, 7), 0.1)
        content = g.done([x], g.operator("FULLY_CONNECTED", [x, by_channel(g, shape, 4)[0], -1], y))
    elif kind == "weights only":
        content = dense(g, dequantized(g, by_channel(g, shape, 4, g.between(-3, 3, 7))[0]), rows)
    elif "bits" in kind:
        content = dense(g, by_channel(g, shape, int(kind[0]))[0], rows, fusedActivationFunction="RELU")
    else:
        details = {} if kind == "blocks" else {"scale_type": "float16"}
        content = dense(g, blockwise(g, shape, 4, 32, **details)[0], rows)
    oracle, tolerance = LiteRT(content, OpResolverType.AUTO), 0 if "bits" in kind else 1e-5
    arithmetic = "xnnpack"
    if kind == "float16 scales":  # which only this profile keeps, so that the weights need float32
        oracle, arithmetic = LiteRT(content, BLOCK_RESOLVERS["reference"]), "reference"
    kernels = check_against_litert(content, backend, None, 2, tolerance, oracle, arithmetic=arithmetic)
    assert ("opencl.packed_product" in kernels) == (rows < 9 and backend == "opencl")
    assert ("triton.linear" in kernels) == (backend == "triton")


TABLES = {
    "2 bits": lambda g: by_channel(g, (11, 24), 2)[0],
    "4 bits": lambda g: by_channel(g, (11, 24), 4)[0],
    "one scale": lambda g: packed(g, (11, 24), 4, 0.1)[0],
    "blocks of 2 bits": lambda g: blockwise(g, (11, 64), 2, 32)[0],
    "blocks of 4 bits": lambda g: blockwise(g, (11, 128), 4, 64, "float16")[0],
    "blocks with zero points": lambda g: blockwise(g, (11, 24), 8, 8, "float32", True, True)[0],
    "weights only": lambda g: dequantized(g, by_channel(g, (11, 24), 4, g.between(-3, 3, 11))[0]),
}


@each_general_backend
@pytest.mark.parametrize("kind", TABLES)
def test_an_embedding_table(kind, backend):
    g = Generator(0, "float32")
    check_against_litert(lookup(g, TABLES[kind](g)), backend, [g.rng.integers(0, 11, (2, 5), np.int32)], tolerance=0)


@pytest.mark.parametrize("kind", ["4 bits", "blocks of 2 bits"])
def test_an_embedding_table_that_gives_float16(kind):
    g = Generator(0, "float32")
    content = lookup(g, TABLES[kind](g), "float16")
    check_against_litert(content, "reference", [g.rng.integers(0, 11, (2, 5), np.int32)], tolerance=0)


@pytest.mark.parametrize("kind", ["2 bits", "blocks with zero points"])
def test_weights_that_another_operator_reads_dequantized(kind):
    g = Generator(0, "float32")
    weights, x = dequantized(g, TABLES[kind](g)), g.tensor((24,), "float32")
    check_against_litert(
        g.done([x], g.operator("MUL", [x, weights], g.tensor([], "float32"))), "reference", tolerance=0
    )


def test_a_scale_may_span_rows_of_a_reshaped_large_layer():
    g = Generator(0, "float32")
    weights, real = by_channel(g, (3, 700, 1024), 4)
    matrix = g.operator("RESHAPE", [dequantized(g, weights), g.integers(2100, 1024)], g.tensor((2100, 1024), "float32"))
    x, y = g.tensor((1, 1024), "float32"), g.tensor([], "float32")
    model = load(g.done([x], g.operator("FULLY_CONNECTED", [x, matrix, -1], y)), "reference")
    row = random_array(g.rng, (1, 1024), "float32")
    assert_same(model(torch.from_numpy(row)), row @ real.reshape(2100, 1024).T)


def test_to_torch_has_the_real_weights():
    g = Generator(0, "float32")
    (table, rows), (weights, real) = blockwise(g, (11, 64), 4, 32), by_channel(g, (6, 64), 2)
    picks = g.tensor((5,), "int32")
    x = g.operator("EMBEDDING_LOOKUP", [picks, table], g.tensor((5, 64), "float32"))
    net = tgo.to_torch(g.done([picks], g.operator("FULLY_CONNECTED", [x, weights, -1], g.tensor([], "float32"))))
    assert_same(net(torch.arange(5, dtype=torch.int32)).detach(), rows[:5] @ real.T)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"blockSize": 48}, "blocks of 48 do not fit"),
        ({"blockSize": 16}, "needs 16 constant scales"),
        ({"scales": 99}, "scales of tensor 'tensor0' do not exist"),
        ({"zeroPoints": 1}, r"FULLY_CONNECTED \(float32, blockwise-quantized int4"),
        ({"blockShape": [2, 32]}, r"FULLY_CONNECTED \(float32, blockwise-quantized int4"),
    ],
)
def test_blocks_that_cannot_be_read(change, cause):
    g = Generator(0, "float32")
    weights, _ = blockwise(g, (4, 64), 4, 32)
    vars(g.subgraph.tensors[weights].quantization.details).update(change)
    with pytest.raises(tgo.ModelError, match=cause):
        tgo.load(dense(g, weights, 1))


def test_unpacking_counts_against_the_limits():
    g = Generator(0, "float32")
    weights, x = dequantized(g, by_channel(g, (64, 64), 2)[0]), g.tensor((1,), "float32")
    total = g.operator("SUM", [weights, g.integers(0, 1)], g.tensor([], "float32"))
    content = g.done([x], g.operator("ADD", [x, total], g.tensor([], "float32")))
    with pytest.raises(tgo.ModelError, match="unpacked constants"):
        tgo.load(content, limits=tgo.Limits(total_bytes=2**13))


LARGE = 4096, 4096
LARGE_WEIGHTS = {
    "float32": lambda g: g.constant(np.ones((1024, 4096), np.float32)),
    "float16": lambda g: dequantized(g, g.constant(np.ones((2048, 4096), np.float16))),
    "8 bits": lambda g: packed(g, LARGE, 8, 0.1)[0],
    "4 bits": lambda g: packed(g, LARGE, 4, 0.1)[0],
    "blocks": lambda g: blockwise(g, LARGE, 4, 128)[0],
    "weights only": lambda g: dequantized(g, packed(g, LARGE, 4, 0.1)[0]),
}


def with_weights_behind(g):
    """As the converter writes a file past 2 GB."""
    buffers = [buffer for buffer in g.model.buffers if buffer.data is not None]
    parts = [buffer.data.tobytes() for buffer in buffers]
    for buffer, offset, part in zip(buffers, np.cumsum([2**16, *map(len, parts)]), parts, strict=False):
        buffer.data, buffer.offset, buffer.size = None, int(offset), len(part)
    return b"".join([g.content().ljust(2**16, b"\0"), *parts])


@pytest.mark.parametrize("kind", LARGE_WEIGHTS)
def test_loading_copies_no_weights(kind, tmp_path):
    """Stored tensors are no larger than their file, so the limits do not count them."""
    g, path = Generator(0, "float32"), tmp_path / "large.tflite"
    weights = LARGE_WEIGHTS[kind](g)
    picks = g.tensor((1,), "int32")
    x = g.operator("EMBEDDING_LOOKUP", [picks, weights], g.tensor([], "float32"))
    g.connect([picks], [g.operator("FULLY_CONNECTED", [x, weights, -1], g.tensor([], "float32"))])
    size = path.write_bytes(with_weights_behind(g))
    limits = tgo.Limits(tensor_bytes=2**20, total_bytes=2**20)
    tracemalloc.start()
    try:
        tgo.load(path, backend="reference", arithmetic="xnnpack", limits=limits)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * size
