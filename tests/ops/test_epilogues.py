"""What a kernel does after its sums: the residual and the activation."""

import functools

import pytest
import torch
from torch.nn import functional

import tflite_gpu_ops as tgo
from tflite_gpu_ops import ops
from tflite_gpu_ops.ops import dispatch

from ..support.operators import SPECIAL_VALUES, Runner, assert_close, exactly, random
from .test_convolution import NAMES, ONE_OF_EACH, channels_last, operands

CURVES = {
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "leaky_relu": functional.leaky_relu,
}


@pytest.mark.parametrize("activation", CURVES)
def test_each_curve_over_its_whole_range(activation, run_once):
    x = random(1, 1, 8, 8)
    x.view(-1).copy_(torch.tensor([*torch.linspace(-7, 7, 57), -200, 200, -3, 3, 0, 1e-20, torch.nan]))
    got = run_once("convolution", ops.conv2d, x, x.new_ones(1, 1, 1, 1), activation=activation, algorithm="generic")
    torch.testing.assert_close(got.cpu().double(), exactly(CURVES[activation], x), rtol=1e-5, atol=1e-6, equal_nan=True)


def test_every_operator_and_module_takes_a_slope(run_once):
    options = {"activation": "leaky_relu", "negative_slope": -0.3}
    x, weight = random(1, 8), random(4, 8)
    whole = random(4, 8, dtype=torch.int8)
    layers = x, weight, None, x, weight, None
    quantized = x, whole, 0.5, 0, None, x, whole, 0.5, 0, None
    conv = tgo.nn.Conv2d(weight[..., None, None], **options, algorithm="generic")
    for got, factor in (
        (run_once("fc_fc_add_vector", ops.fc_fc_add, *layers, **options), 2 * weight),
        (run_once("fc_fc_add_vector", ops.fc_fc_add_int8, *quantized, **options), whole),
        (run_once("fc_fc_add_vector", tgo.nn.FCFCAdd(weight, None, weight, None, **options), x, x), 2 * weight),
        (run_once("convolution", conv, x[..., None, None]).flatten(1), weight),
    ):
        assert_close(got, functional.leaky_relu(exactly(functional.linear, x, factor), -0.3))
    assert_close(run_once("softmax_short_rows", ops.softmax, x, **options), exactly(torch.softmax, x, 1))


def test_slopes_share_their_code(monkeypatch):
    kernels, select = [], dispatch._kernel
    monkeypatch.setattr(dispatch, "_kernel", lambda *call: kernels.append(select(*call)) or kernels[-1])
    for slope in 0.1, 0.2:
        Runner("triton")("softmax_short_rows", ops.softmax, random(4), activation="leaky_relu", negative_slope=slope)
    first, second = (kernel.specs[0] for kernel in kernels)
    assert first.constants == second.constants
    assert first.arguments != second.arguments


@pytest.mark.parametrize(("activation", "dtype"), [("relu6", torch.bfloat16), ("silu", torch.float32)])
@pytest.mark.parametrize(NAMES, ONE_OF_EACH[:5])
def test_the_residual_is_added_before_the_activation(
    algorithm, kernel, shape, weight_shape, options, activation, dtype, run_once
):
    x, weight, bias = operands(shape, weight_shape, dtype)
    bias = bias if activation == "silu" else None
    want = exactly(functional.conv2d, x, weight, bias, **options)
    residual = random(*want.shape, dtype=dtype, scale=3)
    residual[0, 0, 0, :3] = torch.tensor(SPECIAL_VALUES)
    want = getattr(functional, activation)(want + residual.cpu())
    options = options | {"activation": activation, "algorithm": algorithm}
    assert_close(run_once(kernel, ops.conv2d, x, weight, bias, **options, residual=residual), want, dtype, 2e-5)
    module = tgo.nn.Conv2d(weight, bias, **options)  # which has Winograd's filters as one more input
    assert_close(run_once(kernel, module, channels_last(x), channels_last(residual)), want, dtype, 2e-5)


def test_an_image_without_a_batch_can_be_its_own_residual(run_once):
    x, weight, _ = operands((4, 3, 3), (4, 4, 1, 1))
    got = run_once("convolution_simd", ops.conv2d, x, weight, residual=x, algorithm="simd")
    assert_close(got, exactly(functional.conv2d, x, weight) + x.cpu())
