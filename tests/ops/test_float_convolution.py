"""Hopper's CUDA kernel takes a float convolution's tensors as they lie. Without that card, g++ runs its source."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn import functional

from tflite_gpu_ops.backends.cuda import floats
from tflite_gpu_ops.backends.cuda.floats.layout import Layer, Layout, Tiling
from tflite_gpu_ops.backends.placement import Placement
from tflite_gpu_ops.ir.operations import Layouts, Window
from tflite_gpu_ops.ops import conv2d, convolution, dispatch, recorded_kernels

from ..support.backends import HAS_GPU, HOPPER, emulated, has_hopper
from ..support.operators import DEVICE, FLOATS, SPECIAL_VALUES, assert_close, exactly, random
from .test_convolution import channels_last, operands

NCHW, NHWC = torch.Tensor.contiguous, channels_last
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
FUNCTION = (
    floats.FloatFunction if HAS_GPU else emulated(floats.FloatFunction, "cuda_on_cpu_hopper.h", "floats_on_cpu.h")
)

pytestmark = pytest.mark.skipif(HAS_GPU and not has_hopper(), reason="needs Hopper")


def convolved(tiling, *arguments, **options):
    """By that kernel alone, with no copy of any tensor."""

    def run(*given, real=convolution.run):
        done = real(*given)
        assert all(own is taken for own, taken in (*done.inputs, done.output))
        (only,) = done.launches
        if not tiling or tiling.cluster > 1:  # the emulator needs a second launch for clusters
            only()
        return done

    placement = Placement(torch.device(DEVICE), {"cuda": functools.partial(floats.select, HOPPER)})
    forced = (lambda layer, _, target: Layout(layer, tiling, target)) if tiling else floats.costs.best_layout
    with (
        mock.patch.object(dispatch, "place", return_value=placement),
        mock.patch.multiple(convolution, run=run, runs_triton=lambda _: True),
        mock.patch.object(floats.costs, "best_layout", forced),
        mock.patch.object(floats, "FloatFunction", FUNCTION),
        recorded_kernels() as ran,
    ):
        result = conv2d(*arguments, **options)
    assert ran == ["cuda.float_convolution"]
    return result


@pytest.mark.parametrize(
    ("dtype", "layouts", "shape", "weight_shape", "options", "tiling"),
    [
        (HALF, (NCHW, NCHW), (3, 160, 5, 7), (70, 160, 3, 3), {"padding": 1}, Tiling(64, 4, 1, 2)),
        (BFLOAT, (NCHW, NCHW), (2, 21, 9, 8), (130, 21, 3, 3), {"stride": 2, "padding": 1}, Tiling(32, 2, 2)),
        (HALF, (NCHW, NCHW), (2, 3, 13, 12), (16, 3, 7, 7), {"stride": 2, "padding": 3}, Tiling(128, 1)),
        (HALF, (NCHW, NCHW), (1, 10, 3, 75), (17, 10, 2, 2), {"dilation": (1, 2), "padding": (2, 0)}, Tiling(32, 2)),
        (HALF, (NCHW, NCHW), (3, 264, 3, 3), (24, 264, 1, 1), {}, Tiling(32, 4, 1, 2, 4)),
        (HALF, (NCHW, NCHW), (2, 48, 5, 5), (36, 24, 1, 3), {"groups": 2, "stride": (2, 1)}, None),
        (HALF, (NCHW, NCHW), (2, 24, 7, 6), (24, 8, 3, 3), {"groups": 3, "stride": 2}, None),
        (FLOAT, (NCHW, NCHW), (2, 70, 3, 5), (1, 70, 1, 1), {}, None),
        (HALF, (NCHW, NHWC), (2, 9, 4, 5), (4, 9, 3, 3), {}, None),
        (HALF, (NCHW, NHWC), (2, 22, 6, 5), (20, 22, 3, 2), {"padding": 1}, None),
        (BFLOAT, (NHWC, NHWC), (2, 72, 6, 5), (132, 72, 3, 3), {"padding": 1}, Tiling(32, 2, 2, 2, 2)),
        (HALF, (NHWC, NHWC), (1, 128, 5, 5), (16, 128, 1, 2), {}, Tiling(32, 2, 1, 1, 8)),
        (HALF, (NHWC, NCHW), (1, 16, 18, 17), (16, 16, 3, 1), {}, Tiling(256, 2)),
        (FLOAT, (NCHW, NCHW), (2, 21, 7, 7), (20, 21, 3, 3), {"padding": 1}, Tiling(64, 2, 1, 1, 2)),
        (FLOAT, (NCHW, NCHW), (2, 3, 9, 9), (16, 3, 5, 5), {"stride": 2, "padding": 2}, Tiling(32, 1)),
        (FLOAT, (NHWC, NHWC), (2, 36, 5, 6), (68, 36, 2, 2), {"stride": 2}, Tiling(32, 4, 2)),
    ],
)
def test_windows_layouts_and_tilings(dtype, layouts, shape, weight_shape, options, tiling):
    x, weight, bias = operands(shape, weight_shape, dtype)
    x, weight = layouts[0](x), layouts[1](weight)
    like = functional.conv2d(x, weight, bias, **options)
    residual = torch.empty_like(like).copy_(random(*like.shape))
    got = convolved(tiling, x, weight, bias, **options, activation="relu6", residual=residual)
    want = exactly(functional.conv2d, x, weight, bias, **options) + residual.cpu()
    assert_close(got, functional.relu6(want), dtype)
    assert got.stride() == like.stride()


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_reach_only_their_windows(dtype):
    """Nine taps of one unit leave half a step over, and whole weights have no low part in float32."""
    x, weight, _ = operands((2, 3, 8, 9), (16, 3, 3, 3), dtype)
    x[0, 0, 0, 0], x[0, 1, -1, -1], x[1, -1, 4, 2] = SPECIAL_VALUES
    weight[0] = weight[0].sign()
    assert_close(convolved(None, x, weight, padding=1), exactly(functional.conv2d, x, weight, padding=1), dtype)


@pytest.mark.gpu
def test_a_long_float32_sum_does_not_drift():
    """Tensor cores round toward zero, which adds up where all terms have one sign."""
    x, weight, _ = operands((8, 256, 12, 12), (64, 256, 7, 7))
    assert_close(convolved(None, x.abs(), weight.abs()), exactly(functional.conv2d, x.abs(), weight.abs()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "side", "channels", "dtype"),
    [(*shape, dtype) for shape in ((1, 7, 512), (8, 7, 512), (32, 7, 96), (5, 27, 72)) for dtype in FLOATS]
    + [(32, 7, 512, HALF), (32, 7, 512, BFLOAT)],  # float32 takes Winograd there
)
def test_it_is_the_default_for_nchw_windows(batch, side, channels, dtype):
    x, weight, bias = operands((batch, channels, side, side), (channels, channels, 3, 3), dtype)
    with recorded_kernels() as ran:
        results = [conv2d(x, weight, bias, padding=1) for _ in range(2)]  # the second repeats the launch
    assert ran == ["cuda.float_convolution"] * 2
    assert torch.equal(*results)
    assert_close(
        results[0], functional.conv2d(x.double(), weight.double(), bias.double(), padding=1).cpu(), dtype, 2e-5
    )


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({"activation": "silu"}, functional.silu),
        ({"activation": "hardswish"}, functional.hardswish),
        ({"activation": "hardsigmoid"}, functional.hardsigmoid),
        ({"activation": "gelu"}, functional.gelu),
        ({"activation": "gelu_tanh"}, functools.partial(functional.gelu, approximate="tanh")),
        ({"activation": "leaky_relu", "negative_slope": 0.3}, lambda x: functional.leaky_relu(x, 0.3)),
    ],
)
def test_tails(options, function):
    x, weight, bias = operands((1, 4, 4, 5), (16, 4, 2, 2))
    want = function(exactly(functional.conv2d, 4 * x, weight, bias))
    assert_close(convolved(None, 4 * x, weight, bias, **options), want)


@pytest.mark.parametrize(
    ("element", "is_nchw", "channels", "outputs", "size", "stride", "pays"),
    [
        (2, True, 64, 128, 3, 1, True),
        (2, True, 128, 128, 3, 2, False),
        (2, True, 128, 64, 3, 2, True),
        (2, True, 256, 512, 1, 2, True),
        (2, True, 512, 1024, 1, 2, False),
        (2, True, 8, 256, 3, 2, True),
        (2, False, 128, 128, 3, 1, False),
        (4, True, 64, 128, 3, 2, True),
        (4, True, 7, 128, 3, 1, False),
        (4, True, 64, 3, 3, 1, False),
        (4, True, 3, 128, 8, 8, False),
        (4, False, 64, 128, 3, 1, False),
        (4, False, 128, 128, 3, 2, True),
    ],
)
def test_triton_keeps_the_layers_where_it_is_faster(element, is_nchw, channels, outputs, size, stride, pays):
    side, pad = 56 // stride, size % 2 * (size // 2)
    window = Window(1, 56, 56, channels, side, side, outputs, size, size, stride, stride, pad_top=pad, pad_left=pad)
    layer = Layer(window, 1, element, Layouts(is_nchw, is_nchw), is_nchw)
    assert floats.costs.pays(floats.costs.best_layout(layer, 32, HOPPER), 32, HOPPER) == pays
