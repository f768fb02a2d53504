"""What `eval` keeps of each batch: totals, and rows of a CSV file."""

import contextlib
import csv
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..cli.printing import print_table, printable, whole_file
from .data.classes import Classes
from .data.datasets import LabelledData


class Outcome(NamedTuple):
    """The arrays are [profile, sample]."""

    samples: list[int]
    predictions: np.ndarray
    ranks: np.ndarray  # of the true class, from 0
    scores: np.ndarray
    failures: dict[int, str]


class Metrics:
    def __init__(self, profiles: Sequence[str]) -> None:
        self.profiles, self.samples, self.unreadable, self.seconds = profiles, 0, 0, 0.0
        self.correct = np.zeros((len(profiles), 2), int)  # in the top 1, and the top 5
        self.differences = dict.fromkeys(itertools.combinations(range(len(profiles)), 2), 0)

    def add(self, outcome: Outcome) -> None:
        for message in dict.fromkeys(outcome.failures.values()):
            tqdm.write(f"unreadable: {printable(message)}", file=sys.stderr)
        self.samples += len(outcome.samples)
        self.unreadable += len(outcome.failures)
        self.correct += (outcome.ranks[..., None] < (1, 5)).sum(1)
        for a, b in self.differences:
            self.differences[a, b] += int((outcome.predictions[a] != outcome.predictions[b]).sum())

    def report(self, where: str, processes: int, as_json: bool) -> None:
        if not self.samples:
            raise ValueError(f"none of the {self.unreadable:,} samples could be read")
        rate, correct = self.samples / self.seconds, dict(zip(self.profiles, self.correct.tolist(), strict=True))
        pairs = [(self.profiles[a], self.profiles[b], count) for (a, b), count in self.differences.items()]
        if as_json:
            totals = {"samples": self.samples, "unreadable": self.unreadable, "samples_per_second": rate}
            hits = {name: {"top1": top1, "top5": top5} for name, (top1, top5) in correct.items()}
            differing = [{"profiles": [a, b], "predictions": count} for a, b, count in pairs]
            return print(json.dumps(totals | {"correct": hits, "differences": differing}, indent=2))
        where += f" and {processes - 1} more process(es)" * (processes > 1)
        print(f"{self.samples:,} samples, {self.unreadable:,} unreadable; {rate:,.0f} samples/s on {where}")
        rows = ([name, *(f"{n / self.samples:.2%} ({n}/{self.samples})" for n in ns)] for name, ns in correct.items())
        print_table(["arithmetic", ">top-1 accuracy", ">top-5 accuracy"], rows)
        for a, b, count in pairs:
            print(f"{a} and {b} differ on {count:,} of {self.samples:,} predictions")


@contextlib.contextmanager
def predictions_file(
    path: Path | None, profiles: Sequence[str], data: LabelledData, classes: Classes
) -> Iterator[Callable[[Outcome], None]]:
    if path is None:
        yield lambda outcome: None
        return
    # Spreadsheets know UTF-8 by its mark.
    with whole_file(path) as partial, partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        columns = (f"{name}_{column}" for name in profiles for column in ("class", "label", "score"))
        writer.writerow(["sample", "true_class", "true_label", *columns, "error"])

        def named(index: int) -> tuple[int, str]:
            return int(index), _as_text(classes.name(index)) if classes.labels else ""

        def write(outcome: Outcome) -> None:
            rows: dict[int, list] = {
                sample: [*[""] * 3 * len(profiles), _as_text(why)] for sample, why in outcome.failures.items()
            }
            for sample, *results in zip(outcome.samples, outcome.predictions.T, outcome.scores.T, strict=True):
                cells = ((*named(index), float(f"{score:.7g}")) for index, score in zip(*results, strict=True))
                rows[sample] = [*itertools.chain(*cells), ""]
            writer.writerows([_as_text(data.name(n)), *named(data.targets[n]), *rows[n]] for n in sorted(rows))

        yield write


def _as_text(text: str) -> str:
    """A spreadsheet would run it as a formula otherwise."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
