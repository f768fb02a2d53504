"""From a batch of inputs and targets to each sample's results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from ..runtime.model import Model
from .data.readers import Batch, Call, Reader
from .tasks.base import Record, Task
from .tasks.custom import Custom


class Labelled(NamedTuple):
    names: Sequence[str]
    batch: Batch
    targets: Sequence[Any]  # for each sample
    given: Any = None  # the targets as the user gave them, if not in files


class Sample(NamedTuple):
    name: str
    results: Sequence[Any]  # for each profile; none if it could not be read
    failure: str = ""
    truth: Record | None = None  # of one that could not be read


class Outcome(NamedTuple):
    samples: list[Sample]
    updates: list[tuple[Any, Any]]  # predictions and targets for the user's metrics


def postprocessed(outputs: Sequence[torch.Tensor], call: Call, postprocess: Callable[[Any], Any]) -> Any:
    return _on_cpu(postprocess(_presented(outputs, call)))


class Judge(NamedTuple):
    models: Sequence[Model]  # one file under each profile
    task: Task
    reader: Reader
    postprocess: Callable[[Any], Any] | None
    has_own_metrics: bool

    def __call__(self, labelled: Labelled) -> Outcome:
        samples = {
            position: Sample(labelled.names[position], (), why, self.task.target_record(labelled.targets[position]))
            for position, why in labelled.batch.failures.items()
        }
        outcome = Outcome([], [])
        for call in labelled.batch.calls:
            targets = [labelled.targets[position] for position in call.positions]
            results = [self._results(model, call, targets, labelled.given, outcome) for model in self.models]
            for position, *found in zip(call.positions, *results, strict=True):
                samples[position] = Sample(labelled.names[position], found)
        outcome.samples.extend(samples[position] for position in sorted(samples))
        return outcome

    def _results(self, model: Model, call: Call, targets: Sequence[Any], given: Any, outcome: Outcome) -> list[Any]:
        outputs = self.reader.run(model, call.inputs)
        postprocess = self.postprocess
        is_custom = isinstance(self.task, Custom)
        if is_custom and not postprocess:
            outputs = tuple(
                info.dequantize(y) if info.scale else y for info, y in zip(model.outputs, outputs, strict=True)
            )
            postprocess = _unchanged
        processed = None
        if postprocess:
            processed = postprocessed(outputs, call, postprocess)
            predictions = self.task.adopt(processed, call.geometries)
        else:
            predictions = self.task.decode_for_scoring(outputs, call.geometries)
        if len(predictions) != len(targets):
            raise ValueError(f"a batch has {len(predictions)} predictions, but {len(targets)} targets")
        results = self.task.judge_all(predictions, targets)
        if self.has_own_metrics:
            if not (is_custom and given is not None):
                predictions, given = self.task.collate(predictions, targets)
            outcome.updates.append((processed if postprocess else predictions, _on_cpu(given)))
        return results


def _presented(outputs: Sequence[torch.Tensor], call: Call) -> Any:
    """As the model gives them: for the user's inputs, or for files with the samples in the place of a leading 1."""
    shown = call.form.present_all(outputs) if call.form else [y.squeeze(1) if y.dim() > 1 else y for y in outputs]
    return shown[0] if len(shown) == 1 else tuple(shown)


def _on_cpu(batch: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), batch)


def _unchanged(outputs: Any) -> Any:
    return outputs
