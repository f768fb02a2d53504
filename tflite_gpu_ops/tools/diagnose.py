"""Measures each layer's quantization error against the float network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from ..convert.layers import ExactLayer, FloatProduct, Layer, check_feed_forward
from ..runtime.model import Model, Source, runner_of
from .causes import Finding, findings
from .data.real_inputs import Data, RealInputs
from .inputs import preprocessing_for
from .settings import Settings, check_keywords, opened
from .tensor_errors import LayerError, TensorErrors
from .twins import FloatNetwork, TwinSource, full_precision, open_twin

_BATCH_BYTES = {"cpu": 2**25, "cuda": 2**31}  # of the float network's tensors
_WITHOUT_TWIN = (
    "There is no float twin, so the file's own weights stand in for it. This shows what rounding and clipping the "
    "activations cost. It cannot show errors in the weights and biases, nor a ReLU that a range only seems to imply."
)


@dataclass(frozen=True)
class Diagnosis:
    layers: list[LayerError]  # in the file's order
    findings: list[Finding]  # the gravest first
    notes: list[str]  # what the figures cannot show
    samples: int
    error: float  # the mean squared difference of the two networks' outputs
    sqnr: float  # of the outputs, in dB

    @property
    def ranked(self) -> list[LayerError]:
        """By their effect, the largest first."""
        return sorted(self.layers, key=lambda layer: -layer.effect)


def diagnose(
    model: Model | Source, data: Data, float_model: TwinSource | None = None, *, progress: bool = False, **options: Any
) -> Diagnosis:
    """Finds the layers where quantizing lost accuracy. The options are those of `read_images`.

    `data` holds real values: a tensor, a tuple with one for each input, an iterable of such batches, or a path.
    """
    loaded, inputs, settings = open_with_inputs("diagnose", model, data, options)
    twin = None if float_model is None else open_twin(float_model, loaded)
    with torch.no_grad(), full_precision():
        network = FloatNetwork(loaded, twin, inputs.probe)
        measurement = _Measurement(network)
        size = min(max(_BATCH_BYTES[network.device.type] // network.sample_bytes, 1), settings.batch_size)
        with tqdm(total=inputs.count, unit="sample", leave=False, disable=None if progress else True) as bar:
            for batch in inputs.batches(size):
                measurement.add([x.to(network.device) for x in batch])
                bar.update(len(batch[0]))
        return measurement.diagnosis(twin is not None, runner_of(loaded).subgraph.outputs)


def open_with_inputs(
    who: str, model: Model | Source, data: Data, options: dict[str, Any]
) -> tuple[Model, RealInputs, Settings]:
    check_keywords(who, options, "batch_size")
    loaded, settings = opened(model, options), Settings.of(**options)
    check_feed_forward(runner_of(loaded).file, who)
    return loaded, RealInputs(loaded, data, settings.preprocessing, preprocessing_for(loaded, settings)), settings


class _Measurement:
    """It keeps only sums, so its memory does not grow with the data."""

    def __init__(self, network: FloatNetwork) -> None:
        self._network = network
        self._exact = {layer: ExactLayer(layer, network.profile, network.placement) for layer in network.layers}
        self._errors = {index: TensorErrors(scale) for index, scale in network.scales.items()}
        self._effects = {layer: torch.zeros((), dtype=torch.float64, device=network.device) for layer in network.layers}
        self._samples = 0

    def add(self, inputs: Sequence[torch.Tensor]) -> None:
        network = self._network
        values = network(inputs)
        residues = network.residues(values)
        stored = dict(zip(network.inputs, network.quantized(values, network.inputs), strict=True))
        for index in network.inputs:
            real = network.scales[index].dequantize(stored[index])
            self._errors[index].add(values[index], real, real)
        for layer, exact in self._exact.items():
            stored.update(zip(layer.outputs, exact([stored[index] for index in layer.inputs]), strict=True))
            alone = zip(layer.outputs, exact(network.quantized(values, layer.inputs)), strict=True)
            isolated = {index: network.scales[index].dequantize(y).to(values[index].dtype) for index, y in alone}
            for index, y in isolated.items():
                self._errors[index].add(values[index], y, network.scales[index].dequantize(stored[index]))
            for index, y in zip(network.judged, network.judged_after(isolated, values, residues), strict=True):
                self._effects[layer] += (y - values[index]).double().square().sum()
        self._samples += len(inputs[0])

    def diagnosis(self, has_twin: bool, outputs: Sequence[int]) -> Diagnosis:
        network = self._network
        judged = [self._errors[index] for index in network.judged]
        count = sum(each.count for each in judged)
        layers = {layer: self._layer(layer, count) for layer in network.layers}
        notes = [] if has_twin else [_WITHOUT_TWIN]
        if names := [repr(network.tensors[index].name) for index in network.judged if index not in outputs]:
            notes.append(f"Some outputs are decisions, so error is measured on what leads to them: {', '.join(names)}.")
        products = (layer for layer, function in network.own.items() if isinstance(function, FloatProduct))
        if has_twin and (alone := [str(x.position) for x in products if x.outputs[0] not in network.matches]):
            notes.append(
                f"The twin lacks the results of operator(s) {', '.join(alone)}, so their own weights stand in."
            )
        whole = TensorErrors.joined(judged)
        found = findings(network, layers, self._errors)
        return Diagnosis(list(layers.values()), found, notes, self._samples, whole.mean_error, whole.cumulative_sqnr)

    def _layer(self, layer: Layer, count: int) -> LayerError:
        """An effect that is no number, as where a rounded divisor is 0, is the largest."""
        errors = TensorErrors.joined([self._errors[index] for index in layer.outputs])
        effect = self._effects[layer].nan_to_num(math.inf, math.inf).item() / count
        figures = errors.isolated_sqnr, errors.cumulative_sqnr, errors.saturation, effect
        return LayerError(layer.position, layer.result.name, layer.operator.name, *figures)
