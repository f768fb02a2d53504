"""The `eval` command."""

import argparse
import json
import sys

from tqdm import tqdm

from ..runtime.model import runner_of
from ..tools import predictions
from ..tools.classifier import find_classifier
from ..tools.data.datasets import open_data
from ..tools.evaluate import evaluate
from ..tools.files import check_destination
from ..tools.metrics import Metrics, Outcome
from ..tools.processes import joined
from .options import open_model, preprocessing_of
from .printing import print_table, printable


def main(options: argparse.Namespace) -> None:
    check_destination(options.output, predictions.SUFFIXES, [options.model, options.data, options.labels])
    profiles = list(dict.fromkeys(" ".join(options.arithmetic or []).replace(",", " ").split())) or ["reference"]
    with joined() as processes:
        device = processes.device(options.device, "opencl" if options.opencl_device else options.backend)
        models = {name: open_model(options, device=device, arithmetic=name) for name in profiles}
        model = models[profiles[0]]
        classifier = find_classifier(model, options.labels, options.class_offset, options.scores)
        data = open_data(options.data, model, classifier.classes, preprocessing_of(options), options.arrays or ())
        with tqdm(total=len(data.targets), unit="sample", disable=None if processes.rank == 0 else True) as progress:
            metrics = evaluate(
                models,
                classifier,
                data,
                batch_size=options.batch_size,
                workers=options.workers,
                output=options.output,
                processes=processes,
                on_batch=lambda outcome: _show_progress(progress, outcome),
            )
    if processes.rank > 0:
        return
    if options.json:
        _print_json(metrics)
        return
    where = runner_of(model).placement.where
    _print_totals(metrics, f"{where} and {processes.count - 1} more process(es)" if processes.count > 1 else where)
    if len(model.outputs) > 1:
        print(f"The scores are those of output {classifier.output.name!r}.")


def _show_progress(progress: tqdm, outcome: Outcome) -> None:
    for message in dict.fromkeys(outcome.failures.values()):
        progress.write(f"unreadable: {printable(message)}", file=sys.stderr)
    progress.update(len(outcome.samples) + len(outcome.failures))


def _print_json(metrics: Metrics) -> None:
    profiles = metrics.profiles
    correct = zip(profiles, metrics.correct.tolist(), strict=True)
    totals = {
        "samples": metrics.samples,
        "unreadable": metrics.unreadable,
        "samples_per_second": metrics.samples / metrics.seconds,
        "correct": {name: {"top1": top1, "top5": top5} for name, (top1, top5) in correct},
        "nan": dict(zip(profiles, metrics.nan.tolist(), strict=True)),
        "differences": [
            {"profiles": [profiles[a], profiles[b]], "predictions": count}
            for (a, b), count in metrics.differences.items()
        ],
    }
    print(json.dumps(totals, indent=2))


def _print_totals(metrics: Metrics, where: str) -> None:
    profiles, samples = metrics.profiles, metrics.samples
    print(
        f"{samples:,} samples, {metrics.unreadable:,} unreadable; {samples / metrics.seconds:,.0f} samples/s on {where}"
    )
    rows = (
        [name, *(f"{count / samples:.2%} ({count}/{samples})" for count in counts)]
        for name, counts in zip(profiles, metrics.correct.tolist(), strict=True)
    )
    print_table(["arithmetic", ">top-1 accuracy", ">top-5 accuracy"], rows)
    for name, count in zip(profiles, metrics.nan.tolist(), strict=True):
        if count:
            print(f"{name}: {count:,} sample(s) have a NaN score, and count as wrong")
    for (a, b), count in metrics.differences.items():
        print(f"{profiles[a]} and {profiles[b]} differ on {count:,} of {samples:,} predictions")
