"""NaN, infinities, signed zeros and huge values in every float operator, under each profile and on each back end.

A case is one model with several outputs, so that a back end compiles little. What docs/arithmetic.md does not promise
is left out here by name.
"""

import itertools
import warnings

import numpy as np
import pytest
import torch
from tflite_writer import ModelWriter

import tflite_gpu_ops as tgo
from tflite_gpu_ops.quantization.profiles import PROFILES

from .support.backends import launched_kernels, load
from .support.litert import as_tuple, runtime_for, with_shapes
from .support.vendors import GPUS

NAN, INF, MAX = np.nan, np.inf, float(np.finfo(np.float32).max)
EDGES = [NAN, INF, -INF, 0.0, -0.0, 0.3, -0.3, 1.0, -2.0, 4.0]
HUGE = [MAX, -MAX, 1e20, -1e20, 88.5, -100.0]
OUT_OF_RANGE = [sign * size for size in (127.5, 255.5, 300, 4e4, 7e4, 2**31, 3e9, 5e9, 2**63) for sign in (1, -1)]
ACTIVATIONS = "NONE", "RELU", "RELU6"
MAY_BE_PLAIN_TORCH = "recurrent_layers", "searches"  # which include sorting
OPTIONS = {"two_layers_and_their_sum": {"gpu_info": GPUS["nvidia"]}}  # only some vendors fuse them
CASES = {}


class Sweep(ModelWriter):
    """A model whose outputs are the results of `check`. It holds a value for each input."""

    def __init__(self, arithmetic):
        super().__init__()
        self.arithmetic = arithmetic
        self.rng = np.random.default_rng(0)
        self.values = {}
        self.checks = {}

    def input(self, values, dtype="float32"):
        values = np.array(values, dtype)
        index = self.tensor(values.shape, dtype)
        self.values[index] = values
        return index

    def sprinkled(self, *shape, values=(NAN, INF, -INF, INF, -INF)):
        x = self.rng.standard_normal(shape)
        x.flat[self.rng.choice(x.size, len(values), replace=False)] = values
        return self.input(x)

    def weights(self, *shape):
        return self.constant(self.rng.standard_normal(shape).astype(np.float32))

    def integers(self, values):
        return self.constant(np.array(values, np.int32))

    def step(self, name, *inputs, result=("float32",), **options):
        return self.operator(name, inputs, self.tensor([], *result), **options)

    def check(self, name, *inputs, result=("float32",), signs=True, noise=0.0, **options):
        """With `signs`, zeros must agree in theirs. `noise` is the absolute error that a sum may have."""
        if self.arithmetic != "micro" or PROFILES["micro"].takes(name, ["float32", result[0]]):
            y = self.step(name, *inputs, result=result, **options)
            self.checks[y] = f"{name} {options or ''} to {result[0]}", signs, noise

    def check_sum(self, name, *inputs, **options):
        self.check(name, *inputs, signs=False, noise=2e-5, **options)


def case(function):
    CASES[function.__name__] = function
    return function


def window(size, stride=1, padding="SAME"):
    return {"filterHeight": size, "filterWidth": size, "strideH": stride, "strideW": stride, "padding": padding}


def rows_of(values, width):
    return list(itertools.product(values, repeat=width))


@case
def functions_of_one_value(s):
    x = s.input(EDGES + HUGE)
    clamps = "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"
    for name in *clamps, "LOGISTIC", "TANH", "ELU", "ABS", "EXP", "NEG", "SIGN", "SQUARE", "FLOOR", "CEIL", "ROUND":
        # XNNPACK's ELU of -0 depends on the processor.
        s.check(name, x, noise=1e-37, signs=(name, s.arithmetic) != ("ELU", "xnnpack"))
    s.check("LEAKY_RELU", x, alpha=0.2)
    s.check("LEAKY_RELU", x, alpha=0.0)
    s.check("GELU", x, approximate=False, noise=1e-6)
    s.check("GELU", x, approximate=True, noise=1e-6)
    is_approximate = s.arithmetic == "xnnpack"
    tame = s.input(EDGES) if is_approximate else x
    for name in "HARD_SWISH", "SQRT", "RSQRT", "SIN", "COS":
        s.check(name, tame)
    s.check("LOG", s.input(EDGES[2:]) if is_approximate else x, noise=1e-6)


