"""The `run` command."""

import argparse
import json
import math
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import ModelError
from ..files import check_destination
from ..runtime.model import Model
from ..runtime.tensor_info import TensorInfo
from ..tools.data.folders import is_sound
from ..tools.data.pictures import upright_picture
from ..tools.drawing import save_picture
from ..tools.predict import Results, predicting_task, records, run_files, save_outputs
from ..tools.settings import Settings
from ..tools.tasks.base import Task
from ..tools.tasks.classification import Classification
from ..tools.tasks.custom import Custom
from .options import open_model
from .printing import printable

_PICTURES = ".png", ".jpg", ".jpeg", ".webp"


def main(options: argparse.Namespace) -> None:
    named = [x for name, x in vars(options).items() if isinstance(x, Path) and name != "output"]
    check_destination(options.output, [".npz", *_PICTURES], [*named, *options.inputs])
    draws = options.output is not None and options.output.suffix.lower() in _PICTURES
    if draws and not (len(options.inputs) == 1 and _may_be_picture(options.inputs[0])):
        raise ValueError(f"to draw {options.output}, pass one picture")
    model = open_model(options)
    settings = Settings.of(**vars(options))
    task = _task(model, settings)
    if draws and isinstance(task, Custom):
        raise ValueError(f"cannot draw {options.output}: what the outputs mean is not known; pass --task")
    results: Iterable[Results] = run_files(model, options.inputs, settings, settings.preprocessing_for(task))
    if options.output:  # first, so that a reader such as `head` cannot end the command before it is saved
        results = [x._replace(outputs=[y.cpu() for y in x.outputs], call=x.call._replace(inputs=[])) for x in results]
        if draws:
            (prediction,) = task.decode(results[0].outputs, results[0].call.geometries)
            save_picture(task.draw(upright_picture(options.inputs[0], options.background), prediction), options.output)
        else:
            save_outputs(options.output, model.outputs, results)
        print(f"saved {printable(options.output)}", file=sys.stderr)
    if options.json:  # all at once, so that an error leaves no half of a list
        lines = [json.dumps(_finite(record)) for batch in results for record in records(task, batch)]
        print("[\n" + ",\n".join(lines) + "\n]")
        return
    for batch in results:
        if _is_worth_describing(task, batch, options):
            for name, prediction in zip(batch.names, task.decode(batch.outputs, batch.call.geometries), strict=True):
                print(printable(f"{name}: {task.describe(prediction)}"))
        elif not options.output:
            for name, *sample in zip(batch.names, *(y.cpu() for y in batch.outputs), strict=True):
                print(f"{printable(name)}:", *map(_described, model.outputs, sample), sep="\n  ")


def _may_be_picture(path: Path) -> bool:
    return path.suffix.lower() not in (".npy", ".npz") and not is_sound(path.name)


def _task(model: Model, settings: Settings) -> Task:
    """A task that the user did not ask for does not keep a model from running."""
    asked = settings.task_options
    if settings.task or asked.labels or asked.scores or asked.layout:
        return predicting_task(model, settings)
    try:
        return predicting_task(model, settings)
    except ModelError as error:
        warnings.warn(f"{error}, so its labels are left out", stacklevel=1)
    except ValueError as error:
        warnings.warn(f"{error}; the outputs are given as they are", stacklevel=1)
    return Custom(model, settings.task_options)


def _is_worth_describing(task: Task, batch: Results, options: argparse.Namespace) -> bool:
    """Unless the user asks for classes, they are printed only where the model names them."""
    if options.task or options.labels or options.scores:
        return True
    if isinstance(task, Classification):
        return bool(task.classes.labels and task.classifier and task.classifier.fits(batch.outputs))
    return bool(options.inputs) and not isinstance(task, Custom)


def _described(info: TensorInfo, y: torch.Tensor) -> str:
    values = np.array2string(y.numpy().ravel(), threshold=16, edgeitems=5, precision=5, max_line_width=200)
    return f"{printable(info.name)} {y.numpy().dtype}{list(y.shape)} {values}"


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
