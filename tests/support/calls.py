"""One call of each operator and kernel, with its answer from torch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from tflite_gpu_ops import ops

from .operators import random


class Call(NamedTuple):
    function: Callable
    make_arguments: Callable  # for a batch size
    in_torch: Callable


def _layers(batch, weight_dtype=torch.float32):
    return [x for k in (20, 33) for x in (random(batch, k), random(9, k, dtype=weight_dtype), random(9))]


def _two_linears(x0, w0, b0, x1, w1, b1):
    return functional.linear(x0, w0, b0) + functional.linear(x1, w1, b1)


def _convolution(weight_shape, algorithm, **options):
    channels = weight_shape[1] * options.get("groups", 1)
    return Call(
        functools.partial(ops.conv2d, **options, algorithm=algorithm, activation="relu"),
        lambda batch: [random(batch, channels, 6, 7), random(*weight_shape), random(weight_shape[0])],
        lambda *arguments: functional.conv2d(*arguments, **options).relu(),
    )


def _gemm(x, weight, bias):
    """A multiplier of 1/2 and a shift of 1 make a factor of 1."""
    zero_points = {"x_zero_point": 3, "weight_zero_point": -2, "out_zero_point": 5}
    return ops.quantized_gemm(x, weight, bias, **zero_points, multiplier=2**30, shift=1, out_dtype=torch.int16)


CALLS = {
    "fc_fc_add": Call(lambda *tensors: ops.fc_fc_add(*tensors), _layers, _two_linears),
    "fc_fc_add_int8": Call(
        lambda x0, w0, b0, x1, w1, b1: ops.fc_fc_add_int8(x0, w0, 0.5, 1, b0, x1, w1, 0.25, -3, b1),
        functools.partial(_layers, weight_dtype=torch.int8),
        lambda x0, w0, b0, x1, w1, b1: _two_linears(x0, (w0 - 1) * 0.5, b0, x1, (w1 + 3) * 0.25, b1),
    ),
    "cat": Call(
        lambda *tensors: ops.cat(tensors, 1),
        lambda batch: [random(batch, 1 + n % 3, 2, 3).to(memory_format=torch.channels_last) for n in range(18)],
        lambda *tensors: torch.cat(tensors, 1),
    ),
    "softmax": Call(lambda x: ops.softmax(x, 1), lambda batch: [random(batch, 21, 5)], lambda x: x.softmax(1)),
    "split softmax": Call(lambda x: ops.softmax(x), lambda batch: [random(batch, 33000)], lambda x: x.softmax(1)),
    "generic": _convolution((4, 3, 3, 2), "generic", stride=2, padding=1),
    "depthwise": _convolution((4, 1, 3, 3), "auto", groups=4, padding="same"),
    "constants": _convolution((4, 3, 2, 2), "constants"),
    "winograd": _convolution((4, 3, 3, 3), "winograd"),
    "bmm": Call(lambda a, b: ops.bmm(a, b), lambda batch: [random(batch, 5, 7), random(batch, 7, 3)], torch.bmm),
    "quantized_gemm": Call(
        _gemm,
        lambda batch: [random(batch, 9, dtype=torch.int8), random(6, 9, dtype=torch.int8), random(6).mul(99).int()],
        lambda x, weight, bias: (functional.linear(x - 3, weight + 2, bias) + 5).clamp(-(2**15), 2**15 - 1),
    ),
}
