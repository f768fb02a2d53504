"""Values and options that the seeded models seldom or never reach."""

import numpy as np
import pytest
import torch
from tflite_writer import ModelWriter

import tflite_gpu_ops as tgo

from .support import networks
from .support.backends import each_general_backend, load
from .support.generators import Generator, depthwise
from .support.litert import assert_same, check_against_litert, random_array, runtime_for, with_shapes
from .support.vendors import GPUS

VALID = {"padding": "VALID", "strideH": 1, "strideW": 1}
SPECIAL = np.array([np.nan, np.inf, -np.inf, 3e9, -3e9, 3e38, -3e38, 0.0, -0.0, 1e-40], np.float32)


def single(writer, name, inputs, output, **options):
    writer.connect(inputs[:1], [writer.operator(name, inputs, output, **options)])
    return writer.content()


@pytest.mark.parametrize("scale", [0.25, 0.1, 0.3, 1 / 255])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@each_general_backend
def test_quantize_at_ties_and_at_special_values(dtype, scale, backend):
    ties = (np.arange(-140, 140) + 0.5).astype(np.float32) * np.float32(scale)
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), SPECIAL])
    w = ModelWriter()
    content = single(
        w, "QUANTIZE", [w.tensor(x.shape, "float32")], w.tensor(x.shape, dtype, scale, 3 * (dtype != "int16"))
    )
    check_against_litert(content, backend, [x[None]])


@pytest.mark.parametrize("ratio", [1 / 256, 0.01, 0.5, 3])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
@each_general_backend
def test_requantize_from_int16(dtype, ratio, backend):
    w = ModelWriter()
    content = single(w, "QUANTIZE", [w.tensor([2000], "int16", ratio)], w.tensor([2000], dtype, 1.0))
    check_against_litert(content, backend, [np.arange(-3000, 3000, dtype=np.int16).reshape(3, -1)])


@each_general_backend
def test_float_add_treats_special_values_as_litert_does(backend):
    a, b = (side.reshape(1, -1) for side in np.meshgrid(SPECIAL, SPECIAL))
    check_against_litert(networks.float_sum([100], [100]), backend, [a, b], tolerance=0)


@each_general_backend
def test_max_pool_passes_over_nan(backend):
    w = ModelWriter()
    x, y = w.tensor((1, 2, 5, 1), "float32"), w.tensor([], "float32")
    content = single(w, "MAX_POOL_2D", [x], y, filterHeight=1, filterWidth=2, **VALID)
    check_against_litert(content, backend, [SPECIAL.reshape(1, 1, 2, 5, 1)], tolerance=0)


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
@pytest.mark.parametrize(
    ("scales", "biases"),
    [
        ([0.0, 1e-30, 1e-12, 1e-9], [5, -(2**30), 2**31 - 10**6, -(10**9)]),  # channels that training left dead
        ([1e-7, 1e-7, 3e-8, 2e-3], [2**31 - 1, -(2**31), 2**31 - 500, 0]),  # the accumulator wraps
        ([4.0, 1.0, 0.75, 300.0], [2**29 + 5, 0, 1, 0]),  # so does the left shift
    ],
)
def test_extreme_channels(scales, biases, activation, backend):
    w, rng = ModelWriter(), np.random.default_rng(0)
    x, y = w.tensor((1, 6, 6, 8), "int8", 1.0, 4), w.tensor([], "int8", 1.0, -3)
    weights = w.constant(rng.integers(-1, 2, (4, 1, 1, 8)).astype(np.int8), scales)
    inputs = [x, weights, w.constant(np.array(biases, np.int32), scales)]
    check_against_litert(single(w, "CONV_2D", inputs, y, fusedActivationFunction=activation, **VALID), backend)


def with_zero_point(dtype, zero_point):
    w, weights = ModelWriter(), random_array(np.random.default_rng(0), (40, 64), dtype)
    inputs = [w.tensor((3, 64), dtype, 0.1, 100), w.constant(weights, 0.01, zero_point), -1]
    return single(w, "FULLY_CONNECTED", inputs, w.tensor([], dtype, 8.0, 100))


@each_general_backend
@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", 9), ("int8", -128), ("uint8", 0), ("uint8", 255)])
def test_weights_with_an_unusual_zero_point(dtype, zero_point, backend):
    check_against_litert(with_zero_point(dtype, zero_point), backend)


@pytest.mark.parametrize(("dtype", "served", "declined"), [("int8", 9, -128), ("uint8", 255, 0)])
def test_cuda_takes_any_zero_point_of_the_weights_but_the_lowest(dtype, served, declined):
    assert check_against_litert(with_zero_point(dtype, served), "cuda") == ["cuda.convolution"]
    assert check_against_litert(with_zero_point(dtype, declined), "cuda") != ["cuda.convolution"]


@pytest.mark.parametrize("shuffled", [False, True])
@each_general_backend
def test_fully_connected_from_uint8_to_int16(shuffled, backend):
    w, rng = ModelWriter(), np.random.default_rng(0)
    weights = w.constant(rng.integers(1, 256, (8, 32)).astype(np.uint8), 2**-7, 128)
    bias = w.constant(rng.integers(-999, 999, 8).astype(np.int32), 2**-14)
    inputs, y = [w.tensor((1, 32), "uint8", 2**-7, 128), weights, bias], w.tensor([], "int16", 2**-12)
    w.connect(inputs[:1], [w.operator("FULLY_CONNECTED", inputs, y, weightsFormat=int(shuffled))])
    if shuffled:
        w.subgraph.operators[0].outputs.append(w.tensor((1, 32), "uint8", 2**-7, 128))  # LiteRT's scratch space
    check_against_litert(w.content(), backend)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
