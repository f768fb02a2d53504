"""The CSV file of an evaluation, with a row for each sample."""

import codecs
import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .data.classes import Classes
from .data.datasets import LabelledData
from .files import whole_file
from .metrics import NO_CLASS, Outcome

SUFFIXES = ".csv", ".txt"


@contextlib.contextmanager
def predictions_file(
    path: Path | None, profiles: Sequence[str], data: LabelledData, classes: Classes
) -> Iterator[Callable[[Outcome], None]]:
    """Gives a function that adds the rows of a batch."""
    if path is None:
        yield lambda outcome: None
        return

    def named(number: int) -> tuple[int, str]:
        return int(number), _as_text(classes.name(number)) if classes.labels else ""

    def predicted(number: int, score: float) -> tuple:
        return ("", "", "") if number == NO_CLASS else (*named(number), float(f"{score:.7g}"))

    def write(outcome: Outcome) -> None:
        rows: dict[int, list] = {
            sample: [*[""] * 3 * len(profiles), _as_text(why)] for sample, why in outcome.failures.items()
        }
        for sample, numbers, scores in zip(outcome.samples, outcome.predictions.T, outcome.scores.T, strict=True):
            error = "a score is NaN" if NO_CLASS in numbers else ""
            rows[sample] = [*itertools.chain(*map(predicted, numbers, scores)), error]
        writer.writerows([_as_text(data.name(n)), *named(data.targets[n]), *rows[n]] for n in sorted(rows))

    with whole_file(path) as file:
        # Spreadsheets know UTF-8 by its mark.
        writer = csv.writer(codecs.getwriter("utf-8-sig")(file, "backslashreplace"), quoting=csv.QUOTE_NONNUMERIC)
        columns = (f"{name}_{column}" for name in profiles for column in ("class", "label", "score"))
        writer.writerow(["sample", "true_class", "true_label", *columns, "error"])
        yield write


def _as_text(text: str) -> str:
    """Escapes what would steer a terminal, and marks what a spreadsheet would run as a formula."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
