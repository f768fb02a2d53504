"""The tilings that large batches get, forced on small models."""

import json

import pytest

from tflite_gpu_ops.backends import cuda
from tflite_gpu_ops.backends.cuda import convolution, depthwise, pool, tuning
from tflite_gpu_ops.backends.spec import Target
from tflite_gpu_ops.backends.triton_kernels import heuristics

from .support.generators import Generator, added
from .support.litert import check_against_litert
from .support.networks import SAME
from .support.sketch import Sketch


def block(dtype, operator, kernel, channels=48, size=(9, 11), **options):
    g = Generator(3, dtype)
    x = g.activation((1, *size, channels), 0.05)
    shape, axis = (
        ((channels, kernel, kernel, channels), 0) if operator == "CONV_2D" else ((1, kernel, kernel, channels), 3)
    )
    return g.done([x], added(g, x, g.filtered(operator, x, shape, axis, **SAME | options)))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("kernel", "tiling"),
    [
        (1, convolution.Tiling(2, 2, 8, 8, holds=True, reads_ahead=True)),
        (1, convolution.Tiling(1, 4, 16, 2, holds=True, reads_ahead=True)),
        (1, convolution.Tiling(2, 8, 16)),
        (3, convolution.Tiling(2, 4, 8, 2, holds=True, reads_ahead=True)),
        (3, convolution.Tiling(2, 8, 8)),
        (3, convolution.Tiling(4, 2, 16, stack=4)),
        (1, convolution.Tiling(1, 2, 8, 1, holds=True, reads_ahead=True, warps=2, split=2)),
        (3, convolution.Tiling(1, 2, 16, 1, holds=True, reads_ahead=True, warps=4, split=4)),
    ],
)
def test_cuda_convolution(kernel, tiling, dtype, monkeypatch):
    monkeypatch.setattr(cuda, "best_wgmma_tiling", lambda *_: None)
    monkeypatch.setattr(cuda, "tuned", lambda *_: tiling)
    assert check_against_litert(block(dtype, "CONV_2D", kernel), "cuda") == ["cuda.convolution"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("kernel", "channels", "size", "pixels"),
    [(1, 4, (8, 6), 8), (1, 12, (7, 5), 2), (1, 3, (7, 5), 8), (3, 3, (5, 8), 4), (3, 16, (5, 6), 2)],
)
def test_cuda_convolution_of_several_pixels_a_row(kernel, channels, size, pixels, dtype, monkeypatch):
    monkeypatch.setattr(cuda, "tuned", lambda *_: convolution.Tiling(1, 4, 8, 2, True, True, pixels=pixels))
    assert check_against_litert(block(dtype, "CONV_2D", kernel, channels, size), "cuda") == ["cuda.convolution"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("kernel", "dilation", "rows"), [(3, 1, 7), (5, 1, 4), (3, 2, 3), (3, 4, 2)])
def test_cuda_depthwise(kernel, dilation, rows, dtype, monkeypatch):
    monkeypatch.setattr(cuda, "tuned", lambda *_: depthwise.Tiling(rows, 2))
    content = block(dtype, "DEPTHWISE_CONV_2D", kernel, dilationHFactor=dilation, dilationWFactor=dilation)
    assert check_against_litert(content, "cuda") == ["cuda.depthwise"]


@pytest.mark.parametrize(
    ("dtype", "channels", "kernel", "stride", "padding"),
    [("int8", 32, (3, 3), 2, "SAME"), ("uint8", 12, (5, 4), 1, "SAME"), ("int8", 8, (2, 2), 3, "VALID")],
)
@pytest.mark.parametrize("name", ["max_pool", "average_pool"])
def test_cuda_pool(name, dtype, channels, kernel, stride, padding, monkeypatch):
    spec = pool.spec
    monkeypatch.setattr(pool, "spec", lambda op, problem, _, target: spec(op, problem, 10**6, target))
    g = Generator(0, dtype)
    x = g.activation((2, 9, 12, channels), 0.05)
    options = {"filterHeight": kernel[0], "filterWidth": kernel[1], "strideH": stride, "strideW": stride}
    content = g.done([x], g.operator(f"{name.upper()}_2D", [x], g.like(x), padding=padding, **options))
    assert check_against_litert(content, "cuda") == [f"cuda.{name}"]


@pytest.mark.parametrize("shape", [(1, 3, 28, 36), (2, 4, 6, 10), (1, 2, 4, 6)])
def test_cuda_interleaves_planes(shape):
    s = Sketch(0, "int8")
    assert check_against_litert(s.finish(s.transpose(s.input(shape), [0, 2, 3, 1])), "cuda") == ["cuda.interleave"]


def test_a_tuning_serves_near_sizes_on_its_own_architecture(monkeypatch):
    assert json.loads(tuning.FILE.read_bytes())["format_version"] == tuning.FORMAT_VERSION
    rule, near, far = tilings = [depthwise.Tiling(rows, 2) for rows in (1, 2, 3)]
    timed = [[[96, 10000], [2, 2, 4]], [[512, 10000], [3, 2, 4]], [[100, 10000], [9, 2, 4]]]  # the last is not offered
    monkeypatch.setattr(tuning, "shipped", lambda: {"90": {"family": timed}})

    def picked(channels, architecture="90"):
        return tuning.tuned(tuning.Choice("family", (channels, 12000), tilings), Target("nvidia", architecture))

    assert [picked(100), picked(480), picked(8), picked(96, "80")] == [near, far, rule, rule]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("kernel", "sizes"), [(1, (256, 32, 32)), (3, (128, 64, 128))])
def test_triton_convolution(kernel, sizes, dtype, monkeypatch):
    monkeypatch.setattr(heuristics.tiling, "packed_int8_tiling", lambda *_: heuristics.tiling.MatrixTiling(*sizes))
    assert check_against_litert(block(dtype, "CONV_2D", kernel), "triton") == ["triton.convolution"]


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_triton_depthwise(dtype, monkeypatch):
    monkeypatch.setattr(
        heuristics.convolution, "_depthwise_tiling", lambda *_: heuristics.convolution.DepthwiseTiling(512, 7)
    )
    assert check_against_litert(block(dtype, "DEPTHWISE_CONV_2D", 3), "triton") == ["triton.depthwise"]
