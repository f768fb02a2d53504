"""Reads the boxes of a COCO annotations file."""

import json
import math
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ..tasks.base import TaskOptions
from .detector import Detector
from .truth import Annotations, Id, Truth, class_by_number, classes_by_name

_MOST_FOLDERS = 32  # that tell two paths apart
_KEYS = {"images", "annotations", "categories", "id", "file_name", "width", "height", "name"}
_KEYS |= {"image_id", "category_id", "bbox", "iscrowd"}


class _Object(NamedTuple):
    category: Id
    box: list[float]
    is_crowd: bool


def read_coco(path: Path, pictures: Sequence[str], detector: Detector, options: TaskOptions) -> Annotations:
    """Of `pictures`, those that the file lists."""
    content = _content(path)
    try:
        categories = {key: str(x["name"]) for key, x in _by_id(content["categories"], "categories").items()}
        images = _by_id(content["images"], "images")
        objects = _objects(content["annotations"], images, categories)
        names = _located({key: str(image["file_name"]) for key, image in images.items()}, pictures)
        sizes = {key: _size(images[key]) for key in names}
    except KeyError as error:
        raise ValueError(f"{path} is not COCO's annotations: the key {error} is missing") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    used = {x.category for key in names for x in objects[key]}
    classes = _classes(categories, used, detector, options, path)
    truths = {}
    for key, name in names.items():
        kept = [x for x in objects[key] if x.category in classes]
        boxes = np.array([x.box for x in kept], np.float64).reshape(-1, 4)
        numbers = np.array([classes[x.category] for x in kept], np.int64)
        truths[name] = Truth(key, boxes, numbers, np.array([x.is_crowd for x in kept], bool), size=sizes[key])
    return Annotations(truths, {number: key for key, number in classes.items()}, [path])


def _content(path: Path) -> dict[str, Any]:
    def without_masks(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:  # which are most of a file
        return {key: value for key, value in pairs if key in _KEYS}

    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=without_masks)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not COCO's annotations, which have images, annotations and categories")
    return content


def _by_id(entries: Sequence[Mapping[str, Any]], kind: str) -> dict[Id, Mapping[str, Any]]:
    found: dict[Id, Mapping[str, Any]] = {}
    for entry in entries:
        if found.setdefault(entry["id"], entry) != entry:
            raise ValueError(f"two {kind} have the id {entry['id']!r}")
    return found


def _objects(
    annotations: Sequence[Mapping[str, Any]], images: Mapping[Id, Any], categories: Mapping[Id, str]
) -> dict[Id, list[_Object]]:
    objects = defaultdict(list)
    for position, entry in enumerate(annotations):
        name = f"annotation {entry.get('id', position)!r}"
        for key, listed in ("image_id", images), ("category_id", categories):
            if entry[key] not in listed:
                raise ValueError(f"{name} has the {key} {entry[key]!r}, which the file does not list")
        box = [float(number) for number in entry["bbox"]]
        if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
            raise ValueError(f"{name} has the bbox {box[:8]}, which is not left, top, width and height")
        objects[entry["image_id"]].append(_Object(entry["category_id"], box, bool(int(entry.get("iscrowd") or 0))))
    return objects


def _size(image: Mapping[str, Any]) -> tuple[float, float] | None:
    width, height = (float(image.get(key) or 0) for key in ("width", "height"))
    return (width, height) if width > 0 and height > 0 else None


def _located(file_names: Mapping[Id, str], pictures: Sequence[str]) -> dict[Id, str]:
    """Each image's picture: the one with its very path, or else one of the two paths is the end of the other."""
    exact = set(pictures)
    by_path = defaultdict(list)
    by_ending = defaultdict(list)
    for picture in sorted(exact.difference(file_names.values())):
        endings = _endings(picture)
        by_path[endings[0]].append(picture)
        for ending in endings:
            by_ending[ending].append(picture)
    found: dict[str, Id] = {}
    missing = []
    for key, name in file_names.items():
        endings = _endings(name)
        choices = [[name] if name in exact else [], *map(by_path.get, endings), *map(by_ending.get, endings[:1])]
        matches = next(filter(None, choices), [])
        if len(matches) > 1:
            raise ValueError(f"the image {name!r} may be {matches[0]!r} or {matches[1]!r}")
        if not matches:
            missing.append(name)
        elif found.setdefault(matches[0], key) != key:
            raise ValueError(f"the images {found[matches[0]]!r} and {key!r} are both the picture {matches[0]!r}")
    if not found:
        raise ValueError("none of its images is in the folder" + (f"; it lists {missing[0]!r}" if missing else ""))
    if missing:
        message = (
            f"{len(missing):,} annotated image(s), such as {missing[0]!r}, are not in the folder, and are left out"
        )
        warnings.warn(message, stacklevel=1)
    if unlisted := sorted(exact.difference(found)):
        message = f"{len(unlisted):,} image(s), such as {unlisted[0]!r}, are not in the annotations, and are left out"
        warnings.warn(message, stacklevel=1)
    return {key: picture for picture, key in found.items()}


def _endings(name: str) -> list[tuple[str, ...]]:
    """The path without its letter case, and then with fewer and fewer of its folders."""
    parts = PurePosixPath(unicodedata.normalize("NFC", name).casefold().replace("\\", "/")).parts[-_MOST_FOLDERS:]
    return [parts[start:] for start in range(len(parts))]


def _classes(
    categories: Mapping[Id, str], used: set[Id], detector: Detector, options: TaskOptions, path: Path
) -> dict[Id, int]:
    if detector.labels:
        return classes_by_name(categories, used, detector, options.categories, path)
    if options.class_offset is None:
        raise ValueError(
            "COCO's categories find their classes by name, and the model has no labels; pass --labels, "
            "or --class-offset N if each class is its category's id plus N"
        )
    try:
        return {key: class_by_number(int(key), options.class_offset, detector) for key in used}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
