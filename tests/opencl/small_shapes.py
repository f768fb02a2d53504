"""Runs every kernel source on small odd shapes under each vendor's rules, and prints the sources that were built."""

import sys
from dataclasses import replace

import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops import ops
from tflite_gpu_ops.backends.opencl_fallback import kernel
from tflite_gpu_ops.backends.opencl_fallback.device import ByteDot, open_device
from tflite_gpu_ops.backends.printer import Generated

from ..support import generators as make
from ..support import networks
from ..support.calls import CALLS
from ..support.cases import CASES
from ..support.litert import check_against_litert, runtime_for, with_shapes
from ..support.low_bit import blockwise, by_channel
from ..support.operators import exactly, random
from ..support.sketch import Sketch
from ..support.vendors import GPUS
from ..test_every_operator import check
from ..test_low_bit import dense
from ..test_packed_weights import LowBitSketch

MOVING = "CONCATENATION", "PAD", "MIRROR_PAD", "TRANSPOSE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"


def close(function, in_torch, *arguments):
    arguments = [x.cpu() for x in arguments]
    torch.testing.assert_close(function(*arguments).double(), exactly(in_torch, *arguments), rtol=1e-3, atol=1e-2)


def tuned_by_vendor(gpu):
    for content in networks.classifier(0, "uint8", 5, 7), networks.classifier(0, "float32", 5, 12):
        check_against_litert(content, "opencl", samples=2, gpu_info=gpu)
    with tgo.use_backend("opencl", gpu):
        for call in map(CALLS.get, ("fc_fc_add", "fc_fc_add_int8", "winograd", "bmm", "quantized_gemm")):
            close(call.function, call.in_torch, *call.make_arguments(2))
        close(ops.softmax, lambda x: x.softmax(-1), random(2, 301))


def blocks():
    device = open_device(None)
    capacity = device.capacity
    device.capacity = replace(capacity, has_own_local_memory=True, byte_dots=(ByteDot.PLAIN,), local_bytes=2048)
    for shapes in ((5, 7), (8, 48, 8), 1, 1), ((9, 6), (3, 8, 5), 2, 3), ((4, 3), (12, 12, 6), 1, 0):
        content = networks.inverted_residual(make.Generator(0, "uint8"), *shapes, "SAME")
        assert check_against_litert(content, "opencl", samples=2, gpu_info=GPUS["nvidia"]) == ["opencl.block"]
    device.capacity = capacity


def low_bit():
    for make_weights in (lambda g: by_channel(g, (5, 16), 2)), (lambda g: blockwise(g, (3, 64), 4, 32)):
        g = make.Generator(0, "float32")
        content = dense(g, make_weights(g)[0], 9)
        check_against_litert(content, "opencl", None, 1, 1e-5, runtime_for("xnnpack", content), arithmetic="xnnpack")
    for recipe in "static", "weights only":
        s = LowBitSketch(recipe)
        check_against_litert(s.finish(s.convolution(s.input((1, 2, 3, 15)), 9, 3, groups=3)), "opencl", samples=1)


def alike_for_all():
    blocks()
    low_bit()
    with tgo.use_backend("opencl"):
        for call in map(CALLS.get, ("cat", "softmax", "depthwise", "constants")):
            close(call.function, call.in_torch, *call.make_arguments(2))
        close(lambda *x: ops.conv2d(*x, algorithm="simd"), torch.conv2d, random(2, 5, 3, 7), random(35, 5, 1, 1))
        for dim in range(4):
            parts = [random(2, 4, 3, 5).to(memory_format=torch.channels_last)] * 2
            close(lambda *xs, dim=dim: ops.cat(xs, dim), lambda *xs, dim=dim: torch.cat(xs, dim), *parts)
    for dtype in "float32", "int8":
        for generate in make.add, make.max_pool, make.average_pool, make.mean, make.depthwise, make.quantize:
            check_against_litert(with_shapes(generate(make.Generator(1, dtype))), "opencl", samples=2)
        s = Sketch(0, dtype)
        product = s.matmul(s.layer_norm(s.input((2, 5, 19)), [2]), s.input((2, 19, 7)))
        check_against_litert(s.finish(s.binary("MUL", product, s.weights((7,)))), "opencl", samples=2)
        for key in CASES:
            if key[0] in (*MOVING, "MUL", "LOGISTIC", "SOFTMAX") and key[1] == dtype:
                check(key, 1, "reference", "opencl")


if __name__ == "__main__":
    assert "Oclgrind" in open_device(None).name
    real, built = kernel.program_of, set()
    kernel.program_of = lambda device, each: (built.update(each.sources), real(device, each))[1]
    for name in sys.argv[1:]:
        tuned_by_vendor(GPUS[name]) if name in GPUS else alike_for_all()
    print(*(name for name in built if not isinstance(name, Generated)))
