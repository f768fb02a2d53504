"""Dynamic-range layers give LiteRT's very floats, on inputs that lie at the boundaries between steps."""

import copy
import math

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from tflite_writer import ModelWriter

import tflite_gpu_ops as tgo

from .support.backends import each_general_backend, launched_kernels, load
from .support.cases.products import signed_weights, transposed_size
from .support.generators import ACTIVATIONS, Generator
from .support.litert import LiteRT, assert_same, random_array, run_alone, with_shapes

LAYERS = "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL"
each_profile = pytest.mark.parametrize("arithmetic", ["reference", "xnnpack"])


def at_boundaries(rng, rows, length):
    """Rows whose values are within two last places of a half step, for the symmetric steps or the asymmetric ones.

    The ends are random, or put the zero point on a boundary too. Many values are beside the first half step.
    """
    unit = np.where(rng.random((rows, 1)) < 0.3, 2.0 ** rng.integers(-9, 3, (rows, 1)), rng.uniform(1e-3, 1, (rows, 1)))
    below = rng.choice([0, 127.5, 255, *rng.integers(0, 255, 3) + 0.5, *rng.uniform(0, 255, 6)], (rows, 1))
    low, high = -below * unit, (255 - below) * unit
    step = np.where(rng.random((rows, 1)) < 0.5, unit, np.maximum(high, -low) / 127)
    halves = np.floor(rng.uniform(low, high, (rows, length)) / step) + 0.5
    halves = np.where(rng.random(halves.shape) < 0.3, np.copysign(0.5, halves), halves)
    x = (halves * step).astype(np.float32)
    x = (x + np.spacing(x) * rng.integers(-2, 3, x.shape)).clip(low, high).astype(np.float32)
    x[:, :2] = np.hstack([low, high])[:, :length]
    return rng.permuted(x, axis=1)


def inputs_for(rng, shape, samples=24):
    """Some samples are aimed as whole images, and some row by row. The last ones are zero, or all but."""
    images = at_boundaries(rng, samples * shape[0], math.prod(shape[1:]))
    rows = at_boundaries(rng, samples * math.prod(shape[:-1]), shape[-1])
    return np.concatenate([x.reshape(samples, *shape) for x in (images, rows)] + [np.zeros((1, *shape), np.float32)])


def layer(g, name, is_int4=False, **options):
    """A model of one layer, and the shape of its input. Most rows end in a part of a vector."""
    depth, width, axis = g.pick(3, 8, 13, 23, 39, 70), g.pick(1, 4, 7, 18), 0
    if name in ("FULLY_CONNECTED", "BATCH_MATMUL"):
        shape, weight_shape = (g.pick(1, 2, 5), depth), (width, depth)
        options = {"asymmetricQuantizeInputs": g.pick(False, True)} | options
    else:
        window, kernel, image = g.window(dilates=name != "TRANSPOSE_CONV")
        groups = g.pick(1, 1, 1, 2) if name == "CONV_2D" else 1
        shape, weight_shape = (*image, depth * groups), (width * groups, *kernel, depth)
        options = window | options
    if name == "DEPTHWISE_CONV_2D":
        options["depthMultiplier"] = g.pick(1, 2)
        weight_shape, axis = (1, *kernel, depth * options["depthMultiplier"]), 3
    x = g.tensor(shape, "float32")
    weights, scales = signed_weights(g, weight_shape, axis, 0.001, is_int4)
    if name in ("CONV_2D", "TRANSPOSE_CONV") and len(scales) == 1 and (groups > 1 or name == "TRANSPOSE_CONV"):
        g.subgraph.tensors[weights].quantization.scale = scales.repeat(weight_shape[0])  # LiteRT reads as many
        g.subgraph.tensors[weights].quantization.zeroPoint = [0] * weight_shape[0]
    inputs = [x, weights, g.constant(random_array(g.rng, weight_shape[axis], "float32"))]
    if name == "BATCH_MATMUL":
        inputs, options["adjY"] = inputs[:2], True
    else:
        options.setdefault("fusedActivationFunction", g.pick(*ACTIVATIONS))
    if name == "TRANSPOSE_CONV":
        inputs = [transposed_size(g, shape, weight_shape, options), weights, x, inputs[2]]
    g.connect([x], [g.operator(name, inputs, g.tensor([], "float32"), **options)])
    return shape


def check(g, shape, arithmetic, backend="reference", tolerance=0, samples=24):
    content, x = with_shapes(g.content()), inputs_for(g.rng, shape, samples)
    got = load(content, backend, arithmetic=arithmetic)(torch.from_numpy(x))
    for pair in zip(got, run_alone(arithmetic, content, [[x]])[0][0], strict=True):
        assert_same(*pair, tolerance)


