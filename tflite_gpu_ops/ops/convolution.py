"""Convolution, and the batched matrix product, which is a 1x1 convolution with weights for each sample."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..ir.indexing import Shape
from ..ir.operations import DynamicConvolution, Window
from ..selectors import ConvolutionKernel
from .activations import NEGATIVE_SLOPE, activation_epilogue, check_activation
from .arguments import FLOATS, check_tensor, is_channels_last, new_result, with_depth
from .dispatch import CACHED_CALLS, Run, run
from .library import define

Tensor = torch.Tensor
Pair = int | Sequence[int]

_ALGORITHMS = {
    "auto": None,
    "generic": ConvolutionKernel.GENERIC,
    "constants": ConvolutionKernel.CONSTANTS,
    "simd": ConvolutionKernel.SIMD,
    "winograd": ConvolutionKernel.WINOGRAD,
}
_MAX_CONSTANT_CHANNELS, _MAX_CONSTANT_BYTES = 32, 2**16


class Settings(NamedTuple):
    stride: Sequence[int]
    pads: Sequence[int]  # top, bottom, left, right
    dilation: Sequence[int]
    groups: int
    activation: str | None
    algorithm: str
    negative_slope: float = NEGATIVE_SLOPE
    pads_same: bool = False  # TFLite's SAME with a stride, whose pads depend on the image and replace those above


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: Tensor | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """activation(F.conv2d(...) + residual). It is fastest when the tensors are channels-last.

    `algorithm` is "auto", "generic", "constants", "simd" or "winograd". One that cannot serve raises ValueError.
    """
    settings = settings_for(weight, stride, padding, dilation, groups, activation, algorithm, negative_slope)
    return convolve(x, weight, bias, settings, residual=residual)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    """torch.bmm."""
    return _bmm(a, b)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: Settings,
    winograd_filters: Tensor | None = None,
    channels_last_weight: bool | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """For packed weights, whose strides no longer tell the format of the original ones."""
    if x.dim() == 3:
        residual = None if residual is None else residual[None]
        return _conv2d(x[None], weight, bias, winograd_filters, channels_last_weight, *settings, residual)[0]
    return _conv2d(x, weight, bias, winograd_filters, channels_last_weight, *settings, residual)


def settings_for(
    weight: Tensor,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
    activation: str | None,
    algorithm: str,
    negative_slope: float = NEGATIVE_SLOPE,
) -> Settings:
    stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
    if not isinstance(padding, str):
        top, left = _pair("padding", padding)
        pads = top, top, left, left
    elif padding == "valid":
        pads = 0, 0, 0, 0
    elif padding == "same":
        _check_weight(weight)
        down = (weight.shape[2] - 1) * dilation[0]
        across = (weight.shape[3] - 1) * dilation[1]
        pads = down // 2, down - down // 2, across // 2, across - across // 2
    else:
        raise ValueError(f"padding is {padding!r}; it must be numbers, 'valid' or 'same'")
    pads_same = padding == "same" and stride != (1, 1)
    return Settings(stride, pads, dilation, groups, activation, algorithm, negative_slope, pads_same)


def check_settings(weight: Tensor, settings: Settings) -> None:
    _check_weight(weight)
    stride, pads, dilation, groups, activation, algorithm, negative_slope, _ = settings
    if min(*stride, *dilation, groups, *weight.shape) < 1 or min(pads) < 0:
        raise ValueError("stride, dilation, groups and the sizes of weight must be positive, and padding not negative")
    if weight.shape[0] % groups:
        raise ValueError(f"{weight.shape[0]} output channels do not split into {groups} groups")
    check_activation(activation, negative_slope)
    if algorithm not in _ALGORITHMS:
        raise ValueError(f"algorithm is {algorithm!r}; it must be one of {', '.join(map(repr, _ALGORITHMS))}")
    if need := unmet_need(algorithm, weight, settings):
        raise ValueError(f"algorithm={algorithm!r} needs one group, {need}")


def unmet_need(algorithm: str, weight: Tensor, settings: Settings) -> str | None:
    is_dense, kernel = settings.groups == max(settings.stride) == 1, weight.shape[2:]
    if algorithm == "winograd" and not (is_dense and kernel == (3, 3) and max(settings.dilation) == 1):
        return "a 3x3 kernel, and a stride and dilation of 1"
    if algorithm == "simd" and not (is_dense and kernel == (1, 1) and max(settings.pads) == 0):
        return "a 1x1 kernel, a stride of 1 and no padding"
    if algorithm == "constants" and (
        settings.groups > 1
        or weight.shape[0] > _MAX_CONSTANT_CHANNELS
        or weight.numel() * weight.element_size() > _MAX_CONSTANT_BYTES
    ):
        return f"at most {_MAX_CONSTANT_CHANNELS} output channels and {_MAX_CONSTANT_BYTES} bytes of weights"
    return None


def _check_weight(weight: Tensor) -> None:
    check_tensor("weight", weight, FLOATS, weight.device, ("out", "in / groups", "height", "width"))


def _pair(name: str, value: Pair) -> tuple[int, int]:
    if type(value) is int:
        return value, value
    values = value if isinstance(value, Sequence) else [value]
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be one number or two, got {value}")
    return values[0], values[-1]


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, filters: Tensor | None, channels_last: bool | None, *rest: Any
) -> Tensor:
    *fields, residual = rest
    stride, pads, dilation, groups, *_ = settings = Settings._make(fields)
    check_settings(weight, settings)
    check_tensor("x", x, FLOATS, x.device, ("batch", weight.shape[1] * groups, "height", "width"))
    check_tensor("weight", weight, (x.dtype,), x.device)
    check_tensor("bias", bias, (x.dtype,), x.device, weight.shape[:1])
    check_tensor("winograd_filters", filters, (torch.float32,), x.device, (36, *weight.shape[:2]))
    sizes = []
    for axis in 0, 1:
        room = x.shape[2 + axis] + sum(pads[2 * axis : 2 * axis + 2]) - (weight.shape[2 + axis] - 1) * dilation[axis]
        if room < 1 or x.shape[2 + axis] == 0:
            raise ValueError(f"the kernel {list(weight.shape[2:])} does not fit the image {list(x.shape[2:])}")
        sizes.append((room - 1) // stride[axis] + 1)
    channels_last = is_channels_last(x) or (is_channels_last(weight) if channels_last is None else channels_last)
    shape = x.shape[0], weight.shape[0], *sizes
    check_tensor("residual", residual, (x.dtype,), x.device, shape)
    return new_result(x, shape, channels_last)


def _fill(
    y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, filters: Tensor | None, _: bool | None, *rest: Any
) -> Run:
    *fields, residual = rest
    settings = Settings._make(tuple(value) if isinstance(value, list) else value for value in fields)
    kernel, (stored, strides) = weight.shape[2:], _in_memory_order(weight.permute(0, 2, 3, 1))
    present = [each is not None for each in (bias, filters, residual)]
    operation = _convolution(x.shape[1:], y.shape[1:], kernel, strides, settings, *present)
    residual = None if residual is None else residual.permute(0, 2, 3, 1)
    pixels = y.permute(0, 2, 3, 1)
    result = pixels if pixels.is_contiguous() else pixels.new_empty(pixels.shape)
    done = run(operation, [x.permute(0, 2, 3, 1)], [stored, bias, filters], result, residual)
    if result is not pixels:
        pixels.copy_(result)
    return done


def _in_memory_order(weight: Tensor) -> tuple[Tensor, Shape]:
    """OHWI weights as a contiguous tensor, and their strides in it. OIHW and HWIO memory is not copied here."""
    if not weight.is_contiguous():
        for order in (0, 3, 1, 2), (1, 2, 3, 0):
            if (stored := weight.permute(order)).is_contiguous():
                return stored, weight.stride()
        weight = weight.contiguous()
    return weight, weight.stride()


@functools.lru_cache(CACHED_CALLS)
def _convolution(
    source: Shape,
    result: Shape,
    kernel: Shape,
    strides: Shape,
    settings: Settings,
    has_bias: bool,
    has_filters: bool,
    has_residual: bool,
) -> DynamicConvolution:
    sizes = *source[1:], source[0], *result[1:], result[0], *kernel
    pads = settings.pads[::2]
    if settings.pads_same:
        axes = zip(source[1:], result[1:], kernel, settings.stride, settings.dilation, strict=True)
        pads = [max((out - 1) * step + (taps - 1) * gap + 1 - size, 0) // 2 for size, out, taps, step, gap in axes]
    return DynamicConvolution(
        Window(1, *sizes, *settings.stride, *settings.dilation, *pads),
        settings.groups,
        strides,
        activation_epilogue(settings.activation, settings.negative_slope, has_residual),
        has_bias,
        algorithm=_ALGORITHMS[settings.algorithm],
        has_winograd_filters=has_filters,
    )


def _allocate_bmm(a: Tensor, b: Tensor) -> Tensor:
    check_tensor("a", a, FLOATS, a.device, ("batch", "M", "K"))
    check_tensor("b", b, (a.dtype,), a.device, (a.shape[0], a.shape[2], "N"))
    return a.new_empty((*a.shape[:2], b.shape[2]))


def _fill_bmm(y: Tensor, a: Tensor, b: Tensor) -> Run:
    a, transposed = with_depth(a), with_depth(b.mT)
    is_ohwi = transposed.is_contiguous()
    return run(
        _batched_product(*y.shape[1:], a.shape[2], is_ohwi), [a, transposed if is_ohwi else transposed.mT], [], y
    )


@functools.lru_cache(CACHED_CALLS)
def _batched_product(rows: int, columns: int, depth: int, is_ohwi: bool) -> DynamicConvolution:
    strides = (depth, 0, 0, 1) if is_ohwi else (1, 0, 0, columns)
    window = Window(1, 1, rows, depth, 1, rows, columns)
    return DynamicConvolution(window, 1, strides, activation_epilogue(), has_bias=False)


_conv2d = define(
    "conv2d(Tensor x, Tensor weight, Tensor? bias, Tensor? winograd_filters, bool? channels_last_weight, "
    "SymInt[2] stride, SymInt[4] pads, SymInt[2] dilation, SymInt groups, str? activation, str algorithm, "
    "float negative_slope=0.01, bool pads_same=False, Tensor? residual=None) -> Tensor",
    _allocate,
    _fill,
)
_bmm = define("bmm(Tensor a, Tensor b) -> Tensor", _allocate_bmm, _fill_bmm)
