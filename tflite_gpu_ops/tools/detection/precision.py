"""COCO's average precision, by pycocotools, and COCO's results file."""

import contextlib
import io
import json
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...files import whole_file
from ..tasks.base import Metrics, Record
from .truth import Id, Truth


class Judged(NamedTuple):
    """One picture's detections and objects, in its pixels."""

    boxes: np.ndarray  # [detection, 4]: left, top, right, bottom
    scores: np.ndarray
    classes: np.ndarray
    truth: Truth

    def coco_boxes(self) -> np.ndarray:
        boxes = self.boxes.astype(np.float64)
        return np.concatenate([boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).clip(0)], 1)


class AveragePrecision(Metrics):
    """`category_id` gives None for a class that the annotations do not have."""

    def __init__(self, name: Callable[[int], str], category_id: Callable[[int], Id | None]) -> None:
        self._name = name
        self._category_id = category_id
        self._pictures: list[Judged] = []
        self._precisions: dict[int, np.ndarray] | None = None

    def update(self, name: str, result: Judged) -> None:
        if result.truth.image_id is None:
            result = result._replace(truth=result.truth._replace(image_id=len(self._pictures)))
        self._pictures.append(result)
        self._precisions = None

    def compute(self) -> dict[str, float]:
        return _summary(np.mean(list(self.precisions().values()), 0), "map")

    def per_class(self) -> list[Record]:
        objects = np.concatenate([x.truth.classes[~x.truth.is_crowd] for x in self._pictures])
        return [
            {"class": number, "label": self._name(number), "objects": int((objects == number).sum())}
            | _summary(precision, "ap")
            for number, precision in self.precisions().items()
        ]

    def curves(self) -> list[tuple[str, np.ndarray]]:
        """Each class's name, and its precision by recall at an IoU of 0.5."""
        return [(self._name(number), precision[0]) for number, precision in self.precisions().items()]

    def precisions(self) -> dict[int, np.ndarray]:
        """For each class that has objects, its precision by [IoU threshold, recall]."""
        if self._precisions is None:
            self._precisions = {number: _precision(number, pictures) for number, pictures in self._by_class().items()}
        if not self._precisions:
            raise ValueError("the annotations have no object to find, so there is no mAP")
        return self._precisions

    def class_shifts(self) -> Counter[int]:
        """For the objects that were found in any class, how far the best detection's class is above theirs."""
        from pycocotools.mask import iou

        shifts: Counter[int] = Counter()
        for x in self._pictures:
            if len(x.boxes) and len(x.truth.boxes):
                hits = iou(x.coco_boxes(), x.truth.boxes, x.truth.is_crowd.tolist()) >= 0.5
                shifts.update((x.classes[hits.argmax(0)] - x.truth.classes)[hits.any(0)].tolist())
        return shifts

    def save(self, path: Path) -> None:
        with whole_file(path) as file:
            separator = b""
            file.write(b"[")
            for x in self._pictures:
                for box, score, number in zip(
                    x.coco_boxes().tolist(), x.scores.tolist(), x.classes.tolist(), strict=True
                ):
                    if (category := self._category_id(number)) is not None:
                        entry = {"image_id": x.truth.image_id, "category_id": category, "bbox": box, "score": score}
                        file.write(separator + json.dumps(entry).encode())
                        separator = b",\n"
            file.write(b"]\n")

    def _by_class(self) -> dict[int, list[Judged]]:
        """The pictures that matter to each class. Equal scores rank by the pictures' ids, as in pycocotools."""
        pictures = defaultdict(list)
        present = set()
        for x in sorted(self._pictures, key=lambda x: (isinstance(x.truth.image_id, str), x.truth.image_id)):
            present.update(x.truth.classes[~x.truth.is_crowd].tolist())
            for number in np.union1d(x.classes, x.truth.classes).tolist():
                pictures[number].append(x)
        return {number: pictures[number] for number in sorted(present)}


def _precision(number: int, pictures: list[Judged]) -> np.ndarray:
    """pycocotools keeps a dict for each box, so it is given one class at a time."""
    from pycocotools.cocoeval import COCOeval

    objects, detections = [], []
    for image, x in enumerate(pictures):
        own = x.truth.classes == number
        for box, is_crowd in zip(x.truth.boxes[own].tolist(), x.truth.is_crowd[own].tolist(), strict=True):
            objects.append({"image_id": image, "bbox": box, "iscrowd": is_crowd})
        own = x.classes == number
        for box, score in zip(x.coco_boxes()[own].tolist(), x.scores[own].tolist(), strict=True):
            detections.append({"image_id": image, "bbox": box, "score": score})
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its progress
        evaluation = COCOeval(_indexed(objects, len(pictures)), _indexed(detections, len(pictures)), "bbox")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]  # objects of all sizes
        evaluation.params.maxDets = evaluation.params.maxDets[-1:]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, 0, 0]


def _indexed(entries: list[dict[str, Any]], images: int) -> Any:
    from pycocotools.coco import COCO

    for number, entry in enumerate(entries, 1):  # it takes the id 0 for "no match"
        entry.update(id=number, category_id=1, area=entry["bbox"][2] * entry["bbox"][3])
    index = COCO()
    index.dataset = {"images": [{"id": n} for n in range(images)], "categories": [{"id": 1}], "annotations": entries}
    index.createIndex()
    return index


def _summary(precision: np.ndarray, key: str) -> dict[str, float]:
    return {key: float(precision.mean()), f"{key}50": float(precision[0].mean())}