def tolerance_of(name):
    """LiteRT's own TRANSPOSE_CONV adds its products up as floats. One wrong step is some hundred times this."""
    return 2e-6 if name == "TRANSPOSE_CONV" else 0


@each_profile
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_litert_s_steps(name, arithmetic):
    for seed in range(12):
        g = Generator(seed, "float32")
        options = {"fusedActivationFunction": "NONE"} if name == "TRANSPOSE_CONV" else {}  # a clamp hides the range
        check(g, layer(g, name, **options), arithmetic, tolerance=tolerance_of(name))


@each_general_backend
@pytest.mark.parametrize("name", LAYERS)
def test_every_back_end_sums_the_bytes_exactly(name, backend):
    for seed, arithmetic in (0, "xnnpack"), (8, "reference"):
        g = Generator(seed, "float32")
        with launched_kernels() as kernels:
            check(g, layer(g, name), arithmetic, backend, tolerance_of(name), samples=1)
        assert any(
            kernel.split(".")[1].startswith(("convolution", "depthwise", "fully", "linear")) for kernel in kernels
        )


@each_general_backend
def test_sums_past_the_whole_numbers_of_float32(backend):
    g = Generator(0, "float32")
    x, weights = g.tensor((2, 3001), "float32"), g.constant(g.rng.integers(90, 128, (5, 3001), "int8"), 0.001)
    y = g.operator("FULLY_CONNECTED", [x, weights, -1], g.tensor((2, 5), "float32"))
    content, rows = g.done([x], y), g.rng.random((3, 2, 3001), np.float32)
    assert_same(load(content, backend)(torch.from_numpy(rows)), LiteRT(content).run([rows])[0], 0)


def weights_of(g):
    return g.subgraph.tensors[g.subgraph.operators[0].inputs[1]]


def labelled_uint8(g):
    weights_of(g).type = schema.TensorType.UINT8
    weights_of(g).quantization.scale = weights_of(g).quantization.scale[:1]
    weights_of(g).quantization.zeroPoint = [0]


def with_a_zero_scale(g):
    weights_of(g).quantization.scale[-1] = 0


def with_equal_scales(g):
    weights_of(g).quantization.scale[:] = 0.003


@each_profile
@pytest.mark.parametrize(
    ("name", "change"),
    [("FULLY_CONNECTED", change) for change in (labelled_uint8, with_equal_scales)]
    + [("CONV_2D", change) for change in (with_a_zero_scale, with_equal_scales)],
)
def test_the_weights_decide_which_kernel_quantizes(change, name, arithmetic):
    for seed in range(4):
        g = Generator(seed, "float32")
        shape = layer(g, name)
        change(g)
        check(g, shape, arithmetic)


def test_a_dense_layer_whose_weights_have_a_zero_point_is_refused():
    g = Generator(0, "float32")
    layer(g, "FULLY_CONNECTED")
    weights_of(g).quantization.zeroPoint += 3
    with pytest.raises(RuntimeError, match="zero-point"):
        LiteRT(g.content())
    with pytest.raises(tgo.ModelError, match="zero point 0"):
        tgo.load(g.content())


@each_profile
@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "CONV_2D"])
def test_int4_weights(name, arithmetic):
    for seed in range(8):
        g = Generator(seed, "float32")
        check(g, layer(g, name, is_int4=True), arithmetic)


@each_profile
@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "CONV_2D"])
@pytest.mark.parametrize("activation", ["TANH", "SIGN_BIT"])
def test_activations_that_xnnpack_leaves_to_the_builtin_kernels(activation, name, arithmetic):
    for seed in range(3):
        g = Generator(seed, "float32")
        check(g, layer(g, name, fusedActivationFunction=activation), arithmetic, tolerance=1e-6)


@each_profile
@pytest.mark.parametrize("kernel", [1, 2])
@pytest.mark.parametrize("stride", [(1, 1), (1, 2), (2, 1)])
@pytest.mark.parametrize("image", [(1, 3, 1), (1, 1, 3), (2, 2, 2)])
@pytest.mark.parametrize("groups", [1, 2])
def test_only_a_plain_pointwise_convolution_is_quantized_by_pixel(groups, image, stride, kernel, arithmetic):
    g = Generator(0, "float32")
    x, weights = g.tensor((*image, 6 * groups), "float32"), random_array(g.rng, (4, kernel, kernel, 6), "int8")
    inputs = [x, g.constant(weights.clip(-127), [0.01, 0.02, 0.03, 0.04]), g.constant(np.ones(4, np.float32))]
    options = {"padding": "SAME", "strideH": stride[0], "strideW": stride[1], "dilationHFactor": 2}
    g.connect([x], [g.operator("CONV_2D", inputs, g.tensor([], "float32"), **options)])
    check(g, (*image, 6 * groups), arithmetic, samples=2)


