"""Picks a model's task."""

import contextlib
from pathlib import Path

from ...runtime.model import Model, runner_of
from ..classifier import UnknownScoresError
from ..detection.task import Detection
from .base import Task, TaskOptions
from .classification import Classification
from .keypoints import Keypoints
from .segmentation import Segmentation

# The first that recognizes a model has it.
TASKS: dict[str, type[Task]] = {task.name: task for task in (Detection, Keypoints, Segmentation, Classification)}
SCORED = Classification.name, Detection.name, Segmentation.name


def recognized(model: Model) -> type[Task] | None:
    return next((task for task in TASKS.values() if task.recognizes(model)), None)


def gives_its_input(model: Model) -> bool:
    """Whether it looks like an autoencoder: layers that end in the input's shape, and no sign of classes."""
    has_layers = sum(x.name == "FULLY_CONNECTED" for x in runner_of(model).subgraph.operators) > 1
    return has_layers and [x.shape for x in model.inputs] == [y.shape for y in model.outputs] and not recognized(model)


def annotated_task(annotations: Path) -> str | None:
    """The task that annotations of this kind are for."""
    if not annotations.exists():
        raise ValueError(f"{annotations}: no such file or folder")
    if not annotations.is_dir():
        return "detection"
    suffixes = {path.suffix.lower() for path in annotations.rglob("*")}
    if (".png" in suffixes) == (".txt" in suffixes):
        return None
    return "segmentation" if ".png" in suffixes else "detection"


def choose_task(model: Model, name: str | None, options: TaskOptions) -> Task:
    """Without a name, a model that no task recognizes is a classifier if it can be one."""
    if name is not None:
        if name.lower() not in TASKS:
            raise ValueError(f"there is no task {name!r}; there are {', '.join(sorted(TASKS))}")
        return TASKS[name.lower()](model, options)
    if options.layout:
        return Detection(model, options)
    if options.is_postprocessed and not recognized(model):
        raise ValueError("what postprocess gives is not known; pass task, or your own metrics")
    candidate = Classification if _names_a_vector(model, options) else recognized(model) or Classification
    try:
        return candidate(model, options)
    except UnknownScoresError as error:
        if options.labels and not options.scores:  # they may fit a detector that has an unusual number of boxes
            with contextlib.suppress(ValueError):
                return Detection(model, options)
        raise UnknownScoresError(f"{error}. For another task, pass --task") from None


def _names_a_vector(model: Model, options: TaskOptions) -> bool:
    """Whether the user has picked the scores of a classifier, among the outputs of a model that does more."""
    try:
        return bool(options.scores and Classification(model, options))
    except UnknownScoresError:
        return False
