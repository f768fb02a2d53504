"""A layer as a differentiable function of real values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from ...errors import ModelError
from ...importer import ModelFile
from ...importer.builder import ACTIVATIONS, CURVED_ACTIVATIONS
from ...quantization.profiles import REFERENCE
from ...tensors import upload
from ..to_torch.dequantization import in_floats
from ..to_torch.expressions import clamped
from ..to_torch.interface import module_of
from ..to_torch.network import Network
from .products import Product, operands_of
from .scales import real_range
from .splitting import Layer


class FloatLayer(Protocol):
    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """Tensors lead with the samples."""


class FloatProduct:
    def __init__(
        self, product: Product, weights: torch.Tensor, bias: torch.Tensor | None, bounds: tuple[float, float]
    ) -> None:
        self.product, self.weights, self.bias, self.bounds = product, weights, bias, bounds

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return (self.given(inputs[0], self.weights, self.bias),)

    def given(self, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return clamped(self.product(x, weights, bias), *self.bounds)


class _Converted:
    def __init__(self, module: torch.nn.Module) -> None:
        self._forward = module.forward

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        result = self._forward(*inputs)
        return result if isinstance(result, tuple) else (result,)


def float_layer(layer: Layer, device: torch.device, saturates: bool) -> FloatLayer:
    """Unless it `saturates` where the quantized result does, it has only its activation."""
    try:
        file = _in_floats(layer, saturates)
        (operator,), tensors = file.subgraphs[layer.subgraph].operators, file.subgraphs[layer.subgraph].tensors
        activation, operands = operator.options.get("FusedActivationFunction", 0), operands_of(operator)
        if operands and activation not in CURVED_ACTIVATIONS and (product := Product.of(layer)):
            weights = upload(np.asarray(tensors[operands.weights].data), device).float()
            bias = upload(np.ravel(tensors[operands.bias].data), device).float() if operands.bias >= 0 else None  # type: ignore[arg-type]
            bounds = tensors[operator.outputs[0]].bounds or ACTIVATIONS.get(activation, (-math.inf, math.inf))
            return FloatProduct(product, weights, bias, bounds)
        graph, _ = layer.lowered(file, REFERENCE)
        graph = replace(graph, outputs=graph.outputs[: len(layer.outputs)]).pruned()
        names = [f"x{position}" for position in range(len(graph.inputs))]
        module = module_of(Network(graph, (), names, (), False, frozenset()))
    except ModelError as error:
        raise ModelError(f"the {layer.operator.name} that gives {layer.result.name!r}: {error}") from error.__cause__
    return _Converted(module.requires_grad_(False).to(device))


def _in_floats(layer: Layer, saturates: bool) -> ModelFile:
    file = in_floats(layer.alone())
    subgraph = file.subgraphs[layer.subgraph]
    (operator,), tensors = subgraph.operators, list(subgraph.tensors)
    if not saturates and (result := tensors[operator.outputs[0]]).bounds:
        tensors[operator.outputs[0]] = replace(result, bounds=_activation(layer))
    subgraphs = list(file.subgraphs)
    subgraphs[layer.subgraph] = replace(subgraph, tensors=tuple(tensors))
    return replace(file, subgraphs=tuple(subgraphs))


def _activation(layer: Layer) -> tuple[float, float] | None:
    """Converters drop a ReLU or a ReLU6 that the result's range implies."""
    if "FusedActivationFunction" not in layer.operator.options:
        return None
    low, high = ACTIVATIONS.get(layer.operator.options["FusedActivationFunction"], (-math.inf, math.inf))
    least, most = real_range(layer.result)
    if least == 0:
        return 0.0, min(high, 6.0) if math.isclose(most, 6, rel_tol=1e-3) else high
    return low, high