@each_general_backend
def test_weights_that_are_an_input_have_a_kernel(dtype, backend):
    kernels = check_against_litert(networks.run_time_weights(dtype), backend)
    assert kernels[1].startswith(
        "reference.dynamic_convolution" if backend == "reference" else f"{backend}.convolution"
    )


@pytest.mark.parametrize("target", [[6, -1], [-1], [2, 3, 4], [1, 24, 1]])
@pytest.mark.parametrize("in_options", [False, True])
def test_reshape(target, in_options):
    w = ModelWriter()
    x, y = w.tensor((4, 6), "int8", 1.0), w.tensor([], "int8", 1.0)
    inputs, options = ([x], {"newShape": target}) if in_options else ([x, w.constant(np.int32(target))], {})
    assert check_against_litert(single(w, "RESHAPE", inputs, y, **options), "reference") == []


@each_general_backend
def test_an_integer_softmax_row_that_makes_litert_abort(backend):
    w = ModelWriter()
    x, y = w.tensor((1, 1024), "int8", 0.1), w.tensor([], "int16", 2**-16, -32768)
    result = load(single(w, "SOFTMAX", [x], y, beta=1.0), backend)(torch.zeros(1, 1024, dtype=torch.int8))
    assert_same(result, np.full((1, 1024), 64 - 32768, np.int16))


@pytest.mark.parametrize(
    ("real", "want"), [(0.25, (2**30, -1)), (3.0, (3 * 2**29, 2)), (1 - 2**-40, (2**30, 1)), (0, (0, 0))]
)
def test_quantize_multiplier(real, want):
    assert tgo.quantize_multiplier(real) == want


@pytest.mark.parametrize("bias", [2**31 - 50, 50 - 2**31])
def test_a_sum_with_the_bias_wraps_as_in_litert(bias, backend):
    w = ModelWriter()
    x, y = w.tensor((1, 3, 3, 8), "int8", 2.0**-12), w.tensor([], "int8", 2.0)
    weights = w.constant(np.full((8, 1, 1, 8), 3, np.int8), 2.0**-12)
    inputs = [x, weights, w.constant(np.full(8, bias, np.int32), 2.0**-24)]
    content = single(w, "CONV_2D", inputs, y, padding="SAME", strideH=1, strideW=1)
    assert check_against_litert(content, backend, gpu_info=GPUS["mali"]) == [f"{backend}.convolution"]
    if backend == "opencl":
        assert check_against_litert(content, backend, gpu_info=GPUS["adreno"]) == ["opencl.convolution_constants"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("dtype", "arithmetic"), [("uint8", "xnnpack"), ("int8", "xnnpack"), ("int8", "micro")])
def test_an_unstated_depth_multiplier(dtype, arithmetic, seed):
    """XNNPACK leaves it to builtin kernels, of which only uint8's bits are promised. tflite-micro gets it wrong."""
    depthwise(g := Generator(seed, dtype), 8, 1 + seed % 2)
    g.subgraph.operators[0].builtinOptions.depthMultiplier = 0
    content = with_shapes(g.content())
    if dtype == "uint8":
        check_against_litert(content, "reference", oracle=runtime_for(arithmetic, content), arithmetic=arithmetic)
    else:
        with pytest.warns(UserWarning, match="DEPTHWISE_CONV_2D.*reference arithmetic"):
            check_against_litert(content, "reference", arithmetic=arithmetic)


@pytest.mark.parametrize("shapes", [[(3, 5)] * 2, [(4, 8)] * 2, [(1, 3, 13), (3, 13)], [(2, 16), (16,)]], ids=str)
@pytest.mark.parametrize(("name", "ratio"), [("ADD", 0.3), ("ADD", 1e-5), ("SUB", 0.3)])
@each_general_backend
def test_an_int16_sum_rounds_by_its_place_in_litert(name, ratio, shapes, backend):
    """The result's fine scale shows how each operand was rounded."""
    w = ModelWriter()
    inputs = [w.tensor(shape, "int16", scale) for shape, scale in zip(shapes, (1.0, ratio), strict=True)]
    w.connect(inputs, [w.operator(name, inputs, w.tensor(np.broadcast_shapes(*shapes), "int16", 0.00013))])
    oracle = runtime_for("xnnpack", w.content())
    first, second = oracle.random_inputs(np.random.default_rng(0), 20)
    check_against_litert(w.content(), backend, [first % 5 - 2, second % 25 - 12], oracle=oracle, arithmetic="xnnpack")


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_xnnpack_squares_a_tensor_through_a_table(dtype):
    x = np.arange(256).astype(dtype)[None]
    for scale, ratio in [(0.125, 128), (0.125, 32), (0.25, 200), (0.1, 50)]:  # each makes ties
        w = ModelWriter()
        operand = w.tensor(x.shape, dtype, scale, 100)
        content = single(w, "MUL", [operand, operand], w.tensor(x.shape, dtype, ratio * scale**2, 5))
        check_against_litert(
            content, "reference", [x[None]], oracle=runtime_for("xnnpack", content), arithmetic="xnnpack"
        )
