"""Convolution."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..ir.indexing import Shape
from ..ir.operations import HWIO, OIHW, DynamicConvolution, Layouts, NchwConvolution, Window
from ..selectors import ConvolutionKernel
from .activations import NEGATIVE_SLOPE, activation_epilogue, check_activation
from .arguments import FLOATS, check_tensor, is_channels_last, new_result
from .call_forms import either, in_lower_precision
from .dispatch import CACHED_CALLS, Run, run, runs_triton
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
_WEIGHT_AXES = "out", "in / groups", "height", "width"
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
    input: Tensor | None = None,
    weight: Tensor | None = None,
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
    x: Tensor | None = None,
) -> Tensor:
    """activation(F.conv2d(...) + residual). It is fastest when the tensors are channels-last.

    `algorithm` is "auto", "generic", "constants", "simd" or "winograd". One that cannot serve raises ValueError.
    `x` is another name for `input`.
    """
    if weight is None:
        raise TypeError("weight is missing")
    settings = settings_for(weight, stride, padding, dilation, groups, activation, algorithm, negative_slope)
    return convolve(either("input", input, "x", x), weight, bias, settings, None, None, residual)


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
        check_tensor("weight", weight, (weight.dtype,), weight.device, _WEIGHT_AXES)
        down = (weight.shape[2] - 1) * dilation[0]
        across = (weight.shape[3] - 1) * dilation[1]
        pads = down // 2, down - down // 2, across // 2, across - across // 2
    else:
        raise ValueError(f"padding is {padding!r}; it must be numbers, 'valid' or 'same'")
    pads_same = padding == "same" and stride != (1, 1)
    return Settings(stride, pads, dilation, groups, activation, algorithm, negative_slope, pads_same)


def check_settings(weight: Tensor, settings: Settings) -> None:
    check_tensor("weight", weight, FLOATS, weight.device, _WEIGHT_AXES)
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


def result_shape(x: Tensor, weight: Tensor, settings: Settings) -> Shape | None:
    """None if the kernel does not fit the image."""
    stride, pads, dilation = settings[:3]
    sizes = []
    for axis in 0, 1:
        room = x.shape[2 + axis] + sum(pads[2 * axis : 2 * axis + 2]) - (weight.shape[2 + axis] - 1) * dilation[axis]
        if room < 1 or x.shape[2 + axis] == 0:
            return None
        sizes.append((room - 1) // stride[axis] + 1)
    return x.shape[0], weight.shape[0], *sizes


def _pair(name: str, value: Pair) -> tuple[int, int]:
    if type(value) is int:
        return value, value
    values = value if isinstance(value, (tuple, Sequence)) else [value]  # the test for a tuple is far quicker
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be one number or two, got {value}")
    return values[0], values[-1]


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, filters: Tensor | None, channels_last: bool | None, *rest: Any
) -> Tensor:
    *fields, residual = rest
    settings = Settings._make(fields)
    check_settings(weight, settings)
    check_tensor("input", x, FLOATS, x.device, ("batch", weight.shape[1] * settings.groups, "height", "width"))
    check_tensor("weight", weight, (x.dtype,), x.device)
    check_tensor("bias", bias, (x.dtype,), x.device, weight.shape[:1])
    check_tensor("winograd_filters", filters, (torch.float32,), x.device, (36, *weight.shape[:2]))
    if (shape := result_shape(x, weight, settings)) is None:
        raise ValueError(f"the kernel {list(weight.shape[2:])} does not fit the image {list(x.shape[2:])}")
    channels_last = is_channels_last(x) or (is_channels_last(weight) if channels_last is None else channels_last)
    check_tensor("residual", residual, FLOATS, x.device, shape)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return new_result(x, shape, dtype, channels_last)


def _fill(
    y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, filters: Tensor | None, _: bool | None, *rest: Any
) -> Run:
    *fields, residual = rest
    settings = Settings._make(fields)
    kernel, (stored, strides) = weight.shape[2:], _in_memory_order(weight.permute(0, 2, 3, 1))
    present = [each is not None for each in (bias, filters, residual)]
    operation = _convolution(x.shape[1:], y.shape[1:], kernel, strides, settings, *present)
    layouts = _layouts(x, y)
    x = x if layouts.input_is_nchw else x.permute(0, 2, 3, 1)
    if not layouts.output_is_nchw:
        y = y.permute(0, 2, 3, 1)
        residual = None if residual is None else residual.permute(0, 2, 3, 1)
    return run(_in_layouts(operation, layouts), [x], [stored, bias, filters], y, residual)


def _layouts(x: Tensor, y: Tensor) -> Layouts:
    """Those in which the kernel takes the images. Without Triton to fall back on, it gets channels-last copies."""
    are_nchw = [each.is_contiguous() and not each.is_contiguous(memory_format=torch.channels_last) for each in (x, y)]
    are_nchw[1] |= are_nchw[0] and y.shape[1] == 1  # one channel lies in either layout
    return Layouts(*are_nchw) if any(are_nchw) and runs_triton(x.device) else Layouts()


@functools.lru_cache(CACHED_CALLS)
def _in_layouts(operation: DynamicConvolution, layouts: Layouts) -> DynamicConvolution | NchwConvolution:
    return operation if layouts == Layouts() else NchwConvolution(operation, layouts)


def _in_memory_order(weight: Tensor) -> tuple[Tensor, Shape]:
    """OHWI weights as a contiguous tensor, and their strides in it. OIHW and HWIO memory is not copied here."""
    if not weight.is_contiguous():
        for order in OIHW, HWIO:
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


def _autocast(
    device_type: str, x: Tensor, weight: Tensor, bias: Tensor | None, filters: Tensor | None, *rest: Any
) -> tuple:
    """The residual keeps its dtype, as the operand of a sum does. Rounded weights need filters of their own."""
    x, rounded, bias = in_lower_precision(device_type, x, weight, bias)
    return x, rounded, bias, filters if rounded is weight else None, *rest


_conv2d = define(
    "conv2d(Tensor x, Tensor weight, Tensor? bias, Tensor? winograd_filters, bool? channels_last_weight, "
    "SymInt[2] stride, SymInt[4] pads, SymInt[2] dilation, SymInt groups, str? activation, str algorithm, "
    "float negative_slope=0.01, bool pads_same=False, Tensor? residual=None) -> Tensor",
    _allocate,
    _fill,
    _autocast,
)
