"""Tells which kind of detector a model is and what its classes are called, and turns its outputs into boxes."""

import ast
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...importer.metadata import AppendedTexts
from ...runtime.model import Model, runner_of
from ..data.geometry import Geometry
from ..data.label_formats import parse_names
from ..data.labels import embedded_label_texts, fitted_labels, label_source, label_text
from ..data.layout import image_layout
from ..tasks.base import TaskOptions
from . import yolo
from .boxes import Detections
from .ssd import SsdOutputs, has_ssd_shapes, stated_classes
from .values import LayoutError

LAYOUTS = "ssd", "yolov5", "yolov8", "end-to-end"
_MOST_CLASSES = 2**20
_EXPORT_NOTES = "metadata.json", "meta.txt", "temp_meta.txt"  # which Ultralytics' exporters append


class Detector:
    layout: SsdOutputs | yolo.YoloOutput | None = None  # None if the user decodes the outputs
    class_count: int | None = None  # only some layouts state it
    labels: list[str] | None

    def __init__(self, model: Model, options: TaskOptions) -> None:
        if options.layout not in (None, *LAYOUTS):
            raise ValueError(f"the layout must be one of {', '.join(LAYOUTS)}, not {options.layout!r}")
        self._outputs = model.outputs
        texts = _label_texts(model, options.labels)
        if not options.is_postprocessed:
            self._find_layout(model, options.layout, texts)
        self.labels = self._fitted(texts, options)
        if self.labels:
            self.class_count = len(self.labels)

    def _find_layout(self, model: Model, layout: str | None, texts: Sequence[str]) -> None:
        size = _input_size(model)
        if size is None:
            raise LayoutError("a detector has one input, which is a picture")
        if layout == "ssd" or (layout is None and has_ssd_shapes(model)):
            self.layout = SsdOutputs.of(model)
            self.class_count = stated_classes(model, self.layout)
        else:
            self.layout = _yolo_output(model, size, layout, texts)
            self.class_count = self.layout.classes

    @property
    def is_yolo(self) -> bool:
        return isinstance(self.layout, yolo.YoloOutput)

    def name(self, number: int) -> str:
        return self.labels[number] if self.labels else str(number)

    def detect(
        self,
        outputs: Sequence[torch.Tensor],
        geometries: Sequence[Geometry],
        min_score: float,
        max_overlap: float,
        all_classes: bool,
    ) -> list[Detections]:
        """Each picture's detections, the best first, in its own pixels and on the CPU. The inputs have one size."""
        size = torch.tensor([geometries[0].input_width, geometries[0].input_height])
        if isinstance(self.layout, SsdOutputs):
            samples = zip(*(y.cpu() for y in outputs), strict=True)
            found = [self.layout.decode(self._outputs, x, size, self.class_count, min_score) for x in samples]
        else:
            assert self.layout is not None
            found = self.layout.decode(
                self._outputs[0],
                outputs[0],
                size,
                self.class_count,
                min_score=min_score,
                max_overlap=max_overlap,
                all_classes=all_classes,
            )
        return [self.in_picture(x, geometry) for x, geometry in zip(found, geometries, strict=True)]

    def in_picture(self, found: Detections, geometry: Geometry) -> Detections:
        """As the families' own tools do, this clips YOLO's boxes, which may reach into the padding, and not SSD's."""
        boxes = geometry.to_picture(found.boxes.cpu())
        if self.is_yolo:
            boxes = boxes.clamp(min=0).minimum(torch.tensor([geometry.width, geometry.height] * 2))
        return Detections(boxes, found.scores.cpu(), found.classes.cpu())

    def _fitted(self, texts: Sequence[str], options: TaskOptions) -> list[str] | None:
        """The user's labels must fit. Of the texts inside the model, the first that does is taken."""
        source = label_source(options.labels)
        for text in texts:
            try:
                return fitted_labels(text, source, self.class_count or count_names(text), options.class_offset)
            except ValueError:
                if options.labels:
                    raise
        return None


def is_detector(model: Model) -> bool:
    size = _input_size(model)
    if size is None:
        return False
    if len(model.outputs) != 1:
        return has_ssd_shapes(model)
    notes = _export_notes(model)
    if "task" in notes:
        return notes["task"] == "detect"
    return any(x.rows > x.columns and x.fits_grids(size) for x in yolo.readings(model.outputs[0]))


def count_names(text: str) -> int:
    """The number of classes that a text names, where nothing else says how many there are."""
    names = parse_names(text, max(len(text.strip().splitlines()), 2))
    if isinstance(names, list) or sorted(names) == list(range(1, len(names) + 1)):
        return len(names)
    if max(names) >= _MOST_CLASSES:
        raise ValueError(f"the labels are past the limit of {_MOST_CLASSES:,} classes")
    return max(names) + 1


def _input_size(model: Model) -> tuple[int, ...] | None:
    layout = image_layout(model.inputs[0]) if len(model.inputs) == 1 else None
    return model.inputs[0].shape[layout.height_axis :][:2] if layout else None


def _yolo_output(model: Model, size: Sequence[int], layout: str | None, texts: Sequence[str]) -> yolo.YoloOutput:
    if len(model.outputs) != 1 or not yolo.readings(model.outputs[0]):
        shapes = ", ".join(str(list(info.shape)) for info in model.outputs)
        raise LayoutError(
            f"the outputs {shapes} are neither SSD's four nor YOLO's one; "
            "decode them with a postprocess function in tgo.evaluate"
        )
    notes = _export_notes(model)
    if notes.get("task", "detect") != "detect" or notes.get("head") == "RTDETRDecoder":
        raise LayoutError(f"the model's metadata says that it is a {notes.get('head', notes.get('task'))!r} model")
    if layout is None and notes.get("end2end") is True:
        layout = "end-to-end"
    counts = set()
    for text in texts:
        with contextlib.suppress(ValueError):
            counts.add(count_names(text))
    return yolo.likeliest(model.outputs[0], size, layout, counts)


def _label_texts(model: Model, labels: Path | Sequence[str] | None) -> list[str]:
    if labels:
        return [label_text(labels)]
    for output in model.metadata.outputs if model.metadata else ():
        if output.labels and output.holds_classes:
            return [json.dumps([name or f"class {number}" for number, name in enumerate(output.labels)])]
    return list(dict.fromkeys(text for texts in embedded_label_texts(model) for text in texts))


def _export_notes(model: Model) -> dict[str, Any]:
    appended = AppendedTexts(runner_of(model).content)
    for name in (name for name in _EXPORT_NOTES if name in appended.names):
        parse = json.loads if name.endswith(".json") else ast.literal_eval
        with contextlib.suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            return dict(parse(appended.read(name)))
    return {}
