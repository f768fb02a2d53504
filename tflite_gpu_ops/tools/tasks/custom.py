"""Any other task: its outputs mean nothing to us, and the user's metrics score them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ...runtime.model import Model
from ..data.classes import Classes
from ..data.geometry import Geometry
from ..data.labels import all_labels
from .base import Annotated, Metrics, Record, Task, TaskOptions
from .classification import annotated_folders, filled_folders


class Custom(Task):
    """A prediction is a sample's raw outputs, or its part of what `postprocess` gave."""

    name = "custom"

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        self._infos = model.outputs
        self._labels = all_labels(options.labels) if options.labels else None
        if options.is_postprocessed and not self._labels and model.metadata:
            self._labels = model.metadata.labels

    def decode(self, outputs: Sequence[torch.Tensor], geometries: Sequence[Geometry | None]) -> list[Any]:
        return list(zip(*(y.cpu() for y in outputs), strict=True))

    def adopt(self, decoded: Any, geometries: Sequence[Geometry | None]) -> list[Any]:
        return split(decoded, len(geometries))

    def record(self, prediction: Any) -> Record:
        if self.options.is_postprocessed:
            return {"prediction": prediction}
        outputs = []
        for info, y in zip(self._infos, prediction, strict=True):
            real = info.dequantize(y) if info.scale else torch.view_as_real(y) if y.is_complex() else y
            outputs.append({"name": info.name, "values": real.tolist()})
        return {"outputs": outputs}

    def annotated(self, data: Path, annotations: Path | None) -> Annotated:
        filled, empty = filled_folders(data)
        offset = self.options.class_offset
        if self._labels:
            classes = Classes(len(self._labels), self._labels, offset).of_folders(list(filled), empty).classes
        elif all(map(str.isdecimal, filled)):
            classes = [int(name) + (offset or 0) for name in filled]
        else:
            classes = Classes(len(filled) + (offset or 0), None, offset).of_folders(list(filled), empty).classes
        return annotated_folders(data, filled, classes)

    def targets(self, batch: Any) -> Any:
        return batch

    def judge(self, prediction: Any, target: Any) -> Record:
        return {"prediction": prediction, "target": target}

    def collate(self, predictions: Sequence[Any], targets: Sequence[Any]) -> tuple[Any, Any]:
        is_text = isinstance(targets[0], str | bytes)
        return predictions, list(targets) if is_text else default_collate([np.array(x) for x in targets])

    def result_record(self, result: Record) -> Record:
        return result

    def metrics(self) -> Metrics:
        return _NoMetrics()


class _NoMetrics(Metrics):
    def update(self, name: str, result: Any) -> None:
        pass

    def compute(self) -> dict[str, float]:
        return {}


def split(batch: Any, count: int) -> list[Any]:
    """Each sample's part of a batch of any structure. What does not lead with the samples gives None."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        if batch.shape[:1] != (count,):
            return [batch if count == 1 else None] * count
        return batch.tolist() if batch.ndim == 1 else list(batch)
    if isinstance(batch, Mapping):
        columns = {key: split(value, count) for key, value in batch.items()}
        return [{key: column[n] for key, column in columns.items()} for n in range(count)]
    if isinstance(batch, list | tuple):
        are_fields = all(isinstance(x, torch.Tensor | np.ndarray) and x.shape[:1] == (count,) for x in batch)
        if len(batch) == count and not (are_fields and isinstance(batch, tuple)):
            return list(batch)
        return list(zip(*(split(x, count) for x in batch), strict=True)) or [None] * count
    return [batch if count == 1 else None] * count
