"""Runs a file's exact integers, and beside them the float operators that autograd follows."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...backends.placement import Placement
from ...errors import ModelError
from ...ir.indexing import Shape
from ...quantization.profiles import PROFILES
from ...runtime.runner import Runner
from ...tensors import upload
from ..layers import ExactLayer, FloatLayer, Layer, Scale, float_layer, split
from ..layers.floats import FloatProduct
from .weights import Choice, bias_step

Tensors = dict[int, torch.Tensor]
_WITH_POLES = "DIV", "L2_NORMALIZATION", "L2_POOL_2D", "LOG", "POW", "RSQRT", "SQRT"


class StraightThrough(torch.autograd.Function):
    """Gives the `values`, and passes their gradients on to the `originals` in their places."""

    @staticmethod
    def forward(context: Any, values: Sequence[torch.Tensor], *originals: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(values)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients


class _Finite(torch.autograd.Function):
    """Rounding can put a value on a pole that floats stay clear of, as a variance of 0 is for RSQRT."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0].nan_to_num(0, 0, 0)


class Network:
    """For inputs of given shapes, on one device."""

    def __init__(self, runner: Runner, choice: Choice, placement: Placement, shapes: tuple[Shape, ...]) -> None:
        layers, tensors = split(runner, shapes)
        self._choice, self._device, self._subgraph = choice, placement.device, runner.subgraph
        profile = PROFILES[runner.options.arithmetic]
        self._layers = []
        for layer in layers:
            changing = [index for index in dict.fromkeys(layer.operator.inputs) if index in choice.sources]
            self._layers.append((layer, layer.inputs, changing, ExactLayer(layer, profile, placement, changing)))
        ExactLayer.load([exact for *_, exact in self._layers])
        ends = *self._subgraph.inputs, *self._subgraph.outputs, *(n for layer in layers for n in layer.outputs)
        self._scales = {index: Scale(tensors[index], self._device) for index in ends}
        stored = {index: tensors[index].data for index in self._subgraph.outputs}
        self._constants = {index: upload(x[None], self._device) for index, x in stored.items() if x is not None}
        last_readers = {index: layer for layer in layers for index in layer.inputs}
        self._spent = {
            layer: [n for n in layer.inputs if last_readers[n] is layer and n not in stored] for layer in layers
        }
        self._floats: dict[Layer, FloatLayer] = {}
        self._bias_ratio = functools.cache(functools.partial(_bias_ratio, choice, self._device))

    def __call__(
        self, raw: Sequence[torch.Tensor], real: Sequence[torch.Tensor], codes: Tensors, weights: Tensors
    ) -> list[torch.Tensor]:
        """The inputs and the trained tensors come both as they are stored, and as real values for autograd."""
        samples = len(raw[0])
        stored = dict(zip(self._subgraph.inputs, raw, strict=True))
        stored |= {index: x.expand(samples, *x.shape[1:]).clone() for index, x in self._constants.items()}
        followed: Tensors = {}  # the tensors that have gradients
        self._follow(self._subgraph.inputs, real, stored, followed)
        for layer, inputs, changing, exact in self._layers:
            operands = [self._choice.operand(index, codes, weights) for index in changing]
            stored.update(zip(layer.outputs, exact([*(stored[n] for n in inputs), *operands]), strict=True))
            is_trained = any(weights[self._choice.sources[index]].requires_grad for index in changing)
            is_followed = is_trained or not followed.keys().isdisjoint(inputs)
            if is_followed and any(self._scales[index].is_real for index in layer.outputs):
                reals = [self._real(index, stored, followed) for index in inputs]
                if layer.operator.name in _WITH_POLES:
                    reals = list(map(_Finite.apply, reals))
                results = self._in_floats(layer, reals, changing, weights)
                self._follow(layer.outputs, results, stored, followed)
            for index in self._spent[layer]:
                del stored[index]
                followed.pop(index, None)
        return [self._real(index, stored, followed) for index in self._subgraph.outputs]

    def _real(self, index: int, stored: Tensors, followed: Tensors) -> torch.Tensor:
        return followed[index] if index in followed else self._scales[index].dequantize(stored[index])

    def _follow(
        self, indices: Sequence[int], results: Sequence[torch.Tensor], stored: Tensors, followed: Tensors
    ) -> None:
        for index, result in zip(indices, results, strict=True):
            scale, q = self._scales[index], stored[index]
            if scale.is_real and result.requires_grad and torch.is_grad_enabled():
                real = scale.dequantize(q) if index in self._subgraph.outputs else scale.roughly_dequantize(q)
                (followed[index],) = StraightThrough.apply([real.detach()], result)

    def _in_floats(
        self, layer: Layer, inputs: list[torch.Tensor], changing: list[int], weights: Mapping[int, torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """A float form is made only when a gradient needs it, since not every operator has one."""
        if layer not in self._floats:
            self._floats[layer] = float_layer(layer, self._device, saturates=True)
        function = self._floats[layer]
        if not changing:
            return function(*inputs)
        if not isinstance(function, FloatProduct):
            raise ModelError(f"the {layer.operator.name} that gives {layer.result.name!r} has no gradient")
        _, filters, bias = function.product.operands
        own = {index: weights[self._choice.sources[index]] for index in changing}
        if bias in own:
            ratio = self._bias_ratio(layer, function.product.operands)
            own[bias] = own[bias] if ratio is None else own[bias] * ratio
            own[bias] = own[bias] if own[bias].dim() == 1 else own[bias].flatten()
        return (function.given(inputs[0].float(), own.get(filters, function.weights), own.get(bias, function.bias)),)


def _bias_ratio(choice: Choice, device: torch.device, layer: Layer, operands: Sequence[int]) -> torch.Tensor | None:
    """Layers with different scales may share a bias. Its real values are those that the first one sees."""
    x, weights, bias = (layer.tensors[index] for index in operands)
    if bias.dtype.kind == "f":
        return None
    ratio = bias_step(x, weights, bias) / choice.trained[operands[2]].step
    return None if (ratio == 1).all() else upload(np.asarray(ratio, np.float32), device)
