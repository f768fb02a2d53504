"""Rounds each layer's weights again and corrects its bias, on the inputs that the layers before it now give."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from tqdm import tqdm

from ...convert.layers import ExactLayer, FloatProduct, Layer
from ...convert.layers.scales import real_range
from ...convert.trainable.weights import Choice, Quantizer
from ..twins import FloatNetwork
from .rounding import Grid, Moments, rounded_with_feedback

Tensors = dict[int, torch.Tensor]
_BIAS_ROUNDS = 3
_BLIND_ROUNDS = 8  # of least squares, for a layer whose twin's weights are not known
_MOST_DEPTH = 4608  # the second moments take its square


def corrected(teacher: FloatNetwork, choice: Choice, inputs: Sequence[torch.Tensor], progress: bool) -> Tensors:
    """New real values for trained tensors. One that several layers share is left to distillation."""
    readers = Counter(choice.sources.get(index) for layer in teacher.layers for index in layer.operator.inputs)
    last_readers = {index: layer for layer in teacher.layers for index in layer.inputs}
    targets, found = teacher(inputs), {}
    stored = dict(zip(teacher.inputs, teacher.quantized(targets, teacher.inputs), strict=True))
    for layer in tqdm(teacher.layers, "correcting", unit="layer", mininterval=1, disable=not progress):
        own, operands = teacher.own[layer], [stored[index] for index in layer.inputs]
        changing = [n for n in layer.operator.inputs if n in choice.sources and readers[choice.sources[n]] == 1]
        if isinstance(own, FloatProduct) and own.product.operands.weights in changing:
            values, result = _Correction(teacher, choice, layer, own, changing).best(
                operands[0], targets[layer.outputs[0]]
            )
            found.update(values)
            stored[layer.outputs[0]] = result
        else:
            results = ExactLayer(layer, teacher.profile, teacher.placement)(operands)
            stored.update(zip(layer.outputs, results, strict=True))
        for index in (index for index in layer.inputs if last_readers[index] is layer):
            del stored[index], targets[index]
    return found


class _Correction:
    def __init__(
        self, teacher: FloatNetwork, choice: Choice, layer: Layer, own: FloatProduct, changing: Sequence[int]
    ) -> None:
        self._choice = choice
        self._sources = {index: choice.sources[index] for index in changing}
        trained = {source: choice.trained[source] for source in self._sources.values()}
        self._quantizer = Quantizer(trained, teacher.device)
        self._present = {source: torch.from_numpy(each.real).to(teacher.device) for source, each in trained.items()}
        self._exact = ExactLayer(layer, teacher.profile, teacher.placement, changing)
        self._product, self._restored = own.product, teacher.restored.get(layer)
        self._start = self._restored or own
        self._weights, self._bias = (self._sources.get(index) for index in own.product.operands[1:])
        self._fixed_bias = own.bias if self._bias is None else None
        self._grid = Grid.of(choice.trained[choice.sources[own.product.operands.weights]], own.product, teacher.device)
        self._scales = teacher.scales[layer.inputs[0]], teacher.scales[layer.outputs[0]]
        low, high = real_range(layer.result)
        self._bounds = max(low, own.bounds[0]), min(high, own.bounds[1])

    def best(self, stored: torch.Tensor, target: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        """The values and their result. They are fitted on three quarters of the samples, and chosen on the rest."""
        cut = len(stored) * 3 // 4
        x, target = self._scales[0].dequantize(stored[:cut]).float(), target.clamp(*self._bounds)

        def error(values: Tensors) -> float:
            result = self._scales[1].dequantize(self._result(stored[cut:].clone(), values))
            return (result - target[cut:]).square().mean().nan_to_num(torch.inf).item()

        values = min([self._present, *self._candidates(x, target[:cut])], key=error)
        return values, self._result(stored, values)

    def _result(self, stored: torch.Tensor, values: Tensors) -> torch.Tensor:
        codes, reals = self._quantizer(values)
        operands = [self._choice.operand(index, codes, reals) for index in self._sources]
        return self._exact([stored, *operands])[0]

    def _candidates(self, x: torch.Tensor, target: torch.Tensor) -> Iterator[Tensors]:
        """The twin's weights at their nearest steps, and weights that also make up for the errors of the inputs."""
        product, weights = self._product, self._start.weights
        bias = self._fixed_bias if self._bias is None else self._start.bias
        if self._restored and self._bias is not None:
            yield self._as_values(weights, bias)
        yield self._with_bias(x, target, weights, bias)
        matrix = product.as_matrix(weights)
        if matrix.shape[1] > _MOST_DEPTH or not product.has_patches:
            return
        moments = Moments(product, x, weights, is_centred=self._bias is not None)
        for _ in range(1 if self._restored else _BLIND_ROUNDS):
            change, shift = moments.least_squares(target - product(x, weights, bias).clamp(*self._bounds))
            matrix = matrix + change
            weights = product.from_matrix(matrix, weights.shape)
            bias = bias if bias is None or self._bias is None else bias + shift
        if self._grid:
            weights = product.from_matrix(rounded_with_feedback(matrix, moments, self._grid), weights.shape)
        yield self._with_bias(x, target, weights, bias)

    def _with_bias(
        self, x: torch.Tensor, target: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None
    ) -> Tensors:
        """Each channel's mean error goes into its bias. Places where both sides are clipped alike say nothing."""
        values = self._as_values(weights, bias)
        if bias is None or self._bias is None or self._weights is None:
            return values
        sums = self._product(x, self._quantizer(values)[1][self._weights], None).reshape(-1, len(bias))
        target, (low, high) = target.reshape(sums.shape), self._bounds
        for _ in range(_BIAS_ROUNDS):
            result = (sums + bias).clamp(low, high)
            tells = (result != target) | ((result > low) & (result < high))
            bias = bias + (target - result).sum(0) / (tells.sum(0) + 1)
        return self._as_values(weights, bias)

    def _as_values(self, weights: torch.Tensor, bias: torch.Tensor | None) -> Tensors:
        pairs = (self._weights, weights), (self._bias, bias)
        return {n: x.reshape(self._present[n].shape) for n, x in pairs if n is not None and x is not None}