@case
def functions_of_two_values(s):
    pairs = np.array(rows_of(EDGES + HUGE[:2], 2))
    x, y = map(s.input, pairs.T)
    for name, activation in itertools.product(("ADD", "SUB", "MUL"), ("NONE", "RELU")):
        s.check(name, x, y, fusedActivationFunction=activation)
    s.check("DIV", x, y, noise=1e-37)  # XNNPACK flushes subnormal quotients
    s.check("DIV", *map(s.input, pairs[abs(pairs[:, 1]) != MAX].T), fusedActivationFunction="RELU")
    for name in "FLOOR_MOD", "POW", "SQUARED_DIFFERENCE":
        s.check(name, x, y)
    s.check("ATAN2", x, y, noise=1e-37)  # GPUs flush subnormal angles
    s.check("PRELU", x, y, signs=s.arithmetic != "xnnpack")
    s.check("ADD_N", x, y, x, signs=False)
    s.check("FLOOR_DIV", *map(s.input, pairs[pairs[:, 1] != 0].T))
    for name in "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL":
        s.check(name, x, y, result=("bool",))


@case
def extrema_that_broadcast(s):
    x, y = map(s.input, np.reshape(np.transpose(rows_of(EDGES, 2)), (2, 10, 10)))
    row, column = s.input(EDGES), s.input(np.c_[EDGES])
    zero, nan = s.constant(np.zeros((), np.float32)), s.input([NAN])
    for operands in (x, y), (row, x), (column, y), (column, row), (row, zero), (row, nan), (nan, s.input([1])):
        s.check("MAXIMUM", *operands)
        s.check("MINIMUM", *operands)
        s.check("MAXIMUM", *operands[::-1])


@case
def conversions(s):
    values = EDGES + HUGE + OUT_OF_RANGE
    x = s.input(values)
    for dtype in ("int8", "int16", "int32", "uint32", "bool", "uint8", "int64"):
        s.check("CAST", x, result=(dtype,))
    for result in ("int8", 0.5, 3), ("int8", 0.5, -3), ("uint8", 0.5, 3):
        s.check("QUANTIZE", x, result=result)
    if s.arithmetic != "xnnpack":
        s.check("QUANTIZE", x, result=("int16", 0.5, 0))
    if s.arithmetic != "micro":
        s.check("CAST", s.input(values, "float64"), result=("int32",))
        s.check("CAST", s.step("CAST", x, result=("float16",)), result=("int32",))


@case
def searches(s):
    rows = np.array(rows_of([NAN, INF, -INF, -MAX, 0.0, -0.0, 1.0], 3))
    for x, axis in (s.input(rows), 1), (s.input(rows.T), 0), (s.sprinkled(5, 1, 40, values=[NAN] * 5), 2):
        for name in "ARG_MAX", "ARG_MIN":
            s.check(name, x, s.integers([axis]), result=("int32",), outputType=2)
    for width in 4, 5, 9:
        x = s.input(np.where(s.rng.random((60, width)) < 0.4, NAN, s.rng.standard_normal((60, width))))
        for name in "ARG_MAX", "ARG_MIN":
            s.check(name, x, s.integers([1]), result=("int32",), outputType=2)
    if s.arithmetic != "micro":
        outputs = s.operator(
            "TOPK_V2", [s.input(rows), s.integers(2)], [s.tensor([], "float32"), s.tensor([], "int32")]
        )
        s.checks |= dict.fromkeys(outputs, ("TOPK_V2", True, 0))


@case
def extremes(s):
    rows = np.array(rows_of([NAN, INF, -INF, 1.0, 2.0], 3))
    operands = [(s.input(rows), [1]), (s.input(rows.T), [0]), (s.sprinkled(1, 3, 3, 8, values=[NAN] * 9), [1, 2])]
    operands += [(s.input(row), [0]) for row in ([NAN, 1, 2], [2, NAN, 1], [1, 2, NAN], [-INF, -INF], [INF, INF])]
    operands.append((s.input([[3, -3, NAN, *[0] * 29], [-INF] * 32, [NAN] * 32]), [1]))
    for (x, axes), name in itertools.product(operands, ("REDUCE_MAX", "REDUCE_MIN")):
        s.check(name, x, s.integers(axes))


@case
def whole_rows(s):
    x = s.input(rows_of([NAN, INF, -INF, 0.0, 1.0, -2.0], 3))
    for name in "SUM", "MEAN", "REDUCE_PROD":
        s.check_sum(name, x, s.integers([1]))
    s.check_sum("CUMSUM", x, s.integers(1), exclusive=True)
    masked = np.where(np.arange(300) < [[0], [150], [299], [300]], -INF, 1.0)
    for rows in s.input(rows_of([NAN, INF, -INF, MAX, -MAX, 1.0], 3)), s.input(masked), s.sprinkled(8, 70):
        s.check_sum("SOFTMAX", rows, beta=1.0)
        s.check_sum("SOFTMAX", rows, beta=2.0)
        s.check_sum("LOG_SOFTMAX", rows)
        s.check_sum("L2_NORMALIZATION", rows)


