"""Frozen modules around the operators. Each copies its weights into buffers, and follows any change to those."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from . import ops
from .ir.rounding import split
from .ops.activations import NEGATIVE_SLOPE, check_activation
from .ops.arguments import FLOATS, check_range, check_tensor, is_channels_last
from .ops.convolution import Pair, Settings, check_settings, convolve, settings_for
from .ops.dispatch import choice
from .ops.gemm import BYTES
from .ops.packing import in_kernel_order, may_use_winograd, packed
from .ops.weight_cache import declare_weights, derived

Tensor = torch.Tensor

FORMAT_VERSION = 1
_STORED_DERIVED_BUFFERS = "winograd_filters", "int8_bias", "uint8_bias"  # the first release's pickles hold these
_CONVOLUTION_OPTIONS = "stride", "padding", "dilation", "groups", "activation", "algorithm", "negative_slope"


class _Frozen(torch.nn.Module):
    """State dicts hold the weights in torch's own shapes. What is derived from them is made again when they change."""

    _version = FORMAT_VERSION
    _number_buffers: tuple[str, ...] = ()  # the buffers that a kernel takes as numbers

    def __init__(self, **tensors: Tensor | None) -> None:
        super().__init__()
        self.format_version = FORMAT_VERSION
        with torch.inference_mode(False):  # an inference tensor has no version by which to see a change
            for name, x in tensors.items():
                self.register_buffer(
                    name, None if x is None else x.detach().clone(memory_format=torch.contiguous_format)
                )

    def _pack(self) -> None:
        """Derive what `forward` needs now, since a first call may be compiled or captured."""

    def _refresh(self) -> None:
        self._pack()
        declare_weights(self._buffers.values())

    def _tensors(self, *names: str) -> list:
        """`getattr` for each name, but several times as fast while all are buffers."""
        if is_dynamo_compiling():
            return [getattr(self, name) for name in names]
        buffers = self._buffers
        tensors = [buffers[name] if name in buffers else getattr(self, name) for name in names]
        if choice.get().backend == "opencl":
            declare_weights(tensors)
        return tensors

    def _read(self, read: Callable[..., tuple], first: Tensor, *others: Tensor | None) -> None:
        """Set the attributes that `read` makes of buffers. A compiler cannot read those, and takes the last ones."""
        if not (torch.compiler.is_compiling() or first.is_meta):
            vars(self).update(derived(self, read, (first, *others)) or read(first, *others))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
        self._refresh()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._refresh()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._number_buffers:
            self._pack()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in _STORED_DERIVED_BUFFERS:
            if name in self._buffers:
                delattr(self, name)
        declare_weights(self._buffers.values())


class FCFCAdd(_Frozen):
    """`ops.fc_fc_add`, or `ops.fc_fc_add_int8` if the weights are int8 and come with their scales."""

    w0: Tensor
    b0: Tensor | None
    w1: Tensor
    b1: Tensor | None
    quantization: Tensor | None  # int64 [2, 2], which casts leave alone: the bits of the scales, and the zero points
    scales: list[float]
    zero_points: list[int]
    negative_slope = NEGATIVE_SLOPE  # for pickles that lack one
    _number_buffers = ("quantization",)

    def __init__(
        self,
        w0: Tensor,
        b0: Tensor | None,
        w1: Tensor,
        b1: Tensor | None,
        *,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
        scales: tuple[float, float] | None = None,
        zero_points: tuple[int, int] = (0, 0),
    ) -> None:
        check_activation(activation, negative_slope)
        check_tensor("w0", w0, (torch.int8,) if scales else FLOATS, w0.device, ("out", "in"))
        check_tensor("w1", w1, (w0.dtype,), w0.device, (w0.shape[0], "in"))
        numbers = None if scales is None else [np.array(scales, np.float64).view(np.int64).tolist(), zero_points]
        quantization = None if numbers is None else torch.tensor(numbers, device=w0.device)
        super().__init__(w0=w0, b0=b0, w1=w1, b1=b1, quantization=quantization)
        self.activation = activation
        self.negative_slope = negative_slope
        self._refresh()

    @classmethod
    def from_torch(
        cls,
        first: torch.nn.Linear,
        second: torch.nn.Linear,
        *,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
        int8: bool = False,
    ) -> Self:
        """With `int8`, each matrix is rounded to 255 levels."""
        if not int8:
            return cls(
                first.weight,
                first.bias,
                second.weight,
                second.bias,
                activation=activation,
                negative_slope=negative_slope,
            )
        (w0, scale0), (w1, scale1) = (_symmetric_int8(layer.weight.flatten()[None]) for layer in (first, second))
        w0, w1 = w0.view(first.weight.shape), w1.view(second.weight.shape)
        return cls(
            w0,
            first.bias,
            w1,
            second.bias,
            activation=activation,
            negative_slope=negative_slope,
            scales=(scale0.item(), scale1.item()),
        )

    def _pack(self) -> None:
        if self.quantization is not None:
            self._read(_scales, self.quantization)

    @property
    def in1_features(self) -> int:
        return self.w0.shape[1]

    @property
    def in2_features(self) -> int:
        return self.w1.shape[1]

    @property
    def out_features(self) -> int:
        return self.w0.shape[0]

    def extra_repr(self) -> str:
        """As that of torch.nn.Bilinear, which has two inputs too."""
        shown = _shown(self, "in1_features", "in2_features", "out_features")
        shown.append(f"bias={self.b0 is not None or self.b1 is not None}")
        if self.quantization is not None:
            shown.append("int8=True")
        return ", ".join(shown + _shown(self, activation=None, negative_slope=NEGATIVE_SLOPE))

    def forward(self, x0: Tensor, x1: Tensor) -> Tensor:
        w0, b0, w1, b1, quantization = self._tensors("w0", "b0", "w1", "b1", "quantization")
        activation, slope = self.activation, self.negative_slope
        if quantization is None:
            return ops.fc_fc_add(x0, w0, b0, x1, w1, b1, activation=activation, negative_slope=slope)
        self._read(_scales, quantization)
        first = x0, w0, self.scales[0], self.zero_points[0], b0
        second = x1, w1, self.scales[1], self.zero_points[1], b1
        return ops.fc_fc_add_int8(*first, *second, activation=activation, negative_slope=slope)


