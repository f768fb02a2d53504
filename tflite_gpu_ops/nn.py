"""Frozen modules around the operators. Each copies its weights into buffers, and follows any change to those."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from . import ops
from .ir.rounding import split
from .ops.activations import NEGATIVE_SLOPE, check_activation
from .ops.arguments import FLOATS, check_range, check_tensor, is_channels_last
from .ops.convolution import Pair, check_settings, convolve, settings_for
from .ops.gemm import BYTES
from .ops.packing import in_kernel_order, may_use_winograd, packed
from .ops.weight_cache import derived

Tensor = torch.Tensor

FORMAT_VERSION = 1
_STORED_DERIVED_BUFFERS = "winograd_filters", "int8_bias", "uint8_bias"  # the first release's pickles hold these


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

    def _read(self, read: Callable[..., tuple], first: Tensor, *others: Tensor | None) -> None:
        """Set the attributes that `read` makes of buffers. A compiler cannot read those, and takes the last ones."""
        if not (torch.compiler.is_compiling() or first.is_meta):
            vars(self).update(derived(self, read, (first, *others)) or read(first, *others))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
        self._pack()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._pack()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._number_buffers:
            self._pack()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in _STORED_DERIVED_BUFFERS:
            if name in self._buffers:
                delattr(self, name)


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
        self._pack()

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

    def forward(self, x0: Tensor, x1: Tensor) -> Tensor:
        if self.quantization is None:
            return ops.fc_fc_add(
                x0,
                self.w0,
                self.b0,
                x1,
                self.w1,
                self.b1,
                activation=self.activation,
                negative_slope=self.negative_slope,
            )
        self._pack()
        first = x0, self.w0, self.scales[0], self.zero_points[0], self.b0
        second = x1, self.w1, self.scales[1], self.zero_points[1], self.b1
        return ops.fc_fc_add_int8(*first, *second, activation=self.activation, negative_slope=self.negative_slope)


class Conv2d(_Frozen):
    """`ops.conv2d`. Packing changes the strides of `weight`, and adds Winograd's filters where they may be used."""

    weight: Tensor
    bias: Tensor | None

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
        self.settings = settings_for(weight, stride, padding, dilation, groups, activation, algorithm, negative_slope)
        check_settings(weight, self.settings)
        check_tensor("bias", bias, (weight.dtype,), weight.device, weight.shape[:1])
        self.channels_last_weight = is_channels_last(weight)
        self._pack()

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

    def _pack(self) -> None:
        if not isinstance(self.weight, torch.nn.Parameter):
            self.weight = in_kernel_order(self.weight, self.settings.groups)
        self._packed()

    def _packed(self) -> tuple[Tensor, Tensor | None]:
        """Without filters the operator makes its own. It must see a weight that needs a gradient, to refuse it."""
        weight = self.weight
        if may_use_winograd(weight, self.settings) and not (weight.requires_grad and torch.is_grad_enabled()):
            return derived(self, packed, [weight], self.settings) or (weight, None)
        return weight, None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A probe shows whether `fn` changes the memory format, which the results then follow."""
        layout = torch.channels_last if self.channels_last_weight else torch.contiguous_format
        probe = torch.empty(1, 2, 2, 2, device=self.weight.device, memory_format=layout)
        self.channels_last_weight = is_channels_last(fn(probe))
        return super()._apply(fn, recurse)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, filters = self._packed()
        return convolve(x, weight, self.bias, self.settings, filters, self.channels_last_weight, residual)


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
        self._read(_scaling, self.zero_points, *(None if x.dim() else x for x in (self.multiplier, self.shift)))

    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x, BYTES, x.device, (*x.shape[:-1], self.weight.shape[1]))
        self._pack()
        y = ops.quantized_gemm(
            x.unsqueeze(0).flatten(0, -2),
            self.weight,
            self.bias,
            x_zero_point=self.x_zero_point,
            weight_zero_point=self.weight_zero_point,
            multiplier=self.multiplier if self.numbers[0] is None else self.numbers[0],
            shift=self.shift if self.numbers[1] is None else self.numbers[1],
            out_zero_point=self.out_zero_point,
            out_dtype=self.out_dtype,
            clamp=self.clamp,
        )
        return y.view(*x.shape[:-1], self.weight.shape[0])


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
