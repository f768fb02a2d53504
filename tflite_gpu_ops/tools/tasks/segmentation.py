"""A class for each pixel."""

import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...runtime.model import Model
from ..charts import plot_confusion
from ..data.classes import Classes
from ..data.geometry import Geometry
from ..data.labels import all_labels
from ..data.masks import IGNORED, paired, read_mask
from ..drawing import draw_mask
from ..segmenter import MOST_CLASSES, find_mask_output, likeliest_classes, mask_classes, mask_outputs
from .base import Annotated, Metrics, Record, Task, TaskOptions

UNSEEN = -1  # the class of a pixel that a crop kept from the model

Confusion = Counter[tuple[int, int]]  # pixels by true and predicted class


class ClassMap(NamedTuple):
    classes: np.ndarray  # over the model's input, at any resolution
    geometry: Geometry

    def over_picture(self, height: int, width: int) -> np.ndarray:
        """The classes over the whole picture, at this resolution. Each pixel takes the class at its centre."""
        g = self.geometry
        across = self.classes.shape[1] / g.input_width
        down = self.classes.shape[0] / g.input_height
        right = g.offset_x + g.width * g.scale_x
        bottom = g.offset_y + g.height * g.scale_y
        box = [round(x, 6) for x in (g.offset_x * across, g.offset_y * down, right * across, bottom * down)]
        image = Image.fromarray(self.classes.astype(np.int32))
        return np.asarray(image.transform((width, height), Image.Transform.EXTENT, box, fillcolor=UNSEEN))


class Mask(NamedTuple):
    name: str  # for errors
    pixels: np.ndarray


class Judged(NamedTuple):
    confusion: Confusion
    ignored: int


class Segmentation(Task):
    name = "segmentation"
    result_columns = "miou", "pixel_accuracy"

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        if options.is_postprocessed:
            labels = all_labels(options.labels) if options.labels else None
            self.classes = Classes(len(labels) if labels else MOST_CLASSES, labels, options.class_offset)
        else:
            self._output = find_mask_output(model, options.scores)
            self.classes = mask_classes(model, self._output, options.labels, options.class_offset)
        if self.classes.count > MOST_CLASSES:
            raise ValueError(f"{self.classes.count:,} classes are past the limit of {MOST_CLASSES:,} for masks")

    @classmethod
    def recognizes(cls, model: Model) -> bool:
        return any(output.is_certain for output in mask_outputs(model))

    def decode(self, outputs: Sequence[torch.Tensor], geometries: Sequence[Geometry | None]) -> list[ClassMap]:
        return self._class_maps(self._output.class_maps(outputs), geometries)

    def adopt(self, decoded: Any, geometries: Sequence[Geometry | None]) -> list[ClassMap]:
        y = torch.as_tensor(decoded).detach()
        if y.dim() == 4 and y.is_floating_point() and y.shape[1] > 1:
            y = likeliest_classes(y.movedim(1, -1), 0)
        if y.dim() != 3 or y.is_floating_point():
            raise ValueError(
                "postprocess must give whole classes as [samples, height, width], "
                f"or scores as [samples, classes, height, width]; it gave {y.dtype}{list(y.shape)}"
            )
        return self._class_maps(y, geometries)

    def record(self, prediction: ClassMap) -> Record:
        """The mask is in runs of one class, row by row."""
        size = prediction.geometry.height, prediction.geometry.width
        flat = prediction.over_picture(*size).ravel()
        starts = np.flatnonzero(np.diff(flat, prepend=UNSEEN - 1))
        mask = {
            "size": list(size),
            "classes": flat[starts].tolist(),
            "lengths": np.diff(starts, append=flat.size).tolist(),
        }
        areas = np.bincount(flat[flat != UNSEEN])
        largest = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)].tolist()
        segments = [
            {"label": self.classes.name(n), "class": n, "pixels": int(areas[n]), "share": float(areas[n] / flat.size)}
            for n in largest
        ]
        return {"segments": segments, "mask": mask}

    def describe(self, prediction: ClassMap) -> str:
        largest = self.record(prediction)["segments"][: self.options.top]
        return "; ".join(f"{x['label']} (class {x['class']}, {x['share']:.1%} of the pixels)" for x in largest)

    def draw(self, picture: Image.Image, prediction: ClassMap) -> Image.Image:
        return draw_mask(picture, prediction.over_picture(picture.height, picture.width), self.classes.name)

    def annotated(self, data: Path, annotations: Path | None) -> Annotated:
        if annotations is None:
            raise ValueError("a segmenter needs a folder of masks; pass it as --annotations")
        pictures, masks = paired(data, annotations)
        names = np.array([os.fsencode(name) for name in masks])  # a list's strings would be copied to each worker
        sources = (annotations / os.fsdecode(name) for name in names)
        return Annotated(data, pictures, functools.partial(_mask_at, annotations, names), sources)

    def targets(self, batch: Any) -> list[Mask]:
        masks = [x.cpu().numpy() if isinstance(x, torch.Tensor) else np.asarray(x) for x in batch]
        return [Mask("a mask", _plane(mask)) for mask in masks]

    def judge(self, prediction: ClassMap, target: Mask) -> Judged:
        pixels, g = target.pixels, prediction.geometry
        if g.height != g.width and pixels.shape == (g.width, g.height):
            raise ValueError(
                f"{target.name} is {g.height}x{g.width} and its picture {g.width}x{g.height}: one is turned"
            )
        is_labelled = pixels != IGNORED
        truth = pixels[is_labelled].astype(np.int64) + (self.options.class_offset or 0)
        if (strangers := pixels[is_labelled][(truth < 0) | (truth >= self.classes.count)]).size:
            raise ValueError(
                f"{target.name} has the value {strangers[0]}, but the model's classes are 0 to {self.classes.count - 1}"
            )
        predicted = prediction.over_picture(*pixels.shape)[is_labelled]
        is_seen = predicted != UNSEEN
        width = int(predicted.max(initial=0)) + 1
        counts = np.bincount(truth[is_seen] * width + predicted[is_seen])
        confusion = Counter({divmod(key, width): int(counts[key]) for key in np.flatnonzero(counts).tolist()})
        return Judged(confusion, pixels.size - truth.size)

    def collate(self, predictions: Sequence[ClassMap], targets: Sequence[Mask]) -> tuple[Any, Any]:
        """Lists, if the masks differ in size."""
        masks = [torch.tensor(x.pixels.astype(np.int64)) for x in targets]
        maps = [torch.tensor(x.over_picture(*mask.shape)).long() for x, mask in zip(predictions, masks, strict=True)]
        return (torch.stack(maps), torch.stack(masks)) if len({x.shape for x in masks}) == 1 else (maps, masks)

    def result_record(self, result: Judged) -> Record:
        return _scores(result.confusion) if result.confusion else dict.fromkeys(self.result_columns)

    def metrics(self) -> "PixelMetrics":
        return PixelMetrics(self.classes)

    def check(self, totals: Sequence["PixelMetrics"]) -> None:
        truths = {truth for truth, _ in totals[0].confusion}
        if not truths:
            raise ValueError(f"no pixel of the masks counts: {IGNORED} is ignored")
        if self.classes.count == 2 and truths == {0} and totals[0].ignored:
            raise ValueError(f"the masks have only 0 and {IGNORED}, and {IGNORED} is ignored; save the object as 1")

    def plot(self, panels: Mapping[str, "PixelMetrics"], path: Path) -> None:
        plot_confusion({title: metrics.confusion for title, metrics in panels.items()}, self.classes.name, path)

    def _class_maps(self, maps: torch.Tensor, geometries: Sequence[Geometry | None]) -> list[ClassMap]:
        low, high = map(int, maps.long().aminmax())
        if low < 0 or high >= self.classes.count:
            raise ValueError(f"the model gave classes from {low} to {high}, but there are {self.classes.count}")
        planes = maps.to(torch.int16).cpu().numpy()
        if len(planes) != len(geometries):
            raise ValueError(f"there are {len(planes)} maps of classes for {len(geometries)} pictures")
        _, height, width = planes.shape
        whole = Geometry(height, width, height, width, 1, 1, 0, 0)
        return [ClassMap(x, g or whole) for x, g in zip(planes, geometries, strict=True)]


