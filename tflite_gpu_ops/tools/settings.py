"""The options of `eval` and `run` as Python's keywords."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from ..runtime.model import Model, Source
from .data.preprocessing import Preprocessing
from .tasks.base import Task, TaskOptions

_LOAD_OPTIONS = "device", "backend", "arithmetic", "precision", "opencl_device", "signature", "limits"
_PATHS = "labels", "features"


@dataclass(frozen=True)
class Settings:
    """How a model's inputs are made and its outputs read."""

    task: str | None
    task_options: TaskOptions
    preprocessing: Preprocessing
    batch_size: int
    preprocess: Callable[[Any], Any] | None = None
    postprocess: Callable[[Any], Any] | None = None

    @classmethod
    def of(cls, /, **options: Any) -> Self:
        """Takes the options that it knows."""
        values: dict[str, Any] = {
            name: Path(value) if name in _PATHS and isinstance(value, str | os.PathLike) else value
            for name, value in options.items()
            if value is not None
        }
        values["is_postprocessed"] = "postprocess" in values
        if not isinstance(values.get("labels"), Path | None):
            values["labels"] = _listed(values["labels"])
        for name in "mean", "std":
            if name in values:
                values[name] = [float(x) for x in values[name]] if hasattr(values[name], "__len__") else [values[name]]
        for name in "batch_size", "top":
            if values.get(name, 1) < 1:
                raise ValueError(f"{name} must be at least 1, got {values[name]}")
        if "scores" in values:
            values["scores"] = str(values["scores"])
        return cls(
            values.get("task"),
            TaskOptions(**_fields_among(TaskOptions, values)),
            Preprocessing(**_fields_among(Preprocessing, values)),
            values.get("batch_size", 64),
            values.get("preprocess"),
            values.get("postprocess"),
        )

    def preprocessing_for(self, task: Task) -> Preprocessing:
        """Where the user's code makes the inputs, only the user can say that it pads them."""
        is_open = self.preprocessing.letterbox is None and not (self.preprocessing.crop or self.preprocess)
        return replace(self.preprocessing, letterbox=True) if task.letterbox and is_open else self.preprocessing


def check_keywords(function: str, options: Mapping[str, Any], *more: str) -> None:
    known = {*_LOAD_OPTIONS, *more, *(field.name for field in (*fields(TaskOptions), *fields(Preprocessing)))}
    known.remove("is_postprocessed")
    if strangers := sorted(options.keys() - known):
        raise TypeError(f"{function}() has no option {strangers[0]!r}; it has {', '.join(sorted(known))}")


def opened(model: Model | Source, options: Mapping[str, Any]) -> Model:
    load_options = {name: options[name] for name in _LOAD_OPTIONS if options.get(name) is not None}
    if not isinstance(model, Model):
        return Model(model, **load_options)
    if load_options:
        raise ValueError(
            f"{next(iter(load_options))} is chosen when a model is loaded; pass it to load, or pass a path"
        )
    return model


def _listed(labels: Any) -> list[str]:
    """From names in their order, or by their class numbers."""
    if not isinstance(labels, Mapping):
        return list(map(str, labels))
    if not all(isinstance(number, int) and number >= 0 for number in labels):
        raise ValueError("labels as a dict need class numbers for keys")
    return [str(labels.get(number, f"class {number}")) for number in range(max(labels, default=-1) + 1)]


def _fields_among(record: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(record) if field.name in values}
