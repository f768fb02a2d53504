"""Measures how well a model does its task on labelled data."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..files import check_destination
from ..runtime.model import Model, Source, runner_of
from . import charts
from .evaluation import Evaluation
from .judging import Outcome
from .processes import Processes, joined
from .settings import Settings, check_keywords, opened
from .tasks.base import Record


@dataclass(frozen=True)
class Report:
    """Of one model under one profile. `samples` were scored, and `unreadable` says why others were not."""

    task: str
    samples: int
    metrics: dict[str, Any]
    samples_per_second: float
    unreadable: dict[str, str] = field(repr=False)
    per_class: list[Record] = field(repr=False)
    predictions: list[Record] = field(repr=False)


def evaluate(
    model: Model | Source,
    data: str | os.PathLike | Iterable[Any],
    task: str | None = None,
    annotations: str | os.PathLike | None = None,
    labels: str | os.PathLike | Sequence[str] | None = None,
    *,
    preprocess: Callable[[Any], Any] | None = None,
    postprocess: Callable[[Any], Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    keep_predictions: bool = True,
    distributed: bool = False,
    **options: Any,
) -> Report:
    """Score a model on a path as `eval` takes it, or on an iterable of (inputs, targets) batches.

    `task` is "classification", "detection" or "segmentation"; by default the model says which. `preprocess` makes a
    batch's inputs, and `postprocess` its predictions from the raw outputs. `metrics` names objects that have
    `update(predictions, targets)` and `compute()`. `distributed` splits a path among the processes of torchrun.
    `options` are those of `eval`, such as `arithmetic`, `crop`, `batch_size` or `output`.
    """
    check_keywords("evaluate", options, "arrays", "batch_size", "output", "plot", "workers")
    settings = Settings.of(task=task, labels=labels, preprocess=preprocess, postprocess=postprocess, **options)
    output, plot, annotations = (
        Path(x) if x else None for x in (options.get("output"), options.get("plot"), annotations)
    )
    sources = model, data, labels, annotations, options.get("features")
    named = [Path(x) for x in sources if isinstance(x, str | os.PathLike)]
    check_destination(plot, charts.SUFFIXES, named)
    with joined() if distributed else contextlib.nullcontext(Processes()) as processes:
        if not isinstance(model, Model):
            options["device"] = processes.device(options)
        loaded = opened(model, options)
        evaluation = Evaluation(
            {runner_of(loaded).options.arithmetic: loaded},
            Path(data) if isinstance(data, str | os.PathLike) else data,
            settings,
            annotations=annotations,
            arrays=options.get("arrays"),
            workers=options.get("workers"),
            own_metrics=metrics,
            processes=processes,
        )
        evaluation.check_destinations(output, plot, named)
        unreadable: dict[str, str] = {}
        records: list[Record] = []

        def keep(outcome: Outcome) -> None:
            for sample in outcome.samples:
                if sample.failure:
                    unreadable[sample.name] = sample.failure
                elif keep_predictions:
                    records.append({"sample": sample.name, **evaluation.task.result_record(sample.results[0])})

        evaluation.run(output, keep)
        report = None
        if processes.rank == 0:
            (totals,) = evaluation.totals.values()
            numbers = totals.compute() | _computed(metrics or {})
            rate = evaluation.samples / evaluation.seconds
            report = Report(
                evaluation.task.name, evaluation.samples, numbers, rate, unreadable, totals.per_class(), records
            )
            if plot:
                evaluation.task.plot(evaluation.totals, plot)
        report = processes.broadcast(report)
    if report.unreadable:
        first = next(iter(report.unreadable.values()))
        warnings.warn(
            f"{len(report.unreadable):,} sample(s) could not be read, and are left out: {first}", stacklevel=2
        )
    return report


def _computed(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A metric that gives a dict has an entry "name/key" for each of its keys."""
    values: dict[str, Any] = {}
    for name, metric in metrics.items():
        value = metric.compute()
        values |= {f"{name}/{key}": x for key, x in value.items()} if isinstance(value, Mapping) else {name: value}
    return {name: x.tolist() if hasattr(x, "tolist") else x for name, x in values.items()}