@each_profile
@pytest.mark.parametrize("is_asymmetric", [False, True])
def test_a_row_too_faint_to_scale_gives_the_bias(is_asymmetric, arithmetic):
    g = Generator(1, "float32")
    shape = layer(g, "FULLY_CONNECTED", asymmetricQuantizeInputs=is_asymmetric)
    content, x = with_shapes(g.content()), inputs_for(g.rng, shape, 4)
    x = x / np.abs(x).max() * np.float32(1e-37)
    got = load(content, "reference", arithmetic=arithmetic)(torch.from_numpy(x))
    assert_same(got, run_alone(arithmetic, content, [[x]])[0][0], 0)


def recurrent(g, name, depth, is_asymmetric):
    """Weights are large and scales small, so that a wrong step shows far above the last places of the curves."""
    x = g.tensor((1, 2, depth) if "SEQUENCE" in name else (2, depth), "float32")

    def weights(*shape):
        return g.constant(random_array(g.rng, shape, "int8").clip(-127), 2e-5)

    if name == "SVDF":
        inputs = [x, weights(6, depth), weights(6, 1), -1, g.variable((2, 6), "float32")]
        options = {"rank": 1}
    else:
        biases = [g.constant(np.zeros(6, np.float32)) for _ in range(4)]
        inputs = [x, *(weights(6, size) for size in (depth, 6) for _ in range(4)), -1, -1, -1, *biases, -1, -1]
        inputs += [g.variable((2, 6), "float32"), g.variable((2, 6), "float32"), -1, -1, -1, -1]
        options = {"fusedActivationFunction": "RELU"} | ({"timeMajor": True} if "SEQUENCE" in name else {})
    y = g.operator(name, inputs, g.tensor([], "float32"), asymmetricQuantizeInputs=is_asymmetric, **options)
    g.connect([x], [y])
    return g.subgraph.tensors[x].shape


@each_profile
@pytest.mark.parametrize("is_asymmetric", [False, True])
@pytest.mark.parametrize("name", ["SVDF", "LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
def test_a_recurrent_cell_takes_litert_s_steps(name, is_asymmetric, arithmetic):
    for depth in 7, 21:
        g = Generator(depth, "float32")
        check(g, recurrent(g, name, depth, is_asymmetric), arithmetic, tolerance=1e-5)


def lone_layers(content):
    """Each dynamic-range layer of a file as a model of its own, and the index of its input."""
    model = schema.ModelT.InitFromPackedBuf(content)
    buffers = [
        schema.BufferT(np.frombuffer(content, np.uint8, x.size, x.offset)) if x.size else x for x in model.buffers
    ]
    tensors, numbers = model.subgraphs[0].tensors, [getattr(schema.BuiltinOperator, name) for name in LAYERS[:3]]
    for operator in model.subgraphs[0].operators:
        code = model.operatorCodes[operator.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        if number in numbers and tensors[operator.inputs[1]].type == schema.TensorType.INT8:
            writer, indices = ModelWriter(), [index for index in (*operator.inputs, *operator.outputs) if index >= 0]
            writer.model.operatorCodes = [code]
            writer.model.buffers += [buffers[tensors[index].buffer] for index in indices]
            writer.subgraph.tensors = [copy.copy(tensors[index]) for index in indices]
            for place, tensor in enumerate(writer.subgraph.tensors, 1):
                tensor.buffer = place
            *inputs, output = range(len(indices))
            writer.subgraph.operators = [
                schema.OperatorT(0, inputs, [output], operator.builtinOptionsType, operator.builtinOptions)
            ]
            writer.connect([0], [output])
            yield writer.content(), int(operator.inputs[0])


@each_profile
@pytest.mark.parametrize("name", ["models/kws_dynamic", "converted/mobilenetv3_dyn8", "converted/vit_dyn8"])
def test_each_layer_of_a_real_file_on_litert_s_own_input(data, name, arithmetic):
    content = (data / f"{name}.tflite").read_bytes()
    layers, indices = zip(*lone_layers(content), strict=True)
    oracle = LiteRT(content, keeps_tensors=True)
    for lone, x in zip(layers, oracle.run(oracle.random_inputs(np.random.default_rng(0), 2), indices), strict=True):
        got = load(lone, "reference", arithmetic=arithmetic)(torch.from_numpy(x))
        assert_same(got, run_alone(arithmetic, lone, [[x]])[0][0], 0)
