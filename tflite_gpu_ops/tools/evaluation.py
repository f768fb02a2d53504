"""The loop that scores one file on labelled data, for `evaluate` and for `eval`."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..files import check_destination, check_not_read
from ..runtime.model import Model
from . import predictions
from .data.loading import cores_for_workers
from .judging import Judge, Outcome
from .processes import Processes
from .settings import Settings
from .sources import Given, Stored
from .tasks.base import Task
from .tasks.choice import SCORED, annotated_task, choose_task, gives_its_input, recognized
from .tasks.classification import Classification
from .tasks.custom import Custom


class Evaluation:
    """One file under each of some profiles. Only the first process gets the totals, and writes files."""

    def __init__(
        self,
        models: Mapping[str, Model],
        data: Path | Iterable[Any],
        settings: Settings,
        *,
        annotations: Path | None,
        arrays: Sequence[str] | None,
        workers: int | None,
        processes: Processes,
        own_metrics: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model = next(iter(models.values()))
        self._processes = processes
        self._own_metrics = _checked_metrics(own_metrics or {})
        self.task = task = _task(model, data, annotations, settings, bool(own_metrics))
        if isinstance(data, Path):
            self.source: Stored | Given = Stored(
                data, annotations, arrays or (), model, task, settings, workers, processes
            )
        elif annotations or arrays or processes.count > 1:
            raise ValueError("annotations, arrays and distributed are for data that is a path, and not batches")
        else:
            self.source = Given(data, model, task, settings)
        self._judge = Judge(list(models.values()), task, self.source.reader, settings.postprocess, bool(own_metrics))
        self.totals = {profile: task.metrics() for profile in models}
        self.samples = 0
        self.unreadable = 0
        self.seconds = 0.0
        pairs = itertools.combinations(range(len(models)), 2) if isinstance(task, Classification) else ()
        self.differences = dict.fromkeys(pairs, 0)  # in the predicted class, by the positions of two profiles

    def check_destinations(self, output: Path | None, plot: Path | None, sources: Iterable[Path | None]) -> None:
        suffixes = [*(predictions.SUFFIXES if self.task.result_columns else ()), *self.task.result_suffixes]
        if output and not suffixes:
            raise ValueError(f"cannot write {output}: only the built-in tasks have a file of predictions")
        if plot and isinstance(self.task, Custom):
            raise ValueError(f"cannot write {plot}: only the built-in tasks have a plot")
        if output and plot and os.path.realpath(output) == os.path.realpath(plot):
            raise ValueError(f"{output} cannot hold both the predictions and the plot")
        check_destination(output, suffixes, sources)
        if output and not self._writes_rows(output) and len(self.totals) > 1:
            raise ValueError(f"{output} holds the results of one profile; pass only one")
        for path in output, plot:
            if path and path.exists():
                check_not_read(path, self.source.files())

    def run(self, output: Path | None, on_batch: Callable[[Outcome], None]) -> None:
        is_first = self._processes.rank == 0
        rows = output if is_first and output and self._writes_rows(output) else None
        for metric in self._own_metrics:
            if hasattr(metric, "reset"):  # or it would count an earlier evaluation too
                metric.reset()
        with cores_for_workers(self.model), predictions.predictions_file(rows, list(self.totals), self.task) as write:
            if trial := self.source.trial():  # compiling is not part of the rate
                self._judge(trial)
            start = time.perf_counter()
            for labelled in self.source.turns():
                for outcome in self._processes.gathered(self._judge(labelled)):
                    self._add(outcome)
                    write(outcome)
                    on_batch(outcome)
            self.seconds = time.perf_counter() - start
            if is_first:  # inside the block, so that a run without a result leaves the old file
                self._check_totals()
        if is_first and output and not rows:
            next(iter(self.totals.values())).save(output)

    def _writes_rows(self, output: Path) -> bool:
        return bool(self.task.result_columns) and output.suffix.lower() not in self.task.result_suffixes

    def _add(self, outcome: Outcome) -> None:
        for sample in outcome.samples:
            if sample.failure:
                self.unreadable += 1
                continue
            self.samples += 1
            for totals, result in zip(self.totals.values(), sample.results, strict=True):
                totals.update(sample.name, result)
            for a, b in self.differences:
                self.differences[a, b] += sample.results[a].prediction != sample.results[b].prediction
        for update, metric in itertools.product(outcome.updates, self._own_metrics):
            metric.update(*update)

    def _check_totals(self) -> None:
        if not self.unreadable + self.samples:
            raise ValueError("the data has no samples; an iterator serves only once")
        if not self.samples:
            raise ValueError(f"none of the {self.unreadable:,} samples could be read")
        self.task.check(list(self.totals.values()))


def _task(model: Model, data: Any, annotations: Path | None, settings: Settings, has_own_metrics: bool) -> Task:
    """The user's metrics stand alone, unless a task is named or is needed to tell the classes of files."""
    name = settings.task or (annotated_task(annotations) if annotations else None)
    options = settings.task_options
    if has_own_metrics:
        if not name and isinstance(data, Path) and not settings.postprocess and (task := recognized(model)):
            name = task.name
        if not name or name.lower() not in SCORED:
            return Custom(model, options)
    if not (name or options.labels or options.scores or isinstance(data, Path)) and gives_its_input(model):
        raise ValueError("the model's output has its input's shape, so it may be no classifier; pass task, or metrics")
    return choose_task(model, name, settings.task_options)


def _checked_metrics(metrics: Mapping[str, Any]) -> list[Any]:
    if not hasattr(metrics, "items"):
        raise TypeError(f"metrics must be a dict of names and objects, got {type(metrics).__name__}")
    for name, metric in metrics.items():
        if isinstance(metric, type) or not (hasattr(metric, "update") and hasattr(metric, "compute")):
            raise TypeError(f"the metric {name!r} must be an object with update(predictions, targets) and compute()")
    return list(metrics.values())
