"""The passes that pad odd channels, and that join the layers of a split tensor."""

from unittest import mock

import pytest

from tflite_gpu_ops.backends.placement import Placement
from tflite_gpu_ops.ir.operations import Convolution
from tflite_gpu_ops.runtime.model import runner_of

from .support.litert import check_against_litert
from .support.networks import SAME, blaze_block
from .support.one_launch import load_as_on_hopper
from .support.sketch import Sketch


def depthwise(s, x, size, stride=1):
    images, height, width, channels = s.shapes[x]
    options = SAME | {"strideH": stride, "strideW": stride, "depthMultiplier": 1}
    y = s.filtered("DEPTHWISE_CONV_2D", x, (1, size, size, channels), 3, **options)
    return s.shaped(y, (images, -(-height // stride), -(-width // stride), channels))


def gated(s, x):
    gate = s.convolution(s.convolution(s.reduce("MEAN", x, [1, 2]), 3, 1), s.shapes[x][3], 1)
    return s.binary("MUL", x, s.unary("LOGISTIC", gate))


def partial_residual(s, x):
    """ReXNet's."""
    y, channels = s.convolution(x, s.shapes[x][3] + 11, 1), s.shapes[x][3]
    return s.concatenate([s.binary("ADD", s.slice(y, 3, 0, channels), x), s.slice(y, 3, channels, 11)], 3)


def pooled(s, x, name):
    return s.operator_on(name, [x], filterHeight=2, filterWidth=3, **SAME)


def resized(s, x, name):
    return s.operator_on(name, [x, s.integers(5, 7)], (1, 5, 7, s.shapes[x][3]))


def with_shortcut(s, x):
    channels = s.shapes[x][3]
    return s.shaped(blaze_block(s, x, channels, channels + 3), (*s.shapes[x][:3], channels + 3))


# What lies between two dense layers, the first with 27 filters, and the channels that each dense layer then has.
MIDDLES = {
    "depthwise": (lambda s, x: s.binary("ADD", x, s.silu(depthwise(s, x, 3))), [32]),
    "gate": (gated, [32, 3, 32]),
    "pools": (lambda s, x: pooled(s, pooled(s, x, "MAX_POOL_2D"), "AVERAGE_POOL_2D"), [32]),
    "resizes": (lambda s, x: resized(s, resized(s, x, "RESIZE_BILINEAR"), "RESIZE_NEAREST_NEIGHBOR"), [32]),
    "constants": (lambda s, x: s.binary("MUL", s.binary("SUB", s.weights(()), x), s.weights((27,))), [32]),
    "by pixel": (lambda s, x: s.binary("MUL", x, s.convolution(x, 1, 1)), [32, 1]),
    "rows": (lambda s, x: s.pad("PAD", s.concatenate([x, s.silu(x)], 1), [[0, 0], [1, 0], [0, 2], [0, 0]]), [32]),
    "partial residual": (partial_residual, [32, 48]),
    "overhanging slice": (lambda s, x: s.slice(x, 3, 14, 13), [32]),
    "reduced channels": (lambda s, x: s.binary("SUB", x, s.reduce("REDUCE_MAX", x, [3])), [27]),
    "softmax": (lambda s, x: s.unary("SOFTMAX", x, beta=1.0), [27]),
    "reversed channels": (lambda s, x: s.operator_on("REVERSE_V2", [x, s.integers([3])]), [27]),
    "padded channels": (lambda s, x: s.pad("PAD", x, [[0, 0]] * 3 + [[1, 2]]), [27]),
}


def between_dense_layers(middle, dtype, seed=0):
    s = Sketch(seed, dtype)
    return s.finish(s.convolution(middle(s, s.convolution(s.input((1, 4, 6, 8)), 27, 1)), 5, 1))


def layers_in_plain_torch(content):
    """Checks the graph that the CUDA kernels would get if they took no blocks, and gives its layers."""

    def supports(_, problem):
        return "cuda" if isinstance(problem.operation, Convolution) and not problem.slots else None

    with mock.patch.object(Placement, "supports", supports):
        check_against_litert(content, "reference")
        nodes = runner_of(load_as_on_hopper(content)).declared_program.graph.nodes
    return [node.operation for node in nodes if isinstance(node.operation, Convolution)]


@pytest.mark.parametrize("name", MIDDLES)
def test_padding(name):
    middle, channels = MIDDLES[name]
    layers = layers_in_plain_torch(between_dense_layers(middle, "int8"))
    assert [op.window.out_channels for op in layers if op.groups == 1] == [*channels, 5]


@pytest.mark.plain_torch
@pytest.mark.parametrize(
    ("middle", "dtype", "kernel"), [(gated, "int8", "excite"), (with_shortcut, "uint8", "convolution")]
)
def test_padded_layers_on_their_kernels(middle, dtype, kernel):
    assert f"cuda.{kernel}" in check_against_litert(between_dense_layers(middle, dtype), "cuda")


def split(dtype, make_layer, starts=(0, 6, 12), seed=0):
    s = Sketch(seed, dtype)
    x = s.input((1, 7, 8, 18))
    return s.finish(s.concatenate([make_layer(s, s.slice(x, 3, start, 6), at) for at, start in enumerate(starts)], 3))


def pointwise(s, x, number):
    return s.convolution(x, 4 + number, 1)


def mixed_depthwise(s, x, number):
    return depthwise(s, x, (2, 5, 7)[number], 2)


@pytest.mark.parametrize(("make_layer", "kernel"), [(pointwise, "convolution"), (mixed_depthwise, "depthwise_lines")])
def test_the_layers_of_a_split_tensor_become_one(make_layer, kernel):
    assert check_against_litert(split("int8", make_layer), "cuda") == [f"cuda.{kernel}"]


def test_slices_out_of_order_stay_apart():
    assert len(layers_in_plain_torch(split("int8", pointwise, (0, 12, 6)))) == 3
