"""The task of detecting objects."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...runtime.model import Model
from ..charts import plot_precision_recall
from ..data.folders import pictures_in
from ..data.geometry import Geometry
from ..drawing import draw_boxes
from ..tasks.base import Annotated, Record, Task, TaskOptions
from .boxes import Detections
from .coco_file import read_coco
from .detector import Detector, is_detector
from .precision import AveragePrecision, Judged
from .tensors import detections_of, each_picture, truth_of
from .truth import Id, Truth, letters
from .yolo_files import read_yolo

# YOLO's thresholds are those of Ultralytics' predict and val. Other detectors have applied their own.
_SHOWN_SCORE = 0.25
_JUDGED_SCORE = 0.001


class Prediction(NamedTuple):
    detections: Detections
    size: tuple[int, int]  # the picture's width and height


class Detection(Task):
    name = "detection"
    result_suffixes = (".json",)

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        for name, value in ("--min-score", options.min_score), ("--max-overlap", options.max_overlap):
            if value is not None and not 0 <= value <= 1:
                raise ValueError(f"{name} takes a number from 0 to 1, not {value}")
        self._detector = Detector(model, options)
        self.letterbox = self._detector.is_yolo
        self._scored = None if options.categories is None else self._classes_named(options.categories)
        self._category_ids: dict[int, Id] | None = None

    @classmethod
    def recognizes(cls, model: Model) -> bool:
        return is_detector(model)

    def decode(self, outputs: Sequence[torch.Tensor], geometries: Sequence[Any]) -> list[Prediction]:
        return self._detected(outputs, geometries, _SHOWN_SCORE, all_classes=False)

    def decode_for_scoring(self, outputs: Sequence[torch.Tensor], geometries: Sequence[Any]) -> list[Prediction]:
        return self._detected(outputs, geometries, _JUDGED_SCORE, all_classes=True)

    def adopt(self, predictions: Any, geometries: Sequence[Any]) -> list[Prediction]:
        adopted = []
        for entry, geometry in zip(each_picture(predictions, len(geometries)), geometries, strict=True):
            found = detections_of(entry, self._detector.class_count)
            found = found.select(found.scores >= (self.options.min_score or -torch.inf)).best()
            adopted.append(Prediction(self._detector.in_picture(found, geometry), (geometry.width, geometry.height)))
        return adopted

    def record(self, prediction: Prediction) -> Record:
        return {"detections": self._records(prediction.detections)}

    def describe(self, prediction: Prediction) -> str:
        parts = (
            "{label} (class {class}, score {score:.3g}, box {} {} {} {})".format(*map(round, x["box"]), **x)
            for x in self._records(prediction.detections)
        )
        return "; ".join(parts) or "no objects"

    def draw(self, picture: Image.Image, prediction: Prediction) -> Image.Image:
        return draw_boxes(picture, self._records(prediction.detections))

    def annotated(self, data: Path, annotations: Path | None) -> Annotated:
        if annotations is None:
            raise ValueError("detection needs --annotations: a COCO .json file, or a folder of YOLO .txt files")
        pictures = pictures_in(data)
        if not pictures:
            raise ValueError(f"{data} has no images")
        read = read_yolo if annotations.is_dir() else read_coco
        truths, self._category_ids, files = read(annotations, pictures, self._detector, self.options)
        names = sorted(truths)
        targets = [self._only_scored(truths[name]) for name in names]
        if all(truth.is_crowd.all() for truth in targets):
            raise ValueError(f"{annotations} has no object to find in these pictures, so there is no mAP")
        return Annotated(data, names, targets.__getitem__, files)

    def targets(self, batch: Any) -> list[Truth]:
        return [self._only_scored(truth_of(x, self._detector, self.options.class_offset)) for x in each_picture(batch)]

    def judge(self, prediction: Prediction, target: Truth) -> Judged:
        if target.size not in (None, prediction.size):
            raise ValueError(
                "the annotations of image {!r} are for {:g}x{:g} pixels, but the picture has {}x{} when it is upright; "
                "it was resized or turned after it was annotated".format(
                    target.image_id, *target.size, *prediction.size
                )
            )
        if target.is_relative:
            target = target._replace(boxes=target.boxes * (prediction.size * 2), is_relative=False)
        boxes, scores, classes = (field.numpy() for field in prediction.detections)
        return Judged(boxes, scores, classes, target)

    def collate(self, predictions: Sequence[Prediction], targets: Sequence[Truth]) -> tuple[Any, Any]:
        """Lists of dicts, as torchmetrics' MeanAveragePrecision takes them."""
        found, known = [], []
        for x in map(self.judge, predictions, targets):
            boxes = np.concatenate([x.truth.boxes[:, :2], x.truth.boxes[:, :2] + x.truth.boxes[:, 2:]], 1)
            found.append(_tensors(boxes=x.boxes, scores=x.scores, labels=x.classes))
            known.append(
                _tensors(boxes=boxes.astype("f"), labels=x.truth.classes, iscrowd=x.truth.is_crowd.astype(int))
            )
        return found, known

    def result_record(self, result: Judged) -> Record:
        return {"detections": self._records(result)}

    def metrics(self) -> AveragePrecision:
        return AveragePrecision(self._detector.name, self._category_id)

    def check(self, totals: Sequence[AveragePrecision]) -> None:
        """Numbers that count from 1, or that skip other classes than the model's, give a low mAP and no error."""
        if self._category_ids is not None or self.options.class_offset is not None:
            return
        shifts = totals[0].class_shifts()
        for shift, count in shifts.most_common(1):
            if shift and count > max(shifts.total() / 3, 2 * shifts[0], 2):
                warnings.warn(
                    f"{count:,} of the {shifts.total():,} objects found have a class {shift:+} from the data's, "
                    f"so the two seem to count differently; pass --class-offset {shift}, or 0 if they do not",
                    stacklevel=1,
                )

    def plot(self, panels: Mapping[str, AveragePrecision], path: Path) -> None:
        plot_precision_recall({title: totals.curves() for title, totals in panels.items()}, path)

    def _detected(
        self, outputs: Sequence[torch.Tensor], geometries: Sequence[Geometry], yolo_score: float, all_classes: bool
    ) -> list[Prediction]:
        min_score = self.options.min_score
        if min_score is None:
            min_score = yolo_score if self._detector.is_yolo else 0
        found = self._detector.detect(outputs, geometries, min_score, self.options.max_overlap, all_classes)
        return [Prediction(x, (at.width, at.height)) for x, at in zip(found, geometries, strict=True)]

    def _records(self, found: Detections | Judged) -> list[Record]:
        return [
            {"label": self._detector.name(number), "class": number, "score": score, "box": box}
            for box, score, number in zip(
                found.boxes.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True
            )
        ]

    def _classes_named(self, names: Sequence[str]) -> set[int]:
        if isinstance(names, str):
            raise TypeError("categories takes a list of names")
        labels = [letters(self._detector.name(number)) for number in range(self._detector.class_count or 0)]
        for name in names:
            if letters(name) not in labels:
                raise ValueError(f"--categories names {name!r}, which is none of the model's labels")
        wanted = set(map(letters, names))
        return {number for number, label in enumerate(labels) if label in wanted}

    def _only_scored(self, truth: Truth) -> Truth:
        return truth if self._scored is None else truth.of_classes(self._scored)

    def _category_id(self, number: int) -> Id | None:
        if self._category_ids is None:
            return number - (self.options.class_offset or 0)
        return self._category_ids.get(number)


def _tensors(**arrays: np.ndarray) -> dict[str, torch.Tensor]:
    return {key: torch.from_numpy(array) for key, array in arrays.items()}
