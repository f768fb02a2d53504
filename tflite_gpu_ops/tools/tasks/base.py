"""The interface of a task.

A sample's outputs become a prediction. Judged against its target, that becomes a small result, which is all that
travels between processes. The first process adds the results to the metrics, in the order of the data.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from PIL import Image

from ...runtime.model import Model
from ..data.geometry import Geometry

Record = dict[str, Any]  # of what JSON can hold


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """The fields are the command line's options of the same names."""

    labels: Path | Sequence[str] | None = None
    scores: str | None = None
    class_offset: int | None = None
    top: int = 3
    layout: str | None = None
    min_score: float | None = None
    max_overlap: float = 0.7
    categories: Sequence[str] | None = None
    is_postprocessed: bool = False  # no option: the user decodes the outputs, and the task is not to look at them


class Annotated(NamedTuple):
    """Files and their targets."""

    root: Path
    names: Sequence[str]  # paths from `root`
    target: Callable[[int], Any]  # by position; a worker calls it, and a ValueError stops the evaluation
    sources: Iterable[Path] = ()  # the files of annotations, which no output may replace


class Metrics:
    """The totals of one model under one profile."""

    def update(self, name: str, result: Any) -> None:
        raise NotImplementedError

    def compute(self) -> dict[str, float]:
        raise NotImplementedError

    def per_class(self) -> list[Record]:
        """A record for each class that occurs, with its "class", its "label" and its own numbers."""
        return []

    def save(self, path: Path) -> None:
        """Writes the format of one of the task's `result_suffixes`."""
        raise NotImplementedError


class Task:
    """The constructor raises a ValueError if the model's outputs are not those of the task."""

    name: ClassVar[str]
    result_suffixes: ClassVar[tuple[str, ...]] = ()  # what `eval --output` writes through `Metrics.save`
    target_columns: ClassVar[tuple[str, ...]] = ()  # of the CSV file: the keys of `target_record`
    result_columns: ClassVar[tuple[str, ...]] = ()  # and those of `result_record` that each profile gets
    letterbox = False  # the model expects padded pictures, not stretched ones

    def __init__(self, model: Model, options: TaskOptions) -> None:
        self.options = options

    @classmethod
    def recognizes(cls, model: Model) -> bool:
        """Whether the metadata or the outputs leave no doubt that this is the model's task."""
        return False

    def decode(self, outputs: Sequence[torch.Tensor], geometries: Sequence[Geometry | None]) -> Sequence[Any]:
        """A prediction for each sample. The outputs are raw, on the model's device, and lead with the samples."""
        raise NotImplementedError

    def decode_for_scoring(self, outputs: Sequence[torch.Tensor], geometries: Sequence[Any]) -> Sequence[Any]:
        """Metrics may need more than is worth showing, such as faint boxes."""
        return self.decode(outputs, geometries)

    def adopt(self, decoded: Any, geometries: Sequence[Geometry | None]) -> Sequence[Any]:
        """A prediction for each sample, from a batch that the user's `postprocess` gave in torchvision's form."""
        raise ValueError(f"the task {self.name!r} takes no postprocess; leave the task out, and pass metrics")

    def record(self, prediction: Any) -> Record:
        """What `run --json` says of a sample, beside its "input"."""
        raise NotImplementedError

    def describe(self, prediction: Any) -> str:
        """What `run` prints after a sample's name."""
        raise NotImplementedError

    def draw(self, picture: Image.Image, prediction: Any) -> Image.Image:
        """The prediction on the upright RGB picture."""
        raise ValueError("this task has nothing to draw")

    def annotated(self, data: Path, annotations: Path | None) -> Annotated:
        raise ValueError(f"there are no metrics for {self.name}; in Python, pass your own to evaluate")

    def targets(self, batch: Any) -> Sequence[Any]:
        """A target for each sample, from a batch of them as torchvision gives it."""
        raise NotImplementedError

    def judge(self, prediction: Any, target: Any) -> Any:
        """A small result that can be pickled."""
        raise NotImplementedError

    def judge_all(self, predictions: Sequence[Any], targets: Sequence[Any]) -> list[Any]:
        return [self.judge(prediction, target) for prediction, target in zip(predictions, targets, strict=True)]

    def collate(self, predictions: Sequence[Any], targets: Sequence[Any]) -> tuple[Any, Any]:
        """Both as batches, for the user's own metrics."""
        return list(predictions), list(targets)

    def target_record(self, target: Any) -> Record:
        return {}

    def result_record(self, result: Any) -> Record:
        """What a report says of a sample, beside its "sample"."""
        raise NotImplementedError

    def metrics(self) -> Metrics:
        """New totals. It is called after `annotated`, if the data is a path."""
        raise ValueError(f"there are no metrics for {self.name}; in Python, pass your own to evaluate")

    def check(self, totals: Sequence[Any]) -> None:
        """Raises a ValueError if the `Metrics` of all profiles show that the data was misunderstood."""

    def plot(self, panels: Mapping[str, Any], path: Path) -> None:
        """Draws each of these `Metrics` under its title."""
        raise ValueError("this task has nothing to plot")