class PixelMetrics(Metrics):
    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self.confusion: Confusion = Counter()
        self.ignored = 0

    def update(self, name: str, result: Judged) -> None:
        self.confusion.update(result.confusion)
        self.ignored += result.ignored

    def compute(self) -> dict[str, float]:
        return _scores(self.confusion)

    def per_class(self) -> list[Record]:
        return [{"class": n, "label": self._classes.name(n), **areas} for n, areas in _overlaps(self.confusion).items()]


def _overlaps(confusion: Confusion) -> dict[int, Record]:
    """For each class that occurs in truth or prediction."""
    truths: Counter[int] = Counter()
    answers: Counter[int] = Counter()
    for (truth, predicted), count in confusion.items():
        truths[truth] += count
        answers[predicted] += count
    return {
        n: {
            "iou": confusion[n, n] / (truths[n] + answers[n] - confusion[n, n]),
            "pixels": truths[n],
            "predicted": answers[n],
            "correct": confusion[n, n],
        }
        for n in sorted({*truths, *answers})
    }


def _scores(confusion: Confusion) -> dict[str, float]:
    classes = _overlaps(confusion).values()
    return {
        "miou": sum(x["iou"] for x in classes) / len(classes),
        "pixel_accuracy": sum(x["correct"] for x in classes) / confusion.total(),
    }


def _mask_at(folder: Path, names: np.ndarray, position: int) -> Mask:
    path = folder / os.fsdecode(names[position])
    return Mask(f"the mask {path}", read_mask(path))


def _plane(mask: np.ndarray) -> np.ndarray:
    if mask.ndim == 3 and 1 in (mask.shape[0], mask.shape[2]):
        mask = mask[0] if mask.shape[0] == 1 else mask[..., 0]
    if mask.ndim != 2:
        raise ValueError(f"a mask needs a class for each pixel, but has the shape {list(mask.shape)}")
    if mask.dtype.kind not in "biu" and not (mask.dtype.kind == "f" and (mask % 1 == 0).all()):
        raise ValueError("a mask needs whole class numbers; ToTensor scales them, and PILToTensor does not")
    return mask
