"""Reads YOLO's annotations: a text file for each picture, with a line for each object."""

import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from ..data.folders import files_in
from ..data.labels import fitted_labels, read_label_text
from ..tasks.base import TaskOptions
from .detector import Detector, count_names
from .truth import Annotations, Id, Truth, class_by_number, classes_by_name

_NAME_FILES = "classes.txt", "obj.names", "data.yaml", "dataset.yaml"
_MARGIN = 0.5  # of the picture, that a point may lie outside it. Pixels lie much farther


def read_yolo(folder: Path, pictures: Sequence[str], detector: Detector, options: TaskOptions) -> Annotations:
    """A picture without a file has no objects."""
    files = _paired(folder, pictures)
    tables = {picture: _table(file) for picture, file in files.items()}
    used = {int(number): files[picture] for picture, table in tables.items() for number in np.unique(table[:, 0])}
    names_file = _names_file(folder) if detector.labels and options.class_offset is None else None
    if names_file:
        classes = _classes_by_name(names_file, used, detector, options)
    else:
        classes = _classes_by_number(used, detector, options)
    truths = {}
    for picture, image_id in zip(pictures, _image_ids(pictures), strict=True):
        table = tables.get(picture, np.zeros((0, 5)))
        numbers = np.array([classes.get(int(number), -1) for number in table[:, 0]], np.int64)
        kept = numbers >= 0
        truths[picture] = Truth(image_id, table[kept, 1:], numbers[kept], np.zeros(kept.sum(), bool), is_relative=True)
    if names_file:
        return Annotations(truths, {number: key for key, number in classes.items()}, [*files.values(), names_file])
    return Annotations(truths, None, list(files.values()))


def _paired(folder: Path, pictures: Sequence[str]) -> dict[str, Path]:
    """The file of each picture that has one: the same path, but for its extension and perhaps its letter case."""
    by_stem = defaultdict(list)
    for name in files_in(folder, lambda name: name.lower().endswith(".txt")):
        by_stem[_folded(_stem(name))].append(name)
    paired = {}
    for picture in pictures:
        names = by_stem[_folded(_stem(picture))]
        names = [name for name in names if _stem(name) == _stem(picture)] or names
        if len(names) > 1:
            raise ValueError(f"the annotations of {picture!r} may be {names[0]!r} or {names[1]!r}")
        if names:
            paired[picture] = names[0]
    if not paired:
        raise ValueError(f"{folder} has no .txt file that is named as one of the pictures, such as {pictures[0]!r}")
    strays = {name for names in by_stem.values() for name in names}.difference(paired.values(), _NAME_FILES)
    if strays:
        message = f"{len(strays):,} file(s) in {folder}, such as {min(strays)!r}, have no picture, and are left out"
        warnings.warn(message, stacklevel=1)
    return {picture: folder / name for picture, name in paired.items()}


def _table(path: Path) -> np.ndarray:
    """A row for each object: its class, left, top, width and height."""
    rows = []
    for number, line in enumerate(read_label_text(path).splitlines(), 1):
        try:
            if line.strip():
                rows.append(_row(line))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return np.array(rows, np.float64).reshape(-1, 5)


def _row(line: str) -> list[float]:
    number, *values = map(float, line.split())
    if not (number.is_integer() and 0 <= number < 2**31):
        raise ValueError(f"{number:g} is no class number")
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"a box has 4 numbers after its class, and a polygon 6, 8 or more, but this has {len(values)}")
    if not all(-_MARGIN <= value <= 1 + _MARGIN for value in values):
        raise ValueError("its coordinates are not fractions of the picture, from 0 to 1")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return [number, min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    x, y, width, height = values
    if min(width, height) < 0:
        raise ValueError("its box has a negative size")
    return [number, x - width / 2, y - height / 2, width, height]


def _names_file(folder: Path) -> Path | None:
    """Tools put it among the annotations, or at the top of a data set, as for labels/val or valid/labels."""
    folder = folder.resolve()
    places = [folder]
    if "labels" in (folder.name.lower(), folder.parent.name.lower()):
        places += folder.parents[:2]
    return next((place / name for place in places for name in _NAME_FILES if (place / name).is_file()), None)


def _classes_by_name(path: Path, used: Mapping[int, Path], detector: Detector, options: TaskOptions) -> dict[Id, int]:
    text = read_label_text(path)
    try:
        count = count_names(text)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    names: dict[Id, str] = dict(enumerate(fitted_labels(text, str(path), count, None)))
    for number, file in used.items():
        if number not in names:
            raise ValueError(f"{file} has a class {number}, but {path} names only 0 to {count - 1}")
    return classes_by_name(names, used, detector, options.categories, path)


def _classes_by_number(used: Mapping[int, Path], detector: Detector, options: TaskOptions) -> dict[Id, int]:
    classes: dict[Id, int] = {}
    for number, file in used.items():
        try:
            classes[number] = class_by_number(number, options.class_offset, detector)
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
    return classes


def _image_ids(pictures: Sequence[str]) -> Sequence[Id]:
    """Numbers where the names are, as COCO's own pictures have them."""
    stems = [_stem(picture) for picture in pictures]
    if all(map(str.isdecimal, stems)) and len(set(map(int, stems))) == len(stems):
        return [int(stem) for stem in stems]
    return stems if len(set(stems)) == len(stems) else pictures


def _stem(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
