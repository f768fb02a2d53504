"""The Arm profiles against Arm's own LiteRT, under an emulator."""

import warnings

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.importer import read_model
from tflite_gpu_ops.tools.runtimes import _giving

from .support import networks
from .support.arm import RUNTIMES, ArmLiteRT
from .support.arm.cases import ARM_CASES
from .support.backends import assert_ran_on, each_general_backend, launched_kernels, load
from .support.cases import CASES
from .support.generators import Generator
from .support.litert import as_tuple, assert_same, check_against_litert, random_array, run_alone, with_shapes
from .support.networks import SAME
from .support.plain_torch import generated
from .test_dynamic_range import layer as dynamic_range_layer

each_profile = pytest.mark.parametrize("arithmetic", RUNTIMES)


def check(g, content, arithmetic, backend="reference", core=None):
    """Gives the warnings. Even where it promises nothing, a profile has the bits of one thread."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load(content, backend, arithmetic=arithmetic)
        inputs = g.adjust(*(random_array(g.rng, (3, *x.shape), x.dtype) for x in model.inputs))
        results = as_tuple(model(*map(torch.from_numpy, inputs)))
    for got, want in zip(results, ArmLiteRT(content, arithmetic, core).run(inputs), strict=True):
        assert_same(got, want, tolerance=0)
    return [str(warning.message) for warning in caught]


def check_case(key, seed, arithmetic, backend="reference", core=None):
    g = Generator(seed, key[1])
    return check(g, with_shapes(ARM_CASES[key](g)), arithmetic, backend, core)


@each_profile
@pytest.mark.parametrize("key", ARM_CASES, ids="-".join)
def test_ties(key, arithmetic):
    is_as_a76 = arithmetic == "xnnpack-a53" and key[1] != "uint8"
    messages = [check_case(key, seed, arithmetic) for seed in range(2 if is_as_a76 else 6)]
    assert not any("reference arithmetic" in message for each in messages for message in each)
    assert not all(messages)


@pytest.mark.filterwarnings("error:.*reference arithmetic", "ignore:.*depends on")
@pytest.mark.parametrize(
    ("name", "arithmetic"),
    [
        *(
            (name, each)
            for name in ("kws_int8", "resnet8_int8", "kws_int16x8")
            for each in ("xnnpack-arm", "builtin-arm")
        ),
        *(("mobilenet_v2_uint8", each) for each in RUNTIMES),
    ],
)
def test_real_models_with_their_logits(data, name, arithmetic):
    content = (data / "models" / f"{name}.tflite").read_bytes()
    main = read_model(content, tgo.Limits()).subgraphs[0]
    outputs = [*main.outputs, next(op.inputs[0] for op in main.operators if op.name == "SOFTMAX")]
    model = tgo.load(content, arithmetic=arithmetic, outputs=outputs)
    x = random_array(np.random.default_rng(0), (1, *model.inputs[0].shape), model.inputs[0].dtype)
    wanted = ArmLiteRT(_giving(content, 0, outputs), arithmetic).run([x])
    for pair in zip(model(torch.from_numpy(x)), wanted, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    ("core", "arithmetic"), [("a55", "xnnpack-a53"), ("a72", "xnnpack-arm"), ("a53", "builtin-arm")]
)
def test_other_cores(core, arithmetic):
    for name in "one_row", "depthwise", "thin_convolution":
        for seed in range(3):
            check_case((name, "uint8"), seed, arithmetic, core=core)


OTHER_KERNELS = [
    key
    for key in CASES
    if key[0]
    in ("BATCH_MATMUL", "CONV_2D", "FULLY_CONNECTED", "LSTM", "TRANSPOSE_CONV", "UNIDIRECTIONAL_SEQUENCE_LSTM")
    and key[1] in ("int8", "uint8", "int16")
    and key[2] not in ("plain", "transposed")
]


@pytest.mark.parametrize("key", OTHER_KERNELS, ids="-".join)
def test_low_bit_16_bit_and_recurrent_layers(key):
    for seed in range(3):
        g, content = generated(key, seed)
        arithmetic = g.runs_on or "builtin-arm"
        model = tgo.load(content, backend="reference", arithmetic=arithmetic)
        calls = [g.adjust(*(random_array(g.rng, (2, *x.shape), x.dtype) for x in model.inputs)) for _ in range(g.calls)]
        for inputs, wanted in zip(calls, run_alone(arithmetic, content, calls), strict=True):
            for pair in zip(as_tuple(model(*map(torch.from_numpy, inputs))), wanted, strict=True):
                assert_same(*pair)


def ramp(scale, zero_point):
    """A uint8 convolution whose sums count through 65,536 values around zero."""
    g = Generator(0, "uint8")
    x = g.tensor((1, 256, 1, 1), "uint8", 1.0, 3)
    weights = g.constant(np.full((256, 1, 1, 1), 10, np.uint8), 1.0, 9)
    bias = g.constant(np.arange(-64, 192, dtype=np.int32) * 256, 1.0)
    y = g.operator("CONV_2D", [x, weights, bias], g.tensor([], "uint8", 1 / scale, zero_point), **SAME)
    return with_shapes(g.done([x], y)), [np.arange(256, dtype=np.uint8).reshape(1, 1, 256, 1, 1)]


@each_profile
def test_every_step_on_each_back_end(backend, arithmetic):
    """The last scales need no first shift, and round the 16-bit multiplier up to a power of two."""
    steps = (2**-6, 128), (0.00431, 0), (0.3, 77), (0.7, 20), (2**-7 * (1 - 2**-20), 9)
    for scale, zero_point in steps[: None if arithmetic == "xnnpack-a53" else 2]:
        content, inputs = ramp(scale, zero_point)
        oracle = ArmLiteRT(content, arithmetic)
        (kernel,) = check_against_litert(content, backend, inputs, oracle=oracle, arithmetic=arithmetic)
        assert kernel.startswith(backend)


@pytest.mark.parametrize("arithmetic", ["xnnpack-a53", "builtin-arm"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_fused_block_on_cuda(dtype, arithmetic):
    g = Generator(1, dtype)
    with launched_kernels() as kernels:
        check(g, networks.inverted_residual(g, (7, 7), (16, 96, 16), 1, 1, "SAME"), arithmetic, "cuda")
    assert kernels in (["cuda.block"], ["cuda.layers"])


@each_general_backend
@pytest.mark.parametrize(
    ("name", "dtype", "arithmetic"),
    [
        ("softmax", "int8", "xnnpack-arm"),
        ("image_reduction", "uint8", "xnnpack-arm"),
        ("image_reduction", "int8", "builtin-arm"),
        ("conversion", "int8", "builtin-arm"),
        ("resize", "uint8", "builtin-arm"),
    ],
)
def test_generated_kernels(name, dtype, arithmetic, backend):
    check_case((name, dtype), 0, arithmetic, backend)


@each_general_backend
@pytest.mark.parametrize("scales", [[1.37], [0.01, 0.3, 0.5, 1.0, 1.37, 5.5, 100.0, 1e6]])
def test_depthwise_multipliers_past_one(scales, backend):
    g = Generator(0, "int8")
    g.adjust = lambda x: [x // 32]
    x, weights = g.tensor((1, 5, 5, 8), "int8", 1.0), g.rng.integers(-1, 2, (1, 3, 3, 8), np.int8)
    inputs = [x, g.constant(weights, scales, 0, 3), g.constant(np.ones(8, np.int32), scales)]
    y = g.operator("DEPTHWISE_CONV_2D", inputs, g.tensor([], "int8", 1.0, 3), depthMultiplier=1, **SAME)
    assert not check(g, with_shapes(g.done([x], y)), "builtin-arm", backend)


@pytest.mark.parametrize("arithmetic", ["xnnpack-arm", "builtin-arm"])
def test_quantizing_what_does_not_fit(arithmetic):
    g = Generator(0, "int8")
    g.adjust = lambda x: [np.resize(np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, 1e5, 1]), x.shape)]
    x = g.tensor((1, 36), "float32")
    check(g, with_shapes(g.done([x], g.operator("QUANTIZE", [x], g.tensor([], "int8", 0.05, 1)))), arithmetic)


def test_a_product_that_wraps_in_vectors_is_not_promised():
    g = Generator(0, "int8")
    x = g.tensor((1, 64), "int8", 1.0, -128)
    with pytest.warns(UserWarning, match="MUL.*reference arithmetic"):
        tgo.load(with_shapes(g.done([x], g.operator("MUL", [x, x], g.like(x)))), arithmetic="builtin-arm")


@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D"])
def test_dynamic_range_layers(name):
    """The builtin kernels' floats are equal. XNNPACK's are those of a core without dot products."""
    for seed in range(4):
        g = Generator(seed, "float32")
        dynamic_range_layer(g, name)
        content = with_shapes(g.content())
        assert not check(g, content, "builtin-arm")
        (message,) = check(g, content, "xnnpack-a53")
        assert message.startswith(f"{name}:")
        assert "kind of core" in message


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*depends on")
@pytest.mark.parametrize("arithmetic", ["xnnpack-a53", "builtin-arm"])
@pytest.mark.parametrize("key", [key for key in ARM_CASES if key[1] == "uint8"], ids="-".join)
def test_a_gpu_gives_the_bits_of_the_reference_back_end(key, arithmetic):
    """It needs no emulator, since the other tests hold the reference back end to Arm's LiteRT."""
    g = Generator(0, key[1])
    content = with_shapes(ARM_CASES[key](g))
    model, plain = tgo.load(content, arithmetic=arithmetic), load(content, "reference", arithmetic=arithmetic)
    inputs = [torch.from_numpy(x) for x in g.adjust(*(random_array(g.rng, x.shape, x.dtype) for x in model.inputs))]
    with launched_kernels() as kernels:
        got = model(*inputs)
    assert_ran_on(kernels[0].partition(".")[0], kernels)
    assert_same(got, plain(*inputs).cpu(), tolerance=0)