class Conv2d(_Frozen):
    """`ops.conv2d`. Packing changes the strides of `weight`, and adds Winograd's filters where they may be used."""

    weight: Tensor
    bias: Tensor | None
    stride: Pair
    padding: Pair | str
    dilation: Pair
    groups: int
    activation: str | None
    algorithm: str
    negative_slope: float
    settings: Settings  # the same, as the operator takes them
    padding_mode = "zeros"
    transposed = False
    output_padding = 0, 0

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        *,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
        algorithm: str = "auto",
    ) -> None:
        super().__init__(weight=weight, bias=bias)
        self._configure(stride, padding, dilation, groups, activation, algorithm, negative_slope)
        check_tensor("bias", bias, (weight.dtype,), weight.device, weight.shape[:1])
        self.channels_last_weight = is_channels_last(weight)
        self._refresh()

    @classmethod
    def from_torch(
        cls,
        conv: torch.nn.Conv2d,
        *,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
        algorithm: str = "auto",
    ) -> Self:
        if conv.padding_mode != "zeros":
            raise ValueError(f"padding_mode is {conv.padding_mode!r}; only 'zeros' is supported")
        geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        return cls(
            conv.weight, conv.bias, *geometry, activation=activation, negative_slope=negative_slope, algorithm=algorithm
        )

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return self.weight.shape[0]

    @property
    def kernel_size(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[2:])

    def extra_repr(self) -> str:
        shown = [str(self.in_channels), str(self.out_channels)]
        shown += _shown(self, "kernel_size", "stride", padding=(0, 0), dilation=(1, 1), groups=1)
        if self.bias is None:
            shown.append("bias=False")
        return ", ".join(shown + _shown(self, activation=None, negative_slope=NEGATIVE_SLOPE, algorithm="auto"))

    def _configure(self, stride: Pair, padding: Pair | str, *others: Any) -> None:
        """Takes the values of `_CONVOLUTION_OPTIONS`, and changes nothing if one is wrong."""
        settings = settings_for(self.weight, stride, padding, *others)
        check_settings(self.weight, settings)
        self._adopt(settings, padding)

    def _adopt(self, settings: Settings, padding: Pair | str) -> None:
        options = {name: getattr(settings, name) for name in _CONVOLUTION_OPTIONS if name != "padding"}
        padding = padding if isinstance(padding, str) else settings.pads[::2]
        vars(self).update(options, padding=padding, settings=settings)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CONVOLUTION_OPTIONS:
            self._configure(*(value if each == name else getattr(self, each) for each in _CONVOLUTION_OPTIONS))
        elif name in ("padding_mode", "transposed", "output_padding") and value != getattr(self, name):
            raise ValueError(f"{name} is {value!r}; only {getattr(self, name)!r} is supported")
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "stride" not in state:  # the first release's pickles have only the settings
            settings = Settings._make(tuple(x) if isinstance(x, list) else x for x in self.settings)
            self._adopt(settings, settings.pads[::2] if settings.pads[::2] == settings.pads[1::2] else "same")

    def _pack(self) -> None:
        if not isinstance(self.weight, torch.nn.Parameter):
            self.weight = in_kernel_order(self.weight, self.settings.groups)
        self._packed(self.weight)

    def _packed(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """Without filters the operator makes its own. It must see a weight that needs a gradient, to refuse it."""
        if may_use_winograd(weight, self.settings) and not (weight.requires_grad and torch.is_grad_enabled()):
            return derived(self, packed, [weight], self.settings) or (weight, None)
        return weight, None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A probe shows whether `fn` changes the memory format, which the results then follow."""
        layout = torch.channels_last if self.channels_last_weight else torch.contiguous_format
        probe = torch.empty(1, 2, 2, 2, device=self.weight.device, memory_format=layout)
        self.channels_last_weight = is_channels_last(fn(probe))
        return super()._apply(fn, recurse)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """A residual is added before the activation."""
        weight, bias = self._tensors("weight", "bias")
        weight, filters = self._packed(weight)
        return convolve(input, weight, bias, self.settings, filters, self.channels_last_weight, residual)


class QuantizedLinear(_Frozen):
    """`ops.quantized_gemm` over the last axis."""

    weight: Tensor
    bias: Tensor | None
    multiplier: Tensor
    shift: Tensor
    zero_points: Tensor  # of x, the weights and the result
    x_zero_point: int
    weight_zero_point: int
    out_zero_point: int
    numbers: list[int | None]  # the multiplier and the shift, where one serves all channels
    _number_buffers = "zero_points", "multiplier", "shift"

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        *,
        x_zero_point: int,
        weight_zero_point: int,
        multiplier: int | Tensor,
        shift: int | Tensor,
        out_zero_point: int,
        out_dtype: torch.dtype,
        clamp: tuple[int, int] | None = None,
    ) -> None:
        check_tensor("weight", weight, BYTES, weight.device, ("N", "K"))
        check_tensor("bias", bias, (torch.int32,), weight.device, weight.shape[:1])
        check_range("weight_zero_point", weight_zero_point, weight.dtype)
        numbers = {"multiplier": multiplier, "shift": shift}
        scaling = {
            name: x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.int32) for name, x in numbers.items()
        }
        zero_points = torch.tensor([x_zero_point, weight_zero_point, out_zero_point], device=weight.device)
        super().__init__(weight=weight, bias=bias, zero_points=zero_points, **scaling)
        self.out_dtype, self.clamp = out_dtype, clamp
        self.to(weight.device)

    @classmethod
    def from_torch(
        cls,
        linear: torch.nn.Linear,
        *,
        x_scale: float,
        x_zero_point: int,
        out_scale: float,
        out_zero_point: int,
        out_dtype: torch.dtype = torch.int8,
        clamp: tuple[int, int] | None = None,
    ) -> Self:
        """Rounds the weights as TFLite's converter does: to symmetric int8, with a scale for each output channel."""
        weight, scales = _symmetric_int8(linear.weight)
        bias = (
            None
            if linear.bias is None
            else (linear.bias / (x_scale * scales)).round().clamp(1 - 2**31, 2**31 - 1).int()
        )
        multiplier, shift = (torch.tensor(x, dtype=torch.int32) for x in split((x_scale * scales / out_scale).tolist()))
        return cls(
            weight,
            bias,
            x_zero_point=x_zero_point,
            weight_zero_point=0,
            multiplier=multiplier,
            shift=shift,
            out_zero_point=out_zero_point,
            out_dtype=out_dtype,
            clamp=clamp,
        )

    def _pack(self) -> None:
        zero_points, *scaling = self._tensors("zero_points", "multiplier", "shift")
        self._read(_scaling, zero_points, *(None if x.dim() else x for x in scaling))

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    def extra_repr(self) -> str:
        shown = [*_shown(self, "in_features", "out_features"), f"bias={self.bias is not None}"]
        return ", ".join(shown + _shown(self, "out_dtype", clamp=None))

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, multiplier, shift = self._tensors("weight", "bias", "multiplier", "shift")
        is_matrix = input.dim() == 2
        if not is_matrix:
            check_tensor("input", input, BYTES, input.device, (*input.shape[:-1], weight.shape[1]))
        self._pack()
        y = ops.quantized_gemm(
            input if is_matrix else input.unsqueeze(0).flatten(0, -2),
            weight,
            bias,
            x_zero_point=self.x_zero_point,
            weight_zero_point=self.weight_zero_point,
            multiplier=multiplier if self.numbers[0] is None else self.numbers[0],
            shift=shift if self.numbers[1] is None else self.numbers[1],
            out_zero_point=self.out_zero_point,
            out_dtype=self.out_dtype,
            clamp=self.clamp,
        )
        return y if is_matrix else y.view(*input.shape[:-1], weight.shape[0])


def _shown(module: torch.nn.Module, *always: str, **defaults: Any) -> list[str]:
    """Attributes as torch prints them. Those that have a default are left out while they hold it."""
    names = *always, *(name for name, default in defaults.items() if getattr(module, name) != default)
    return [f"{name}={getattr(module, name)}" for name in names]


def _scales(quantization: Tensor) -> tuple[tuple[str, Any], ...]:
    bits, zero_points = quantization.tolist()
    return ("scales", np.array(bits, np.int64).view(np.float64).tolist()), ("zero_points", zero_points)


def _scaling(zero_points: Tensor, *scalars: Tensor | None) -> tuple[tuple[str, Any], ...]:
    named = zip(("x_zero_point", "weight_zero_point", "out_zero_point"), zero_points.tolist(), strict=True)
    return *named, ("numbers", [None if x is None else int(x) for x in scalars])


def _symmetric_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows = rows.detach().double()
    scales = rows.abs().amax(1) / 127
    scales = torch.where(scales > 0, scales, 1)
    return (rows / scales[:, None]).round().to(torch.int8), scales