@case
def pools(s):
    x = s.sprinkled(1, 6, 6, 3)
    no_nan = s.sprinkled(1, 6, 6, 3, values=[INF, -INF] * 3)
    for activation in ACTIVATIONS[:2]:
        options = {"fusedActivationFunction": activation}
        s.check_sum("MAX_POOL_2D", no_nan if s.arithmetic == "xnnpack" else x, **window(3, 2), **options)
        s.check_sum("AVERAGE_POOL_2D", x, **window(3), **options)
        s.check_sum("AVERAGE_POOL_2D", x, **window(6, padding="VALID"), **options)
    s.check_sum("L2_POOL_2D", x, **window(2))
    s.check_sum("MAX_POOL_2D", no_nan, **window(1))
    s.check_sum("AVERAGE_POOL_2D", x, **window(1))
    for fill in -INF, -MAX:
        pads = s.integers([[0, 0], [3, 1], [0, 2], [0, 0]])
        padded = s.step("PADV2", no_nan, pads, s.constant(np.array(fill, np.float32)))
        s.check("MAX_POOL_2D", padded, **window(2, 2, "VALID"))


@case
def resizes(s):
    x = s.sprinkled(1, 4, 4, 3)
    for size, options in ([4, 4], {}), ([8, 8], {"halfPixelCenters": True}), ([7, 10], {"alignCorners": True}):
        s.check_sum("RESIZE_BILINEAR", x, s.integers(size), **options)
    s.check("RESIZE_NEAREST_NEIGHBOR", x, s.integers([7, 5]))
    for scores in x, s.sprinkled(1, 4, 4, 5, values=[NAN] * 8):
        resized = s.step("RESIZE_BILINEAR", scores, s.integers([8, 8]))
        s.check("ARG_MAX", resized, s.integers(3), result=("int32",), outputType=2)


@case
def convolutions(s):
    x = s.sprinkled(1, 7, 7, 5)
    same = {"padding": "SAME", "strideH": 1, "strideW": 1}
    for activation in ACTIVATIONS:
        options = same | {"fusedActivationFunction": activation}
        s.check_sum("CONV_2D", x, s.weights(6, 3, 3, 5), s.weights(6), **options)
        s.check_sum("DEPTHWISE_CONV_2D", x, s.weights(1, 3, 3, 5), s.weights(5), depthMultiplier=1, **options)
    s.check_sum("CONV_2D", x, s.weights(6, 1, 1, 5), s.weights(6), **same)
    s.check_sum("CONV_2D", x, s.sprinkled(6, 1, 1, 5, values=[]), s.weights(6), **same)
    s.check_sum("DEPTHWISE_CONV_2D", x, s.sprinkled(1, 3, 3, 5, values=[]), s.weights(5), depthMultiplier=1, **same)


@case
def transposed_convolutions(s):
    x = s.sprinkled(1, 5, 5, 3)
    options = {"padding": "SAME", "strideH": 2, "strideW": 2}
    for size in 2, 3, 4:
        s.check_sum("TRANSPOSE_CONV", s.integers([1, 10, 10, 2]), s.weights(2, size, size, 3), x, **options)
    gaps = s.integers([1, 14, 15, 2]), s.weights(2, 2, 3, 3), x, s.weights(2)
    s.check_sum("TRANSPOSE_CONV", *gaps, padding="VALID", strideH=3, strideW=3)


@case
def products(s):
    x = s.sprinkled(8, 6)
    for activation in ACTIVATIONS:
        s.check_sum("FULLY_CONNECTED", x, s.weights(5, 6), s.weights(5), fusedActivationFunction=activation)
    s.check_sum("FULLY_CONNECTED", x, s.sprinkled(5, 6, values=[INF]), s.weights(5))
    s.check_sum("BATCH_MATMUL", x, s.weights(6, 5))
    s.check_sum("BATCH_MATMUL", s.sprinkled(2, 8, 6), s.sprinkled(2, 6, 5, values=[INF]))


@case
def left_to_the_builtin_kernels(s):
    """XNNPACK takes no pool that skips cells, no fused TANH, and at most six axes."""
    for name in "MAX_POOL_2D", "AVERAGE_POOL_2D":
        s.check_sum(name, s.input(np.reshape(EDGES * 2, (1, 1, 4, 5))), **window(1, 2))
        s.check_sum(name, s.input(np.reshape(EDGES * 2, (1, 1, 4, 5))), **window(2, 3))
    if s.arithmetic != "micro":
        x = s.input(EDGES)
        s.check("MUL", x, x, fusedActivationFunction="TANH")
        deep = s.input(np.reshape(EDGES, (1, 1, 1, 1, 1, 2, 5)))
        s.check("MUL", deep, deep)


