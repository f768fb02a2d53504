"""The float network in the file's own layers, with the twin's values wherever the twin has them."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from ...backends.placement import place
from ...convert.layers import ExactLayer, FloatLayer, Layer, Scale, float_layer, split
from ...convert.layers.exact import aligned
from ...errors import ModelError
from ...quantization.profiles import PROFILES
from ...runtime.model import Model, runner_of
from .matching import Matching
from .of_file import twin_of_file
from .of_module import twin_of_module

Tensors = dict[int, torch.Tensor]  # by their indices in the file; each leads with the samples
_DECIDING = "custom operator 'TFLite_Detection_PostProcess'"
_NEGLIGIBLE = 1e-5


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """TF32 would add an error as large as that of 11-bit integers."""
    with contextlib.ExitStack() as stack:
        for owner in torch.backends.cudnn.conv, torch.backends.cuda.matmul:  # type: ignore[attr-defined]
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
            owner.fp32_precision = "ieee"
        yield


class FloatNetwork:
    """Without a twin, the file's own weights stand in, and no result is rounded or clipped.

    `probe` is a few real inputs. `judged` are the tensors on which error is measured: the outputs, or for an output
    that is a decision, such as a class or a list of detections, the scores that it is made from.
    """

    def __init__(self, model: Model, twin: torch.nn.Module | None, probe: Sequence[torch.Tensor]) -> None:
        runner, shapes = runner_of(model), tuple(tuple(x.shape[1:]) for x in probe)
        self.device, self.inputs = model.device, runner.subgraph.inputs
        self.profile = PROFILES[runner.options.arithmetic]
        # The float passes outweigh the exact ones, so compiling kernels for these would only cost time.
        self.placement = place("reference", self.device)
        self.layers, self.tensors = split(runner, shapes)
        computed = *self.inputs, *(index for layer in self.layers for index in layer.outputs)
        self.scales = {index: Scale(self.tensors[index], self.device) for index in computed}
        self.sample_bytes = 4 * sum(math.prod(self.tensors[index].shape) for index in computed)
        self.own = {layer: self._float_form(layer) for layer in self.layers}
        self.judged = self._judged(runner.subgraph.outputs)
        self._last_readers = {index: layer for layer in self.layers for index in layer.inputs}
        self.matches, self.restored, self._approximate = {}, {}, set()
        if twin is not None:
            probe = [_varied(x).to(self.device) for x in probe]
            if isinstance(twin, Model):
                self._twin = twin_of_file(twin, model, shapes, self.device)
            else:
                self._twin = twin_of_module(twin, [x[0] for x in probe], self.device)
            found = Matching(self.own, dict(zip(self.inputs, probe, strict=True)), runner.subgraph.outputs, self._twin)
            self.matches, self.restored, self._approximate = found.matches, found.restored, found.approximate
        self._functions = self.own | self.restored

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Tensors:
        values = dict(zip(self.inputs, inputs, strict=True))
        theirs = self.of_twin(inputs, self._approximate) if self._approximate else {}
        for layer in self.layers:
            if not theirs.keys() >= {*layer.outputs}:
                values.update(self._results(layer, values))
            values.update((index, theirs[index]) for index in layer.outputs if index in theirs)
        return values

    def of_twin(self, inputs: Sequence[torch.Tensor], indices: set[int]) -> Tensors:
        """Those of these tensors that the twin has."""
        matches = {index: match for index, match in self.matches.items() if index in indices}
        values = self._twin(inputs, {match.key for match in matches.values()})
        return {index: match(values) for index, match in matches.items()}

    def residues(self, values: Tensors) -> Tensors:
        """What the twin's results have beyond those of the file's layers, where its constants could not be taken."""
        found = {}
        for layer in (layer for layer in self.layers if not self._approximate.isdisjoint(layer.outputs)):
            for index, y in self._results(layer, values).items():
                if y.is_floating_point() and not torch.allclose(
                    y, values[index], 0, _NEGLIGIBLE * y.abs().max().item()
                ):
                    found[index] = (values[index] - y).nan_to_num()
        return found

    def judged_after(self, changes: Tensors, values: Tensors, residues: Tensors) -> list[torch.Tensor]:
        """The judged tensors, if these tensors take the place of those in `values`."""
        changed = dict(changes)
        for layer in self.layers:
            if not changed.keys().isdisjoint(layer.inputs):
                results = self._results(layer, {index: changed.get(index, values[index]) for index in layer.inputs})
                changed.update((index, y + residues[index] if index in residues else y) for index, y in results.items())
                for index in layer.inputs:
                    if self._last_readers[index] is layer and index not in self.judged:
                        changed.pop(index, None)
        return [changed.get(index, values[index]) for index in self.judged]

    def quantized(self, values: Mapping[int, torch.Tensor], indices: Sequence[int]) -> list[torch.Tensor]:
        return [aligned(self.scales[index].quantize(values[index])) for index in indices]

    def _results(self, layer: Layer, values: Tensors) -> Tensors:
        return dict(zip(layer.outputs, self._functions[layer](*(values[index] for index in layer.inputs)), strict=True))

    def _float_form(self, layer: Layer) -> FloatLayer:
        """An operator that has none stays as the file has it."""
        with contextlib.suppress(ModelError):
            return float_layer(layer, self.device, saturates=False)
        return _Unchanged(ExactLayer(layer, self.profile, self.placement), layer, self.scales)

    def _judged(self, outputs: Sequence[int]) -> list[int]:
        writers = {index: layer for layer in self.layers for index in layer.outputs}
        waiting, judged = list(dict.fromkeys(index for index in outputs if index in writers)), []
        seen = set(waiting)
        for index in waiting:
            if self.scales[index].is_real and writers[index].operator.name != _DECIDING:
                judged.append(index)
            else:
                waiting += [source for source in writers[index].inputs if source in writers and source not in seen]
                seen.update(writers[index].inputs)
        if not judged:
            raise ModelError("the model computes no real values, so it has no quantization error")
        return judged


class _Unchanged:
    def __init__(self, exact: ExactLayer, layer: Layer, scales: Mapping[int, Scale]) -> None:
        self._exact = exact
        self._inputs, self._outputs = ([scales[index] for index in side] for side in (layer.inputs, layer.outputs))

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        results = self._exact([aligned(scale.quantize(x)) for scale, x in zip(self._inputs, inputs, strict=True)])
        return [scale.dequantize(y) for scale, y in zip(self._outputs, results, strict=True)]


def _varied(x: torch.Tensor) -> torch.Tensor:
    """On blank or symmetric samples, different tensors would look alike."""
    if not x.is_floating_point():
        return x
    low, high = x.min().item(), x.max().item()
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) * (high - low or 1) + low
    return x.lerp(noise.to(x.device), 0.1)
