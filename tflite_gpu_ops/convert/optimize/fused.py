"""What a rewritten graph calls. Each reads its layers' tensors at the call, and gives way to torch where it must."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from ... import ops
from ...ops.arguments import FLOATS, is_channels_last
from ...ops.convolution import Settings, convolve, settings_for
from ...ops.packing import packed
from ...ops.weight_cache import Shortcut, derived, shortcut

Tensor = torch.Tensor
ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "relu6": functional.relu6,
    "relu_n1_to_1": functional.hardtanh,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def _are_served(inputs: Sequence[Tensor], weights: Sequence[Tensor | None] = ()) -> bool:
    """Our operators take dense tensors, have no gradient, and do not follow autocast."""
    for x in inputs:
        if x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_meta:
            return False
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (*inputs, *weights)):
        return False
    return not torch.is_autocast_enabled("cuda" if inputs[0].is_cuda else inputs[0].device.type)


def tensors_of(layer: torch.nn.Module, held: dict, first: str, second: str) -> list:
    """`getattr` for both names, but several times as fast where `held` has them."""
    if first in held and second in held:
        return [held[first], held[second]]
    return [getattr(layer, first), getattr(layer, second)]


class Conv2d:
    def __init__(self, conv: Any, norm: Any, activation: str | None) -> None:
        self.conv = conv
        self.norm = norm
        self.activation = activation
        self._settings = self._settings_now()
        self._shortcut: weakref.ref[Shortcut] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        sources = self._sources()
        epsilon = self._epsilon()
        if not torch.compiler.is_dynamo_compiling() and self._shortcut and (known := self._shortcut()):
            known_epsilon, arguments = known.value
            if epsilon == known_epsilon and known.holds(x, sources):
                return convolve(x, *arguments)
        if not (self._can_fold(sources) and (self.norm is None or x.dim() == 4) and _are_served([x], sources)):
            y = type(self.conv).forward(self.conv, x)
            return ACTIVATIONS[self.activation](y if self.norm is None else type(self.norm).forward(self.norm, y))
        settings = self._settings_now() if isinstance(self.conv.padding, str) else self._settings
        kept = self._kept_weights(sources, settings)
        weight, bias, winograd_filters = kept or (*folded(sources, epsilon), None)
        arguments = weight, bias, settings, winograd_filters, is_channels_last(sources[0])
        if kept:
            self._shortcut = shortcut(self, x, sources, (epsilon, arguments))
        return convolve(x, *arguments)

    def refresh(self) -> None:
        """Fold the weights again now, if they have changed."""
        if self._can_fold(sources := self._sources()):
            self._kept_weights(sources, self._settings_now())

    def _sources(self) -> list:
        sources = tensors_of(self.conv, self.conv._parameters, "weight", "bias")
        if (norm := self.norm) is not None:
            sources += tensors_of(norm, norm._buffers, "running_mean", "running_var")
            sources += tensors_of(norm, norm._parameters, "weight", "bias")
        return sources

    def _epsilon(self) -> float:
        return 0.0 if self.norm is None else self.norm.eps

    def _can_fold(self, sources: list) -> bool:
        if self.norm is not None and (sources[2] is None or sources[2].shape[0] != sources[0].shape[0]):
            return False
        return sources[0].dtype in FLOATS

    def _kept_weights(self, sources: list, settings: Settings) -> tuple[Tensor, Tensor | None, Tensor | None] | None:
        if torch.compiler.is_compiling():
            return None
        # With no activation, all the uses of these layers share one copy.
        settings = Settings(settings.stride, settings.pads, settings.dilation, settings.groups, None, "auto")
        return derived(self.norm or self.conv, _packed, sources, self._epsilon(), settings)

    def _settings_now(self) -> Settings:
        conv = self.conv
        return settings_for(conv.weight, conv.stride, conv.padding, conv.dilation, conv.groups, self.activation, "auto")


def folded(sources: Sequence[Any], epsilon: float) -> tuple[Tensor, Tensor | None]:
    """A convolution's weight and bias, with the mean, variance, weight and bias of the norm after it, if any."""
    weight, bias, *statistics = sources
    if not statistics:
        return weight, bias
    mean, variance, gain, offset = statistics
    scale = (variance.double() + epsilon).rsqrt() * (1 if gain is None else gain)
    shift = ((0 if bias is None else bias) - mean.double()) * scale + (0 if offset is None else offset)
    return (weight * scale.view(-1, 1, 1, 1)).to(weight.dtype), shift.to(weight.dtype)


def _packed(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    *sources, epsilon, settings = arguments
    weight, bias = folded(sources, epsilon)
    weight, winograd_filters = packed(weight, settings)
    return weight, None if bias is None else bias.clone(), winograd_filters


@dataclass(eq=False)
class TwoLinears:
    first: torch.nn.Linear
    second: torch.nn.Linear
    activation: str | None

    def __call__(self, x0: Tensor, x1: Tensor) -> Tensor:
        first = x0, *tensors_of(self.first, self.first._parameters, "weight", "bias")
        second = x1, *tensors_of(self.second, self.second._parameters, "weight", "bias")
        fit = x0.shape[:-1] == x1.shape[:-1] and first[1].shape[0] == second[1].shape[0]
        if fit and x0.dtype == x1.dtype and x0.dtype in FLOATS and _are_served([x0, x1], first + second):
            return ops.fc_fc_add(*first, *second, activation=self.activation)
        return ACTIVATIONS[self.activation](functional.linear(*first) + functional.linear(*second))


@dataclass(eq=False)
class Softmax:
    dim: int
    activation: str | None

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype in FLOATS and _are_served([x]):
            return ops.softmax(x, self.dim, activation=self.activation)
        return ACTIVATIONS[self.activation](x.softmax(self.dim))


@dataclass(eq=False)
class Cat:
    dim: int

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        if all(x.dtype == tensors[0].dtype for x in tensors) and _are_served(tensors):
            return ops.cat(tensors, self.dim)
        return torch.cat(list(tensors), self.dim)