def test_a_mean_that_depends_on_threads_says_so():
    g = Generator(0, "int8")
    x = g.tensor((1, 2, 2, 48), "int8", 0.5)
    content = with_shapes(g.done([x], g.operator("MEAN", [x, g.integers(1, 2)], g.like(x), keepDims=True)))
    inputs = [random_array(g.rng, (4, 1, 2, 2, 48), "int8")]
    one, two = (ArmLiteRT(content, "builtin-arm", threads=threads).run(inputs)[0] for threads in (1, 2))
    assert not np.array_equal(one, two)
    (message,) = check(g, content, "builtin-arm")
    assert message.startswith("MEAN:")
    assert "number of threads" in message
    assert not check(g, content, "xnnpack-arm")


@pytest.mark.parametrize(("length", "warns"), [(64, False), (70, True), (9, False)])
def test_a_result_that_depends_on_its_position_says_so(length, warns):
    g = Generator(0, "int8")
    x = g.tensor((1, length), "int8", 0.25)
    content = with_shapes(g.done([x], g.operator("QUANTIZE", [x], g.tensor([], "uint8", 1.0, 128))))
    messages = check(g, content, "xnnpack-arm")
    assert [message.startswith("QUANTIZE:") and "position" in message for message in messages] == [True] * warns


@pytest.mark.parametrize("length", [13, 31, 63])
@pytest.mark.parametrize("name", ["ADD", "HARD_SWISH", "QUANTIZE"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_where_the_vector_loops_end(dtype, name, length):
    """Every position meets every byte."""
    g, middle = Generator(0, dtype), np.iinfo(dtype).min + 128
    x = g.tensor((1, length), dtype, 2**-5, middle + 27)
    inputs = [x, g.constant(random_array(g.rng, (1, length), dtype), 0.001, middle)] if name == "ADD" else [x]
    y = g.operator(name, inputs, g.tensor([], dtype, 2**-3 if name == "QUANTIZE" else 2**-6, middle - 15))
    g.adjust = lambda _: [np.arange(256).astype(dtype).repeat(length).reshape(256, 1, length)]
    check(g, with_shapes(g.done([x], y)), "builtin-arm")


def test_a_product_that_overflows_on_older_cores_says_so():
    g = Generator(0, "uint8")
    x, weights = g.tensor((2, 16), "uint8", 1.0, 128), np.full((1, 16), 128, np.uint8)
    weights[0, [2, 10]] = 0
    y = g.operator("FULLY_CONNECTED", [x, g.constant(weights, 1.0, 128), -1], g.tensor([], "uint8", 1024.0, 128))
    content, inputs = with_shapes(g.done([x], y)), [np.zeros((1, 2, 16), np.uint8)]
    assert not np.array_equal(*(ArmLiteRT(content, "builtin-arm", core).run(inputs)[0] for core in ("a53", "a76")))
    (message,) = check(g, content, "builtin-arm")
    assert message.startswith("FULLY_CONNECTED:")
    assert "kind of core" in message
