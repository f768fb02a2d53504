"""The objects that a picture is known to hold, and the classes that an annotation's categories stand for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.labels import is_background
from .detector import Detector

Id = int | str


class Truth(NamedTuple):
    image_id: Id | None  # in COCO's results file
    boxes: np.ndarray  # [object, 4]: left, top, width, height
    classes: np.ndarray
    is_crowd: np.ndarray
    is_relative: bool = False  # the boxes are fractions of the picture, not pixels
    size: tuple[float, float] | None = None  # the width and height that the annotations state

    def of_classes(self, classes: Iterable[int]) -> "Truth":
        kept = np.isin(self.classes, list(classes))
        return self._replace(boxes=self.boxes[kept], classes=self.classes[kept], is_crowd=self.is_crowd[kept])


class Annotations(NamedTuple):
    pictures: dict[str, Truth]  # by their paths from the data's folder
    category_ids: dict[int, Id] | None  # by class; None if the annotations give the model's numbers
    files: list[Path]


def classes_by_name(
    categories: Mapping[Id, str], used: Iterable[Id], detector: Detector, wanted: Sequence[str] | None, source: Path
) -> dict[Id, int]:
    """A category that has objects must find a class, unless it is not `wanted`. No two share one."""
    used = set(used)
    keys = None if wanted is None else set(map(letters, wanted))
    by_letters = defaultdict(list)
    for number, label in enumerate(detector.labels or ()):
        by_letters[letters(label)].append(number)
    found: dict[int, Id] = {}
    unknown = []
    # Some tools add an empty parent category with the name of a real one.
    for key in sorted(categories, key=lambda key: key not in used):
        name = categories[key]
        if keys is not None and letters(name) not in keys:
            continue
        matches = by_letters[letters(name)]
        matches = [number for number in matches if detector.name(number) == name] or matches
        if len(matches) == 1 and matches[0] not in found:
            found[matches[0]] = key
        elif key in used and not matches:
            unknown.append(name)
        elif key in used:
            rivals = f"the labels of classes {matches}" if matches[1:] else f"category {found[matches[0]]!r} too"
            raise ValueError(f"{source}: the name {name!r} of category {key!r} matches {rivals}")
    if unknown:
        names = ", ".join(map(repr, unknown[:5])) + (f" and {len(unknown) - 5} more" if unknown[5:] else "")
        raise ValueError(
            f"{source}: the model has no label for {names}; rename the category, pass --labels that match, "
            "or name those to score with --categories"
        )
    return {key: number for number, key in found.items()}


def class_by_number(number: int, offset: int | None, detector: Detector) -> int:
    """The model's class for a number in the data."""
    shifted = number + (offset or 0)
    count = detector.class_count
    if shifted < 0 or (count is not None and shifted >= count):
        classes = "start at 0" if count is None else f"are 0 to {count - 1}"
        raise ValueError(
            f"there is a class {shifted}, but the model's {classes}; if they differ by one, pass --class-offset"
        )
    if is_background(detector.name(shifted)):
        raise ValueError(
            f"class {shifted} is {detector.name(shifted)!r} in the model, so the two count their classes differently"
        )
    return shifted


def letters(name: str) -> str:
    """A name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).casefold()) or name
