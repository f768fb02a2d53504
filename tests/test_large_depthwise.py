"""Depthwise layers with large filters or odd channels."""

import pytest

from tflite_gpu_ops.backends import cuda
from tflite_gpu_ops.backends.cuda import depthwise_lines

from .support.generators import Generator, added
from .support.litert import check_against_litert
from .support.networks import SAME


def layer(dtype, channels, kernel, stride=1, dilation=1, then=None):
    g = Generator(channels, dtype)
    x = g.activation((2, 7, 11, channels), 0.05)
    options = SAME | {"strideH": stride, "strideW": stride, "dilationHFactor": dilation, "dilationWFactor": dilation}
    y = g.filtered("DEPTHWISE_CONV_2D", x, (1, *kernel, channels), 3, depthMultiplier=1, **options)
    if then == "concatenation":
        first = g.filtered("CONV_2D", x, (3, 1, 1, channels), **SAME)
        g.subgraph.tensors[first].quantization = g.subgraph.tensors[y].quantization
        y = g.operator("CONCATENATION", [first, y], g.like(y), axis=3)
    return g.done([x], added(g, x, y) if then == "add" else y)


@pytest.mark.parametrize(
    ("arguments", "columns"),
    [
        (("int8", 8, (9, 9), 1, 1, "add"), 7),
        (("uint8", 12, (11, 11), 2), 6),
        (("uint8", 10, (3, 3), 1, 1, "add"), 4),
        (("int8", 7, (2, 21), 1, 1, "concatenation"), 8),
        (("int8", 5, (19, 2), 1, 2, "add"), 1),
    ],
)
def test_cuda(arguments, columns, monkeypatch):
    tuned, tiling = cuda.tuned, depthwise_lines.Tiling(columns)
    monkeypatch.setattr(cuda, "tuned", lambda choice, x: tiling if "lines" in choice.family else tuned(choice, x))
    assert "cuda.depthwise_lines" in check_against_litert(layer(*arguments), "cuda")


@pytest.mark.parametrize("arguments", [("uint8", 3, (9, 6), 2), ("int8", 2, (8, 7), 1, 2, "add")])
def test_triton(arguments):
    assert check_against_litert(layer(*arguments), "triton", samples=1) == ["triton.depthwise"]
