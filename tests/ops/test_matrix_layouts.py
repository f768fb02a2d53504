"""Triton's convolutions take NCHW images with no copy by torch, and share a deep product among programs."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

from tflite_gpu_ops.backends import triton_kernels
from tflite_gpu_ops.backends.spec import Target
from tflite_gpu_ops.backends.triton_kernels.heuristics import convolution as heuristics
from tflite_gpu_ops.backends.triton_kernels.heuristics.tiling import MatrixTiling, Product, shared_tiling
from tflite_gpu_ops.ops import conv2d, convolution

from ..support.generators import Generator
from ..support.litert import check_against_litert
from ..support.operators import assert_close, exactly, random
from .test_convolution import channels_last, operands

MATRIX, SUMMED, DEPTHWISE, TRANSPOSE = "convolution.matrix", "convolution.summed", "depthwise", "transpose"


@pytest.fixture
def launched(monkeypatch):
    """The library kernels of a call, which fails if torch copies one of its tensors."""
    sources = []

    def kernel_spec(*arguments, real=triton_kernels.kernel_spec):
        spec = real(*arguments)
        sources.extend(each.source for each in (spec.launches if spec else ()) if type(each.source) is str)
        return spec

    def run(*arguments, real=convolution.run):
        done = real(*arguments)
        assert all(given is taken for given, taken in (*done.inputs, done.output))
        return done

    monkeypatch.setattr(triton_kernels, "kernel_spec", kernel_spec)
    monkeypatch.setattr(convolution, "run", run)
    return sources


def check(triton, kernel, x, weight, bias, algorithm="auto", **options):
    """With a residual, and an activation that is no clamp."""
    like = functional.conv2d(x, weight, bias, **options)
    residual = torch.empty_like(like).copy_(random(*like.shape))
    got = triton(kernel, conv2d, x, weight, bias, **options, algorithm=algorithm, activation="silu", residual=residual)
    want = exactly(lambda r, *rest: functional.silu(functional.conv2d(*rest, **options) + r), residual, x, weight, bias)
    assert_close(got, want, x.dtype, noise=2e-5)
    assert got.stride() == like.stride()


@pytest.mark.parametrize("writes_nchw", [True, False])
@pytest.mark.parametrize(
    ("kernel", "shape", "weight_shape", "options"),
    [
        ("convolution_simd", (3, 24, 5, 7), (20, 24, 1, 1), {}),
        ("convolution_simd", (3, 20, 4, 6), (24, 20, 1, 1), {}),
        ("convolution", (2, 3, 11, 9), (10, 3, 3, 3), {"stride": 2, "padding": 1}),
        ("convolution", (2, 64, 4, 5), (16, 64, 2, 1), {"padding": (2, 0), "dilation": 2}),
        ("convolution", (2, 15, 5, 4), (9, 5, 2, 2), {"groups": 3}),
        ("convolution", (2, 65, 4, 5), (16, 65, 2, 1), {}),
        ("convolution_simd", (2, 100, 3, 3), (129, 100, 1, 1), {}),
    ],
)
def test_a_matrix_product_takes_nchw(kernel, shape, weight_shape, options, writes_nchw, triton, launched):
    x, weight, bias = operands(shape, weight_shape, torch.float16)
    if not writes_nchw:  # 1x1 weights show their layout only by the strides of their unit axes
        weight = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)
    check(triton, kernel, x, weight, bias, **options)
    is_direct = math.prod(weight_shape[1:]) <= 128
    assert launched == [TRANSPOSE] * (0 if is_direct else 1 + writes_nchw) + [MATRIX]  # for x, and the weights


@pytest.mark.parametrize(
    ("shape", "weight_shape", "options"),
    [
        ((3, 40, 5, 14), (20, 40, 3, 3), {"padding": 1}),
        ((2, 8, 7, 6), (70, 8, 2, 3), {"padding": (2, 1), "stride": (2, 1), "dilation": (2, 1)}),
    ],
)
def test_sums_are_shifted_so_that_no_image_is_transposed(shape, weight_shape, options, triton, launched):
    x, weight, bias = operands(shape, weight_shape, torch.float16)
    check(triton, "convolution", x, weight, bias, **options)
    assert launched == [TRANSPOSE, "nchw"]  # the first is for the weights


@pytest.mark.parametrize(
    ("weight_shape", "options"),
    [((6, 1, 3, 3), {"groups": 6, "padding": 1}), ((6, 2, 2, 3), {"groups": 3, "stride": 2, "dilation": (1, 2)})],
)
def test_narrow_groups_read_and_write_nchw(weight_shape, options, triton, launched):
    check(triton, "depthwise", *operands((2, 6, 7, 9), weight_shape), **options)
    assert launched == [DEPTHWISE]


def test_narrow_groups_with_a_channels_last_result_get_a_transposed_input(triton, launched):
    x, weight, bias = operands((2, 6, 7, 9), (6, 2, 2, 3))
    check(triton, "depthwise", x, channels_last(weight), bias, groups=3)
    assert launched == [TRANSPOSE, DEPTHWISE]


def test_narrow_groups_of_one_pixel_transpose_their_residual_and_result(triton, launched):
    """Such an input lies in either layout, and is taken as channels-last."""
    check(triton, "depthwise", *operands((2, 6, 1, 1), (6, 2, 2, 2)), groups=3, padding=1)
    assert launched == [TRANSPOSE, DEPTHWISE, TRANSPOSE]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("shape", "weight_shape", "options"),
    [
        ((2, 3, 17, 26), (20, 3, 8, 8), {"stride": 8}),
        ((3, 4, 9, 28), (5, 4, 3, 14), {"stride": (2, 14), "padding": (1, 0), "dilation": (2, 1)}),
    ],
)
def test_patches_are_read_as_they_lie(shape, weight_shape, options, dtype, triton, launched):
    check(triton, "convolution", *operands(shape, weight_shape, dtype), **options)
    assert launched == [MATRIX]


UNTRANSPOSED = {
    "constants": ["convolution.constants"],
    "winograd": ["winograd.spread", "winograd.spread", MATRIX, "winograd.gather"],
}


@pytest.mark.parametrize("weight_layout", [channels_last, torch.Tensor.contiguous])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("algorithm", UNTRANSPOSED)
def test_the_other_algorithms_take_nchw(algorithm, dtype, weight_layout, triton, launched):
    """Winograd's 18 tiles do not fill their last run, and some reach past the image."""
    x, weight, bias = operands((3, 5, 9, 6), (7, 5, 3, 3), dtype)
    check(triton, f"convolution_{algorithm}", x, weight_layout(weight), bias, algorithm, padding=1)
    assert launched == UNTRANSPOSED[algorithm]


