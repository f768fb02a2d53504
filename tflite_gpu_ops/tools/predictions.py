"""The CSV file of an evaluation, with a row for each sample."""

import codecs
import contextlib
import csv
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..files import whole_file
from .judging import Outcome
from .tasks.base import Task

SUFFIXES = ".csv", ".txt"


@contextlib.contextmanager
def predictions_file(path: Path | None, profiles: Sequence[str], task: Task) -> Iterator[Callable[[Outcome], None]]:
    """Gives a function that adds the rows of a batch."""
    if path is None:
        yield lambda outcome: None
        return

    def write(outcome: Outcome) -> None:
        for sample in outcome.samples:
            records = [task.result_record(result) for result in sample.results] or [{}] * len(profiles)
            truth = sample.truth or records[0]
            error = sample.failure or next((record["error"] for record in records if "error" in record), "")
            found = [record.get(column) for record in records for column in task.result_columns]
            writer.writerow(map(_cell, [sample.name, *map(truth.get, task.target_columns), *found, error]))

    with whole_file(path) as file:
        # Spreadsheets know UTF-8 by its mark.
        writer = csv.writer(codecs.getwriter("utf-8-sig")(file, "backslashreplace"), quoting=csv.QUOTE_NONNUMERIC)
        columns = (f"{name}_{column}" for name in profiles for column in task.result_columns)
        writer.writerow(["sample", *task.target_columns, *columns, "error"])
        yield write


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.7g}")
    return _as_text(value or "") if isinstance(value, str | None) else value


def _as_text(text: str) -> str:
    """Escapes what would steer a terminal, and marks what a spreadsheet would run as a formula."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
