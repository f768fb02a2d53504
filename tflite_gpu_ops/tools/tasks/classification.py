"""One class for each sample."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...runtime.model import Model, runner_of
from ...runtime.tensor_info import TensorInfo
from ..charts import plot_confusion
from ..classifier import Classifier, UnknownScoresError, find_classifier, last_operator
from ..data.classes import Classes, Numbering
from ..data.datasets import class_numbers
from ..data.folders import class_folders
from ..data.geometry import Geometry
from ..data.labels import all_labels, starts_with_background
from ..data.layout import image_layout
from ..data.streams import ArrayStream
from ..drawing import draw_classes
from .base import Annotated, Record, Task, TaskOptions
from .class_metrics import NO_CLASS, ClassMetrics, Judged, judged

_TOO_FEW = "eval needs a score for each class, or one sigmoid for two classes"


class Classification(Task):
    """A prediction is a row of real scores."""

    name = "classification"
    target_columns = "true_class", "true_label"
    result_columns = "class", "label", "score"

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        self.classifier: Classifier | None = None
        self._gives_probabilities = False
        if options.is_postprocessed:
            self.classes = _classes_of_postprocess(model, options)
        else:
            self.classifier = find_classifier(model, options.labels, options.class_offset, options.scores)
            self.classes = self.classifier.classes
            self._gives_probabilities = _gives_probabilities(model, self.classifier)
        may_lack_background = starts_with_background(self.classes.labels, self.classes.count)
        self._numbering = Numbering([], int(may_lack_background and options.class_offset is None))

    @classmethod
    def recognizes(cls, model: Model) -> bool:
        """Without labels, a softmax or a picture, a vector may as well be a signal."""
        try:
            classifier = find_classifier(model)
        except UnknownScoresError:
            return False
        takes_picture = len(model.inputs) == 1 and _is_picture(model.inputs[0])
        has_classes = takes_picture and classifier.classes.count > 1 and not classifier.output.dynamic_axes - {0}
        return bool(classifier.classes.labels) or _gives_probabilities(model, classifier) or has_classes

    def decode(self, outputs: Sequence[torch.Tensor], geometries: Sequence[Geometry | None]) -> Any:
        assert self.classifier is not None
        return self.classifier.scores(outputs).numpy()

    def adopt(self, decoded: Any, geometries: Sequence[Geometry | None]) -> Any:
        scores = torch.as_tensor(decoded).detach().cpu()
        if not scores.dim() or (not scores.is_floating_point() and scores[0].numel() == 1):
            raise ValueError("postprocess must give each sample's scores, and not its class")
        scores = scores.double().reshape(len(scores), -1)
        self._gives_probabilities = scores.shape[1] == 1
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores, scores], 1)
        if self.classes.labels and scores.shape[1] != self.classes.count:
            raise ValueError(f"postprocess gave {scores.shape[1]} scores, but there are {self.classes.count} labels")
        return scores.numpy()

    def record(self, prediction: np.ndarray) -> Record:
        """No class if a score is NaN. Of equal scores the lowest class comes first."""
        best = [] if np.isnan(prediction).any() else np.argsort(-prediction, kind="stable")[: self.options.top].tolist()
        return {"classes": [{"label": self.classes.name(n), "class": n, "score": float(prediction[n])} for n in best]}

    def describe(self, prediction: np.ndarray) -> str:
        best = self.record(prediction)["classes"]
        listed = "; ".join(f"{x['label']} (class {x['class']}, score {x['score']:.3g})" for x in best)
        return listed or "no class: a score is NaN"

    def draw(self, picture: Image.Image, prediction: np.ndarray) -> Image.Image:
        return draw_classes(picture, [(x["label"], x["score"]) for x in self.record(prediction)["classes"]])

    def annotated(self, data: Path, annotations: Path | None) -> Annotated:
        if annotations:
            raise ValueError("a classifier takes no --annotations: its data has a folder for each class")
        self._check_count()
        filled, empty = filled_folders(data)
        self._numbering = self.classes.of_folders(list(filled), empty)
        return annotated_folders(data, filled, self._numbering.classes)

    def numbered(self, stream: ArrayStream) -> np.ndarray:
        """The model's classes for an array of the data's."""
        self._check_count()
        targets, self._numbering = class_numbers(stream, self.classes)
        return targets

    def targets(self, batch: Any) -> Any:
        numbers = batch.cpu().numpy() if isinstance(batch, torch.Tensor) else np.asarray(batch)
        if numbers.dtype.kind not in "biuf" or not np.isfinite(numbers).all() or (numbers % 1 != 0).any():
            raise ValueError("the targets must be whole class numbers")
        rows = numbers.reshape(len(numbers) if numbers.ndim else 1, -1)
        if rows.shape[1] > 1 and not (np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all()):
            raise ValueError(f"the targets need one class for each sample, but have the shape {list(numbers.shape)}")
        return (rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0]).astype(np.int64) + (self.options.class_offset or 0)

    def judge_all(self, predictions: Any, targets: Sequence[int]) -> list[Judged]:
        numbers, count = np.asarray(targets), predictions.shape[1]
        if count < 2:
            raise ValueError(_TOO_FEW)
        if (strangers := numbers[(numbers < 0) | (numbers >= count)]).size:
            raise ValueError(f"the data has the class {strangers[0]}, but the model 0 to {count - 1}")
        return judged(predictions, numbers, self._gives_probabilities)

    def collate(self, predictions: Any, targets: Sequence[int]) -> tuple[Any, Any]:
        return torch.from_numpy(predictions), torch.from_numpy(np.array(targets))

    def target_record(self, target: int) -> Record:
        return {"true_class": int(target), "true_label": self._label(target)}

    def result_record(self, result: Judged) -> Record:
        number = result.prediction
        found: Record = {"class": None, "label": None, "score": None, "error": "a score is NaN"}
        if number != NO_CLASS:
            found = {"class": number, "label": self._label(number), "score": result.score}
        return self.target_record(result.target) | found | {"correct": result.rank == 0}

    def metrics(self) -> ClassMetrics:
        return ClassMetrics(self.classes)

    def check(self, totals: Sequence[ClassMetrics]) -> None:
        doubt, samples = self._numbering.doubt, totals[0].samples
        if all(x.nan == samples for x in totals):
            raise ValueError(f"the scores of all {samples:,} samples are NaN")
        hits = max(x.correct_if_shifted(doubt) for x in totals)
        if doubt and hits > max(samples / 4, 2 * max(x.top1 for x in totals), 1):
            raise ValueError(
                f"{hits:,} of {samples:,} predictions are one {'above' if doubt > 0 else 'below'} the data's "
                f"class number, so the two seem to count differently; pass --class-offset {doubt}, or 0 if they do not"
            )
        if self._numbering.is_assumed and totals[0].seems_permuted():
            raise ValueError(
                "the model tells the data's classes apart, but does not seem to number them in sorted order; name them "
                "by class number, or pass --labels that match them. To keep the sorted order, pass --class-offset"
            )

    def plot(self, panels: Mapping[str, ClassMetrics], path: Path) -> None:
        counts = {title: metrics.confusion for title, metrics in panels.items()}
        plot_confusion(counts, lambda number: "NaN" if number == NO_CLASS else self.classes.name(number), path)

    def _label(self, number: int) -> str | None:
        return self.classes.name(number) if self.classes.labels else None

    def _check_count(self) -> None:
        if self.classes.count < 2:
            raise ValueError(_TOO_FEW if self.classifier else "with postprocess, pass labels to name the classes")


def filled_folders(root: Path) -> tuple[dict[str, list[str]], list[str]]:
    """The files of each class folder that has any, and the names of the others."""
    folders = class_folders(root)
    filled = {folder: names for folder, names in folders.items() if names}
    if not filled:
        raise ValueError(f"{root} needs a folder of images or .wav files for each class, and has none")
    return filled, [folder for folder in folders if folder not in filled]


def annotated_folders(root: Path, filled: Mapping[str, list[str]], classes: Sequence[int]) -> Annotated:
    targets = np.repeat(classes, list(map(len, filled.values())))
    return Annotated(root, [name for names in filled.values() for name in names], targets.item)


def _is_picture(info: TensorInfo) -> bool:
    """A single row or column of features is none."""
    layout = image_layout(info)
    if layout is None:
        return False
    return all(
        info.shape[axis] > 1 or axis in info.dynamic_axes for axis in (layout.height_axis, layout.height_axis + 1)
    )


def _gives_probabilities(model: Model, classifier: Classifier) -> bool:
    last = last_operator(runner_of(model).subgraph, classifier.position).name
    return last == "SOFTMAX" or (last == "LOGISTIC" and math.prod(classifier.output.shape) == 1)


def _classes_of_postprocess(model: Model, options: TaskOptions) -> Classes:
    if options.labels:
        labels = all_labels(options.labels)
        return Classes(len(labels), labels, options.class_offset)
    if Classification.recognizes(model):
        return find_classifier(model, offset=options.class_offset).classes
    return Classes(0, None, options.class_offset)
