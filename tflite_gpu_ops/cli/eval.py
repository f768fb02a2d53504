"""The `eval` command."""

import argparse
import functools
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..files import check_destination
from ..runtime.model import runner_of
from ..tools import charts
from ..tools.evaluation import Evaluation
from ..tools.judging import Outcome
from ..tools.processes import Processes, joined
from ..tools.settings import Settings
from ..tools.tasks.base import Metrics
from ..tools.tasks.class_metrics import ClassMetrics
from ..tools.tasks.classification import Classification
from .options import open_model
from .printing import print_table, printable

_TITLES = {
    "top1": "top-1 accuracy",
    "top5": "top-5 accuracy",
    "auc": "AUC",
    "map": "mAP",
    "map50": "mAP at 0.5",
    "miou": "mIoU",
    "pixel_accuracy": "pixel accuracy",
}


def main(options: argparse.Namespace) -> None:
    paths = list(dict.fromkeys([options.model, *options.others]))
    named = [
        *paths,
        *(x for name, x in vars(options).items() if isinstance(x, Path) and name not in ("output", "plot")),
    ]
    check_destination(options.plot, charts.SUFFIXES, named)
    if options.output and len(paths) > 1:
        raise ValueError(f"{options.output} holds the predictions of one model; pass only one")
    with joined() as processes:
        # All are opened first, so that a mistake in the last does not come after hours.
        evaluations = {str(path): _evaluation(path, options, processes) for path in paths}
        _check_alike(evaluations, options)
        for evaluation in evaluations.values():
            evaluation.check_destinations(options.output, options.plot, named)
        for evaluation in evaluations.values():
            with tqdm(total=evaluation.source.count, unit="sample", disable=processes.rank > 0 or None) as progress:
                evaluation.run(options.output, functools.partial(_show_progress, progress))
    if processes.rank > 0:
        return
    if options.plot:
        has_namesakes = len({path.name for path in paths}) < len(paths)
        panels = {
            printable(f"{path if has_namesakes else Path(path).name}, {profile}"): totals
            for path, evaluation in evaluations.items()
            for profile, totals in evaluation.totals.items()
        }
        evaluations[str(options.model)].task.plot(panels, options.plot)
    if options.json:
        summaries = [_summary(path, evaluation) for path, evaluation in evaluations.items()]
        print(json.dumps(summaries if options.others else summaries[0], indent=2))
    else:
        _print_totals(evaluations, processes)


def _evaluation(path: Path, options: argparse.Namespace, processes: Processes) -> Evaluation:
    profiles = list(dict.fromkeys(" ".join(options.arithmetic or []).replace(",", " ").split())) or ["reference"]
    device = processes.device(vars(options))
    models = {name: open_model(options, source=path, device=device, arithmetic=name) for name in profiles}
    try:
        return Evaluation(
            models,
            options.data,
            Settings.of(**vars(options)),
            annotations=options.annotations,
            arrays=options.arrays,
            workers=options.workers,
            processes=processes,
        )
    except ValueError as error:
        if options.others:
            raise ValueError(f"{path}: {error}") from None
        raise


def _check_alike(evaluations: Mapping[str, Evaluation], options: argparse.Namespace) -> None:
    tasks = {evaluation.task.name: path for path, evaluation in evaluations.items()}
    if len(tasks) > 1:
        raise ValueError(f"one table has one task, but {' and '.join(f'{x} does {y}' for y, x in tasks.items())}")
    classes = [getattr(evaluation.task, "classes", None) for evaluation in evaluations.values()]
    if options.plot and len({x.count for x in classes if x}) > 1:
        raise ValueError("the models number their classes differently, so they need a plot each")


def _show_progress(progress: tqdm, outcome: Outcome) -> None:
    for message in dict.fromkeys(sample.failure for sample in outcome.samples if sample.failure):
        progress.write(f"unreadable: {printable(message)}", file=sys.stderr)
    progress.update(len(outcome.samples))


def _summary(path: str, evaluation: Evaluation) -> dict[str, Any]:
    profiles = list(evaluation.totals)
    summary = {
        "model": path,
        "task": evaluation.task.name,
        "samples": evaluation.samples,
        "unreadable": evaluation.unreadable,
        "samples_per_second": evaluation.samples / evaluation.seconds,
        "metrics": {profile: totals.compute() for profile, totals in evaluation.totals.items()},
    }
    if counts := _class_counts(evaluation):
        summary["correct"] = {profile: {"top1": x.top1, "top5": x.top5} for profile, x in counts.items()}
        summary["nan"] = {profile: x.nan for profile, x in counts.items()}
        summary["differences"] = [
            {"profiles": [profiles[a], profiles[b]], "predictions": count}
            for (a, b), count in evaluation.differences.items()
        ]
    return summary


def _class_counts(evaluation: Evaluation) -> dict[str, ClassMetrics]:
    return {profile: x for profile, x in evaluation.totals.items() if isinstance(x, ClassMetrics)}


def _print_totals(evaluations: Mapping[str, Evaluation], processes: Processes) -> None:
    has_several = len(evaluations) > 1
    prefixes = {path: f"{printable(path)}: " if has_several else "" for path in evaluations}
    rows = []
    for path, x in evaluations.items():
        where = runner_of(x.model).placement.where
        if processes.count > 1:
            where += f" and {processes.count - 1} more process(es)"
        rate = f"{x.samples / x.seconds:,.0f} samples/s on {where}"
        print(f"{prefixes[path]}{x.samples:,} samples, {x.unreadable:,} unreadable; {rate}")
        model = {"model": path} if has_several else {}
        rows += [model | {"arithmetic": profile} | _cells(totals) for profile, totals in x.totals.items()]
    header = list(dict.fromkeys(title for row in rows for title in row))
    print_table(header, ([row.get(title, "") for title in header] for row in rows))
    for path, evaluation in evaluations.items():
        for note in _notes(evaluation):
            print(prefixes[path] + note)


def _cells(totals: Metrics) -> dict[str, str]:
    cells = {}
    for name, value in totals.compute().items():
        text = f"{value:.2%}" if name in ("top1", "top5", "pixel_accuracy") else f"{value:.4f}"
        if isinstance(totals, ClassMetrics) and name != "auc":
            text += f" ({getattr(totals, name)}/{totals.samples})"
        cells[f">{_TITLES.get(name, name)}"] = text
    return cells


def _notes(evaluation: Evaluation) -> list[str]:
    profiles, task = list(evaluation.totals), evaluation.task
    notes = [
        f"{profile}: {totals.nan:,} sample(s) have a NaN score, and count as wrong"
        for profile, totals in _class_counts(evaluation).items()
        if totals.nan
    ]
    for (a, b), count in evaluation.differences.items():
        notes.append(f"{profiles[a]} and {profiles[b]} differ on {count:,} of {evaluation.samples:,} predictions")
    if isinstance(task, Classification) and task.classifier and len(evaluation.model.outputs) > 1:
        notes.append(f"The scores are those of output {task.classifier.output.name!r}.")
    return notes