@pytest.mark.parametrize("weight_layout", [channels_last, torch.Tensor.contiguous])
def test_winograd_redoes_the_nchw_tiles_that_an_infinity_spoils(weight_layout, triton):
    x, weight, bias = operands((2, 3, 6, 7), (4, 3, 3, 3))
    x[1, 2, 4, 1] = torch.inf
    check(triton, "convolution_winograd", x, weight_layout(weight.abs()), bias, "winograd", padding=1)


@pytest.mark.parametrize("layout", [channels_last, torch.Tensor.contiguous])
def test_programs_share_a_deep_product(layout, triton, launched, monkeypatch):
    monkeypatch.setattr(heuristics, "_float_tiling", lambda *_: MatrixTiling(16, 16, 32, splits=3))
    x, weight, bias = operands((2, 64, 3, 3), (20, 64, 3, 1), torch.float16)
    check(triton, "convolution", layout(x), layout(weight), bias, padding=(1, 0))
    assert launched[-2:] == [MATRIX, SUMMED]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_rule_shares_only_whole_steps_of_scarce_tiles(dtype):
    target = Target("nvidia", "90", 132)
    for rows, columns, depth in itertools.product((1, 49, 392, 3136, 25088), (24, 200, 512), (576, 2304, 4600, 4608)):
        if tiling := shared_tiling(Product(rows, columns, depth, dtype.itemsize), target):
            tiles = math.ceil(rows / tiling.block_rows) * math.ceil(columns / tiling.block_columns)
            assert depth % (tiling.splits * tiling.block_depth) == 0
            assert tiles < tiles * tiling.splits <= 2 * target.processors
    assert shared_tiling(Product(49, 512, 4608, dtype.itemsize), target)


def test_a_models_shared_product_ends_in_its_tail_and_its_slice(launched, monkeypatch):
    monkeypatch.setattr(heuristics, "_float_tiling", lambda *_: MatrixTiling(16, 64, 32, splits=2))
    g = Generator(0, "float32")
    x = g.activation((1, 3, 2, 64), 0.05)
    y = g.filtered("CONV_2D", x, (48, 1, 1, 64), padding="SAME", strideH=1, strideW=1)
    joined = g.operator("CONCATENATION", [x, g.operator("LOGISTIC", [y], g.like(y))], g.like(x), axis=3)
    assert len(check_against_litert(g.done([x], joined), "triton")) == 2  # the other copies x
    assert SUMMED in launched


@pytest.mark.parametrize("algorithm", ["generic", *UNTRANSPOSED])
def test_a_result_of_one_channel(algorithm, triton, launched):
    kernel = "convolution" if algorithm == "generic" else f"convolution_{algorithm}"
    check(triton, kernel, *operands((2, 3, 7, 5), (1, 3, 3, 3)), algorithm)
    assert TRANSPOSE not in launched


def test_a_deep_pointwise_layer_on_an_odd_number_of_pixels_gets_a_transposed_input(triton, launched):
    check(triton, "convolution_simd", *operands((2, 65, 3, 3), (5, 65, 1, 1)))
    assert launched == [TRANSPOSE, MATRIX]
