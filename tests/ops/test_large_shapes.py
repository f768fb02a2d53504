"""Seeded shapes that get the tilings which fill a GPU. The interpreter would take hours on them."""

import random as python_random

import pytest
import torch
from torch.nn import functional

import tflite_gpu_ops as tgo
from tflite_gpu_ops import ops
from tflite_gpu_ops.backends import triton_kernels

from ..support.backends import has_hopper
from ..support.operators import FLOATS, assert_close, random
from .test_fc_fc_add import layers, two_linears

pytestmark = pytest.mark.gpu


@pytest.fixture(params=range(30))
def pick(request):
    generator = python_random.Random(request.node.name)
    return lambda *choices: generator.choice(choices)


def check(got, function, *arguments, noise=1e-5, **options):
    want = function(*(x.double() for x in arguments), **options)
    assert_close(got, want.cpu(), arguments[0].dtype, noise)


def test_convolution(pick):
    kernel, groups, dtype = pick(1, 3, 3, 5, 7), pick(1, 1, 1, 2), pick(*FLOATS)
    depth = pick(1, 3, 3, 4, 21) if kernel > 3 else pick(3, 24, 35, 64, 96, 256)
    width, size = pick(8, 24, 32, 64, 100, 256), pick(7, 28, 57)
    x = random(pick(1, 8, 33), depth * groups, size, size, dtype=dtype).to(memory_format=torch.channels_last)
    weight, bias = (
        random(width * groups, depth, kernel, kernel, dtype=dtype, scale=0.05),
        random(width * groups, dtype=dtype),
    )
    options = {"stride": pick(1, 1, 2), "padding": kernel // 2, "groups": groups}
    check(ops.conv2d(x, weight, bias, **options), functional.conv2d, x, weight, bias, **options)


def test_nchw_convolution(pick):
    kernel, dtype, size = pick(1, 1, 3), pick(*FLOATS), pick(7, 13, 14, 28, 56)
    depth, width = pick(3, 24, 64, 192, 960 // kernel), pick(24, 64, 128, 160)
    x = random(pick(1, 8, 64), depth, size, size, dtype=dtype).contiguous()
    weight = random(width, depth, kernel, kernel, dtype=dtype, scale=0.05)
    options = {"stride": pick(1, 1, 1, 2), "padding": kernel // 2}
    check(ops.conv2d(x, weight, **options), functional.conv2d, x, weight, **options)


def test_shallow_nchw_windows_and_patches(pick):
    """Triton reads these as they lie."""
    kernel, stride, depth = pick(
        (1, 1, 104), (1, 2, 48), (3, 1, 7), (3, 2, 12), *((n, n, 3) for n in (4, 6, 8, 14, 16))
    )
    dtype, side = pick(*FLOATS), pick(112, 224) if kernel > 3 else pick(13, 55)
    x = random(pick(1, 8, 32), depth, side, side, dtype=dtype)
    weight = random(pick(1, 3, 16, 96, 384), depth, kernel, kernel, dtype=dtype, scale=0.05)
    for backend in "auto", "triton":
        with tgo.use_backend(backend):
            check(ops.conv2d(x, weight, stride=stride), functional.conv2d, x, weight, stride=stride)


@pytest.mark.parametrize("launcher", [triton_kernels.CubinFunction, triton_kernels.JitFunction])
@pytest.mark.parametrize(
    ("shape", "weight_shape", "options"),
    [
        ((1, 4, 31, 31), (130, 4, 5, 5), {"stride": 5, "padding": 2}),
        ((2, 24, 64, 64), (27, 8, 3, 3), {"groups": 3, "padding": 1}),
    ],
)
def test_indices_that_llvm_packs_in_pairs(shape, weight_shape, options, launcher, triton, monkeypatch):
    """Left to itself, Triton 3.6 drops the padding from some of these."""
    monkeypatch.setattr(triton_kernels, "_function_type", lambda _: launcher)
    x, weight = random(*shape, dtype=torch.bfloat16), random(*weight_shape, dtype=torch.bfloat16)
    check(triton("convolution", ops.conv2d, x, weight, **options), functional.conv2d, x, weight, **options)


def test_nchw_winograd(pick):
    side, depth = pick(7, 14, 28, 30), pick(24, 128, 200)
    x, weight = random(pick(1, 9, 32), depth, side, side), random(pick(64, 130), depth, 3, 3, scale=0.05)
    check(ops.conv2d(x, weight, padding=1, algorithm="winograd"), functional.conv2d, x, weight, padding=1, noise=2e-5)


@pytest.mark.parametrize("depth", [1, 4, 8, 16])
@pytest.mark.parametrize("stride", [1, 2])
def test_narrow_groups(depth, stride):
    x, weight = random(16, 128, 28, 28, dtype=torch.float16), random(128, depth, 3, 3, dtype=torch.float16)
    options = {"stride": stride, "padding": 1, "groups": 128 // depth}
    check(ops.conv2d(x, weight, **options), functional.conv2d, x, weight, **options)


@pytest.mark.parametrize("channels", [128, 512])
def test_auto_takes_winograd_for_deep_float32_layers_only(channels):
    x, weight = random(2, channels, 28, 28), random(channels, channels, 3, 3, scale=0.02)
    with ops.recorded_kernels() as ran:
        check(ops.conv2d(x, weight, padding=1), functional.conv2d, x, weight, padding=1)
        ops.conv2d(x.half(), weight.half(), padding=1)
        with tgo.use_backend("auto", hints=tgo.selectors.Hints(no_winograd=True)):
            ops.conv2d(x, weight, padding=1)
    direct = "cuda.float_convolution" if has_hopper() else "triton.convolution"
    assert ran == ["triton.convolution_winograd", direct, direct]


def test_bmm(pick):
    count, (m, k, n), dtype = pick(1, 12, 96), (pick(5, 64, 128, 197, 512) for _ in range(3)), pick(*FLOATS)
    a, b = random(count, m, k, dtype=dtype), pick(random(count, k, n, dtype=dtype), random(count, n, k, dtype=dtype).mT)
    check(ops.bmm(a, b), torch.bmm, a, b)


def test_fc_fc_add(pick):
    depths, width = (pick(80, 1000, 1024, 4096), pick(33, 512, 4096)), pick(24, 1000, 4096)
    x0, w0, b0, x1, w1, b1 = layers((pick(1, 4, 9, 300, 5000),), depths, width, pick(*FLOATS))
    if pick(False, True):
        check(ops.fc_fc_add(x0, w0, b0, x1, w1, b1), two_linears, x0, w0, b0, x1, w1, b1)
    else:
        w0, w1 = (random(*w.shape, dtype=torch.int8) for w in (w0, w1))
        got = ops.fc_fc_add_int8(x0, w0, 2**-11, 3, b0, x1, w1, 2**-12, -9, b1)
        check(got, two_linears, x0, (w0.double() - 3) / 2**11, b0, x1, (w1.double() + 9) / 2**12, b1)


def test_quantized_gemm(pick):
    (m, n, k), dtype = (
        (pick(1, 300, 7000, 50001), pick(16, 24, 96, 1000), pick(16, 27, 144, 1024)),
        pick(torch.int8, torch.uint8),
    )
    x, weight, bias = random(m, k, dtype=dtype), random(n, k, dtype=dtype), random(n, dtype=torch.int16).int()
    shifts = random(n, dtype=torch.uint8).int() % pick(3, 16) - 13
    options = {"x_zero_point": pick(0, 120), "weight_zero_point": pick(0, 125), "out_zero_point": 7}
    options |= {"multiplier": 1_500_000_000, "shift": pick(-11, shifts), "out_dtype": pick(dtype, torch.int16)}
    with tgo.use_backend("reference"):
        want = ops.quantized_gemm(x, weight, bias, **options)
    assert torch.equal(ops.quantized_gemm(x, weight, bias, **options), want)


def test_softmax(pick):
    width = pick(2, 10, 49, 128, 300, 1001, 4096, 9001, 32000, 50257, 2_000_003)
    inner = pick(1, 1, 1, 3, 640) if width < 5000 else 1
    x = random(pick(3, 4_000_000 // (width * inner) + 1), width, inner, dtype=pick(*FLOATS), scale=2)
    check(ops.softmax(x, 1), torch.softmax, x, dim=1)


def test_cat(pick):
    rows, dtype = pick(1, 77, 30001), pick(torch.uint8, torch.float16, torch.int64)
    widths = [pick(1, 3, 16, 58, 64, 64, 20000 if rows < 100 else 32) for _ in range(pick(2, 2, 5, 20))]
    tensors = [random(rows, width, dtype=dtype) for width in widths]
    assert torch.equal(ops.cat(tensors, 1), torch.cat(tensors, 1))