@case
def fused_steps(s):
    x = s.sprinkled(8, 6)

    def layer(x):
        return s.step("FULLY_CONNECTED", x, s.weights(6, 6), s.weights(6))

    for name in "RELU", "RELU6", "TANH", "LOGISTIC":
        s.check_sum(name, layer(x))
    s.check_sum("ADD", layer(x), x)
    s.check_sum("RELU", s.step("ADD", x, layer(x)))
    s.check("RELU", s.step("TRANSPOSE", s.input([EDGES] * 2), s.integers([1, 0])))
    s.check(
        "QUANTIZE", s.step("SOFTMAX", s.input(rows_of([NAN, -INF, 1], 2)), beta=1.0), result=("int8", 1 / 256, -128)
    )


@case
def two_layers_and_their_sum(s):
    """Where the layers overflow with opposite signs, it matters whether each is kept finite."""
    for rows in 1, 8:
        x = s.sprinkled(rows, 6, values=[INF, -INF, NAN, INF][:rows])
        s.check_sum("ADD", *(s.step("FULLY_CONNECTED", x, s.weights(8, 6), s.weights(8)) for _ in range(2)))


@case
def recurrent_layers(s):
    def state(*shape):
        index = s.tensor(shape, "float32")
        s.subgraph.tensors[index].isVariable = True
        return index

    x = s.input([[NAN, 1], [INF, 1], [-INF, 1], [INF, INF], [1, 2]])
    for activation in "NONE", "RELU", "RELU6", "RELU_N1_TO_1":
        layer = s.weights(4, 2), s.weights(4, 3), s.weights(4), state(5, 12)
        s.check_sum("SVDF", x, *layer, rank=1, fusedActivationFunction=activation)
    sequence = s.sprinkled(6, 3, 2, values=[NAN, INF, -INF, INF])
    for activation, clip in itertools.product(["TANH"] if s.arithmetic == "micro" else ["TANH", "RELU"], (0.0, 0.8)):
        weights = [s.weights(8, depth) for depth in (2, 8) for _ in range(4)]
        inputs = [*weights, -1, -1, -1, *(s.weights(8) for _ in range(4)), -1, -1, state(6, 8), state(6, 8), *[-1] * 4]
        s.check_sum(
            "UNIDIRECTIONAL_SEQUENCE_LSTM", sequence, *inputs, fusedActivationFunction=activation, cellClip=clip
        )


def mismatch(got, want, signs, noise):
    """Where they differ. Two infinities, or two NaN, are equal."""
    if want.dtype.kind != "f":
        return got != want
    is_wrong = ~np.isclose(got, want, rtol=1e-5, atol=noise, equal_nan=True)
    if signs:
        is_wrong |= (want == 0) & (got == 0) & (np.signbit(got) != np.signbit(want))
    return is_wrong


def sweep_of(name, arithmetic):
    """The sweep, its file, and its inputs as tensors."""
    s = Sweep(arithmetic)
    CASES[name](s)
    s.connect(s.values, s.checks)
    return s, with_shapes(s.content()), [torch.from_numpy(x) for x in s.values.values()]


def assert_as_the_runtime(s, content, results, adjust=lambda x: x, but=None):
    expected = runtime_for(s.arithmetic, content).run([x[None] for x in s.values.values()])
    failures = []
    for (label, *rule), result, (want,) in zip(s.checks.values(), as_tuple(results), expected, strict=True):
        got, want = adjust(result.numpy(force=True).reshape(want.shape)), adjust(want)
        if (is_wrong := mismatch(got, want, *rule)).any() and label.split()[0] != but:
            failures.append(f"{label} at {np.flatnonzero(is_wrong)[:6]}: {got[is_wrong][:6]}, not {want[is_wrong][:6]}")
    if failures:
        pytest.fail("\n".join(failures))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack", "micro"])
@pytest.mark.parametrize("backend", ["reference", "triton", pytest.param("opencl", marks=pytest.mark.opencl)])
@pytest.mark.plain_torch("all")  # it asserts this itself, sweep by sweep
def test_special_values(backend, arithmetic, name):
    s, content, inputs = sweep_of(name, arithmetic)
    with launched_kernels() as kernels, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("error", ".*reference arithmetic")
        results = load(content, backend, arithmetic=arithmetic, **OPTIONS.get(name, {}))(*inputs)
    assert_as_the_runtime(s, content, results)
    assert name in MAY_BE_PLAIN_TORCH or any(kernel.startswith(backend) for kernel in kernels)
    if name == "two_layers_and_their_sum":
        assert ["fc_fc_add" in kernel for kernel in kernels] == [True, True]


@pytest.mark.parametrize(
    "name", ["functions_of_one_value", "searches", "extremes", "whole_rows", "transposed_convolutions"]
)
def test_special_values_in_to_torch(name):
    """The module has infinities where the reference kernels have the largest floats, and torch's own GELU."""
    s, content, inputs = sweep_of(name, "reference")
    results = tgo.to_torch(content)(*inputs)
    assert_as_the_runtime(s, content, results, lambda x: x.clip(-MAX, MAX) if x.dtype.kind == "f" else x, "GELU")
