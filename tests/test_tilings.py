"""The tilings that large batches get, forced on small models."""

import pytest

from tflite_gpu_ops.cuda_kernels import convolution, depthwise
from tflite_gpu_ops.triton_kernels import recipes

from .support.generators import Generator, added
from .support.litert import check_against_litert
from .support.networks import SAME


def block(dtype, operator, kernel, channels=48):
    g = Generator(3, dtype)
    x = g.activation((1, 9, 11, channels), 0.05)
    shape, axis = (
        ((channels, kernel, kernel, channels), 0) if operator == "CONV_2D" else ((1, kernel, kernel, channels), 3)
    )
    return g.done([x], added(g, x, g.filtered(operator, x, shape, axis, **SAME)))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("kernel", "tiling"),
    [
        (1, convolution.Tiling(2, 2, 8, 8, holds=True, reads_ahead=True)),
        (1, convolution.Tiling(1, 4, 16, 2, holds=True, reads_ahead=True)),
        (1, convolution.Tiling(2, 8, 16)),
        (3, convolution.Tiling(2, 4, 8, 2, holds=True, reads_ahead=True)),
        (3, convolution.Tiling(2, 8, 8)),
    ],
)
def test_cuda_convolution(kernel, tiling, dtype, monkeypatch):
    monkeypatch.setattr(convolution, "choose_tiling", lambda *_: tiling)
    assert check_against_litert(block(dtype, "CONV_2D", kernel), "cuda") == ["cuda.convolution"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("kernel", "tiling"), [(3, depthwise.Tiling(7, 2)), (5, depthwise.Tiling(4, 2))])
def test_cuda_depthwise(kernel, tiling, dtype, monkeypatch):
    monkeypatch.setattr(depthwise, "choose_tiling", lambda *_: tiling)
    assert check_against_litert(block(dtype, "DEPTHWISE_CONV_2D", kernel), "cuda") == ["cuda.depthwise"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("kernel", "sizes"), [(1, (256, 32, 32)), (3, (128, 64, 128))])
def test_triton_convolution(kernel, sizes, dtype, monkeypatch):
    monkeypatch.setattr(recipes.tiling, "packed_int8_tiling", lambda *_: recipes.tiling.MatrixTiling(*sizes))
    assert check_against_litert(block(dtype, "CONV_2D", kernel), "triton") == ["triton.convolution"]


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_triton_depthwise(dtype, monkeypatch):
    monkeypatch.setattr(
        recipes.convolution, "_depthwise_tiling", lambda *_: recipes.convolution.DepthwiseTiling(512, 7)
    )
    assert check_against_litert(block(dtype, "DEPTHWISE_CONV_2D", 3), "triton") == ["triton.depthwise"]
