"""A name for each of a model's classes, from a file or from inside the model."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from ...importer.metadata import AppendedTexts
from ...runtime.model import Model, runner_of
from .label_formats import parse_names

_BACKGROUNDS = "background", "dummy", "???", "unlabeled"
_IMAGENET_WITH_BACKGROUND = 1001
_MAX_BYTES = 2**24
_MOST_CLASSES = 2**20


def label_text(labels: Path | Sequence[str]) -> str:
    """The text of a file, or one that spells these names."""
    return read_label_text(labels) if isinstance(labels, Path) else json.dumps(list(labels))


def label_source(labels: Path | Sequence[str] | None) -> str:
    return str(labels) if isinstance(labels, Path) else "the list of labels"


def all_labels(labels: Path | Sequence[str]) -> list[str]:
    """The names, where no output says how many classes there are."""
    if not isinstance(labels, Path):
        return list(labels)
    text = read_label_text(labels)
    try:
        names = parse_names(text, max(len(text.strip().splitlines()), 2))
    except ValueError as error:
        raise ValueError(f"{labels}: {error}") from None
    count = len(names) if isinstance(names, list) else max(names, default=0) + 1
    if count > _MOST_CLASSES:
        raise ValueError(f"{labels} is past the limit of {_MOST_CLASSES:,} classes")
    return names if isinstance(names, list) else [names.get(n, f"class {n}") for n in range(count)]


def read_label_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{path} is past the limit of {_MAX_BYTES:,} bytes for labels")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the labels are not UTF-8 text") from None


def embedded_label_texts(model: Model) -> list[list[str]]:
    """For each output, the texts inside the model that may name its classes, the likeliest first."""
    metadata = model.metadata
    if metadata and metadata.labels:
        # An empty line stands for a class there, as TFLite's own libraries read it.
        stated = (None if output.holds_classes else output.labels for output in metadata.outputs)
        return [["\n".join(x or f"class {n}" for n, x in enumerate(names))] if names else [] for names in stated]
    appended, texts = AppendedTexts(runner_of(model).content), []
    names = (name for name in appended.names if name.lower().endswith((".txt", ".csv", ".json", ".yaml")))
    for name in sorted(names, key=lambda name: "label" not in name.lower()):
        if "vocab" not in name.lower():
            with contextlib.suppress(ValueError):  # nothing says that it holds labels
                texts.append(appended.read(name))
    return [texts] * len(model.outputs)


def fitted_labels(text: str, source: str, classes: int, offset: int | None) -> list[str]:
    """One name for each class. A class that a numbered file leaves out is called "class N"."""
    try:
        names = parse_names(text, classes)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    if isinstance(names, dict):
        first, last = min(names, default=0), max(names, default=0)
        is_unbroken = first <= 1 and len(names) == last - first + 1
        if names and not (is_unbroken and len(names) in (classes - (first == 0), classes, classes + 1)):
            if last >= classes:
                raise ValueError(f"{source} names class {last}, but the model's classes are 0 to {classes - 1}")
            return [names.get(n, f"class {n}" if n or not is_unbroken else "background") for n in range(classes)]
        names = [name for _, name in sorted(names.items())]
    if len(names) == classes + 1 and is_background(names[0]):
        return names[1:]
    if len(names) == classes - 1 and offset == 0:
        return [*names, f"class {classes - 1}"]
    if len(names) == classes - 1 and (
        offset == 1 or (classes == _IMAGENET_WITH_BACKGROUND and not is_background(names[0]))
    ):
        return ["background", *names]
    if len(names) == classes:
        return names
    hints = {1: "; is one line a title?", -1: "; if its first is a background class, pass --class-offset 1"}
    raise ValueError(
        f"{source} has {len(names)} labels, but the model has {classes} classes{hints.get(len(names) - classes, '')}"
    )


def starts_with_background(labels: list[str] | None, classes: int) -> bool:
    return is_background(labels[0]) if labels else classes == _IMAGENET_WITH_BACKGROUND


def is_background(name: str) -> bool:
    return name.strip("_ ").lower() in _BACKGROUNDS
