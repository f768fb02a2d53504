"""From a batch of inputs and targets to each sample's results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from ..runtime.model import Model
from .data.readers import Batch, Call, Reader
from .tasks.base import Record, Task
from .tasks.classification import Classification
from .tasks.custom import Custom


class Labelled(NamedTuple):
    names: Sequence[str]
    batch: Batch
    targets: Sequence[Any]  # for each sample
    is_given: bool = False  # by the user, and not read from files
    given: Any = None  # the targets in that form


class Sample(NamedTuple):
    name: str
    results: Sequence[Any]  # for each profile; none if it could not be read
    failure: str = ""
    truth: Record | None = None  # of one that could not be read


class Outcome(NamedTuple):
    samples: list[Sample]
    updates: list[tuple[Any, Any]]  # predictions and targets for the user's metrics


def postprocessed(outputs: Sequence[torch.Tensor], call: Call, postprocess: Callable[[Any], Any]) -> Any:
    return on_cpu(postprocess(_presented(outputs, call)))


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
            results = [self._results(model, call, labelled, outcome) for model in self.models]
            for position, *found in zip(call.positions, *results, strict=True):
                samples[position] = Sample(labelled.names[position], found)
        outcome.samples.extend(samples[position] for position in sorted(samples))
        return outcome

    def _results(self, model: Model, call: Call, labelled: Labelled, outcome: Outcome) -> list[Any]:
        task, postprocess = self.task, self.postprocess
        outputs = self.reader.run(model, call.inputs)
        if isinstance(task, Custom) and not postprocess:
            outputs = tuple(x.dequantize(y) if x.scale else y for x, y in zip(model.outputs, outputs, strict=True))
            postprocess = _unchanged
        if postprocess:
            processed = postprocessed(outputs, call, postprocess)
            predictions = task.adopt(processed, call.geometries)
        else:
            predictions = task.decode_for_scoring(outputs, call.geometries)
        targets = [labelled.targets[position] for position in call.positions]
        if len(predictions) != len(targets):
            raise ValueError(f"a batch has {len(predictions)} predictions, but {len(targets)} targets")
        results = task.judge_all(predictions, targets)
        if self.has_own_metrics and postprocess and labelled.is_given:
            outcome.updates.append((processed, labelled.given))
        elif self.has_own_metrics:
            # Boxes and masks of files must first be mapped to their pictures.
            collated, batched_targets = task.collate(predictions, targets)
            is_usable = postprocess and isinstance(task, Custom | Classification)
            outcome.updates.append((processed if is_usable else collated, batched_targets))
        return results


def _presented(outputs: Sequence[torch.Tensor], call: Call) -> Any:
    """As the model gives them: for the user's inputs, or for files with the samples in the place of a leading 1."""
    shown = call.form.present_all(outputs) if call.form else [y.squeeze(1) if y.dim() > 1 else y for y in outputs]
    return shown[0] if len(shown) == 1 else tuple(shown)


def on_cpu(batch: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), batch)


def _unchanged(outputs: Any) -> Any:
    return outputs
