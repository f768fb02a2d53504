"""The shapes that operators are timed on, and the same work in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from measure import DEVICE
from torch.nn import functional

import tflite_gpu_ops as tgo


@dataclass(frozen=True)
class Case:
    label: str
    inputs: list[torch.Tensor]
    ours: Callable[..., torch.Tensor]
    theirs: Callable[..., torch.Tensor]
    products: int = 0  # multiply-adds
    matrices: tuple[tuple[int, int, int], ...] = ()  # M, N and K, where the work is plain matrix products


def checked(case: Case, result: torch.Tensor) -> torch.Tensor:
    want = case.theirs(*case.inputs)
    tolerance = 4e-3 * want.abs().max().item() if want.is_floating_point() else 0
    torch.testing.assert_close(result, want, rtol=0, atol=tolerance, msg=lambda text: f"{case.label}: {text}")
    return result


def floats(*shape: int, dtype: torch.dtype = torch.float16, scale: float = 1) -> torch.Tensor:
    return torch.empty(shape, device=DEVICE, dtype=dtype).normal_(std=scale)


def int8s(*shape: int) -> torch.Tensor:
    return torch.randint(-127, 128, shape, device=DEVICE, dtype=torch.int8)


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def fc_fc_add(batch: int, width: int, int8: bool = False) -> Case:
    """With int8 weights, torch gets the same values in float16."""
    scale, label = 2**-12, f"batch {batch}, width {width}" + ", int8" * int8
    (x0, x1), (b0, b1) = ((floats(*shape), floats(*shape)) for shape in ((batch, width), (width,)))
    q0, q1 = int8s(width, width), int8s(width, width)
    w0, w1 = q0.half() * scale, q1.half() * scale

    def ours(x0: torch.Tensor, x1: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        if int8:
            return tgo.ops.fc_fc_add_int8(x0, first, scale, 0, b0, x1, second, scale, 0, b1)
        return tgo.ops.fc_fc_add(x0, first, b0, x1, second, b1)

    def theirs(x0: torch.Tensor, x1: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return functional.linear(x0, w0, b0) + functional.linear(x1, w1, b1)

    inputs = [x0, x1, *((q0, q1) if int8 else (w0, w1))]
    return Case(label, inputs, ours, theirs, 2 * batch * width**2, ((batch, width, width),) * 2)


def softmax(*shape: int, dim: int = -1) -> Case:
    label = "x".join(map(str, shape)) + f", dim {dim}" * (dim != -1)
    return Case(label, [floats(*shape)], partial(tgo.ops.softmax, dim=dim), lambda x: x.softmax(dim))


def concat(batch: int, size: int, *channels: int) -> Case:
    inputs = [channels_last(floats(batch, count, size, size)) for count in channels]
    label = f"{batch}x{size}², {'+'.join(map(str, channels))}"
    return Case(label, inputs, lambda *xs: tgo.ops.cat(xs, 1), lambda *xs: torch.cat(xs, 1))


def quantized_gemm(m: int, n: int, k: int) -> Case:
    """A scale for each channel. torch gets the input's zero point folded into the bias; we fold it at each call."""
    weight, bias = int8s(n, k), int8s(n).int() * 50
    pairs = [tgo.quantize_multiplier((1 + channel / n) / 200 / k**0.5) for channel in range(n)]
    multiplier, shift = (torch.tensor(values, dtype=torch.int32, device=DEVICE) for values in zip(*pairs, strict=True))
    folded, right = (bias + 7 * weight.sum(1)).int(), -shift
    options = {"x_zero_point": -7, "weight_zero_point": 0, "out_zero_point": 3, "out_dtype": torch.int8}

    def theirs(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        high = ((torch._int_mm(x, weight.T) + folded).long() * multiplier + 2**30 >> 31).int()
        return ((high + (1 << right - 1) - (high < 0).int() >> right) + 3).clamp(-128, 127).to(torch.int8)

    ours = partial(tgo.ops.quantized_gemm, bias=bias, multiplier=multiplier, shift=shift, **options)
    return Case(f"{m}x{n}x{k}", [int8s(m, k), weight], ours, theirs, m * n * k, ((m, n, k),))


def convolution(
    batch: int,
    size: int,
    channels: int,
    out_channels: int,
    kernel: int,
    stride: int = 1,
    groups: int = 1,
    dtype: torch.dtype = torch.float16,
) -> Case:
    depth = channels // groups * kernel**2
    weight = channels_last(floats(out_channels, channels // groups, kernel, kernel, dtype=dtype, scale=depth**-0.5))
    inputs = [
        channels_last(floats(batch, channels, size, size, dtype=dtype)),
        weight,
        floats(out_channels, dtype=dtype),
    ]
    options = {"stride": stride, "padding": kernel // 2, "groups": groups}
    label = f"{batch}x{size}², {channels}→{out_channels}, {kernel}x{kernel}"
    return Case(
        label + f", stride {stride}" * (stride > 1) + f", {groups} groups" * (groups > 1),
        inputs,
        partial(tgo.ops.conv2d, **options, activation="relu6"),
        lambda *tensors: functional.relu6(functional.conv2d(*tensors, **options)),
        batch * (size // stride) ** 2 * out_channels * depth,
        ((batch * size**2, out_channels, depth),) * (kernel == stride == groups == 1),
    )


FAMILIES: dict[str, list[Callable[[], Case]]] = {
    "FC+FC+add": [
        partial(fc_fc_add, 1, 1024),
        partial(fc_fc_add, 1, 4096),
        partial(fc_fc_add, 1, 4096, int8=True),
        partial(fc_fc_add, 1, 768),
        partial(fc_fc_add, 1, 2048),
        partial(fc_fc_add, 64, 1024),
    ],
    "softmax": [
        partial(softmax, 1, 1001),
        partial(softmax, 4096, 1001),
        partial(softmax, 64, 32000),
        partial(softmax, 1, 256000),
        partial(softmax, 263169, 21),
        partial(softmax, 32, 12, 128, 128),  # BERT
        partial(softmax, 32, 12, 197, 197),  # ViT
        partial(softmax, 1, 12, 1024, 1024),  # GPT-2
        partial(softmax, 8, 128256),  # Llama's vocabulary
        partial(softmax, 8, 21, 256, 256, dim=1),  # segmentation
    ],
    "concat": [
        partial(concat, 32, 112, 64, 64),
        partial(concat, 32, 112, 3, 5, 7),
        partial(concat, 32, 112, 24, 58, 30, 17),
        partial(concat, 32, 28, 64, 128, 32, 32),  # Inception
        partial(concat, 128, 28, 58, 58),  # ShuffleNet
        partial(concat, 8, 256, 64, 3),  # a decoder that sees the image again
    ],
    "quantized GEMM": [
        partial(quantized_gemm, 4096, 4096, 4096),
        partial(quantized_gemm, 3211264, 96, 16),
        partial(quantized_gemm, 50176, 384, 64),
        partial(quantized_gemm, 4096, 3072, 768),  # BERT
        partial(quantized_gemm, 25088, 128, 512),  # ResNet-50
        partial(quantized_gemm, 256, 1000, 1280),  # MobileNetV2's classifier
    ],
    "convolution": [
        partial(convolution, 32, 224, 3, 32, 3, stride=2),
        partial(convolution, 1, 56, 64, 64, 3),
        partial(convolution, 32, 56, 64, 64, 3),
        partial(convolution, 32, 14, 256, 256, 3),
        partial(convolution, 32, 56, 24, 144, 1),
        partial(convolution, 32, 224, 3, 64, 7, stride=2),  # this and the next three are ResNet's
        partial(convolution, 32, 28, 128, 128, 3),
        partial(convolution, 32, 7, 512, 512, 3),
        partial(convolution, 32, 14, 1024, 256, 1),
        partial(convolution, 32, 56, 144, 144, 3, groups=144),  # MobileNetV2
        partial(convolution, 32, 56, 128, 128, 3, groups=32),  # ResNeXt
    ],
}

# Shapes for which TFLite's rules, or ours, name another algorithm than the generic one.
ALGORITHMS: list[tuple[str, Callable[..., Case]]] = [
    ("winograd", partial(convolution, 1, 56, 64, 64, 3)),
    ("winograd", partial(convolution, 32, 56, 64, 64, 3)),
    ("winograd", partial(convolution, 32, 28, 256, 256, 3)),
    ("winograd", partial(convolution, 1, 28, 512, 512, 3)),
    ("winograd", partial(convolution, 32, 14, 256, 256, 3)),
    ("winograd", partial(convolution, 1, 7, 512, 512, 3)),
    ("winograd", partial(convolution, 32, 7, 512, 512, 3)),
    ("constants", partial(convolution, 32, 224, 3, 8, 3, stride=2)),
    ("constants", partial(convolution, 32, 112, 16, 8, 1)),
    ("simd", partial(convolution, 32, 14, 1024, 256, 1)),
]
