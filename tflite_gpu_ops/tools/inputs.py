"""A model's inputs from files, for code that calls the model itself."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

import torch
from PIL import Image

from ..runtime.model import Model, Source
from .data.images import ImageReader
from .data.pictures import Picture
from .data.preprocessing import Preprocessing
from .predict import predicting_task
from .settings import Settings, check_keywords, opened


def read_images(paths: Iterable[Picture] | Picture, model: Model | Source, **options: Any) -> torch.Tensor:
    """The batch that `run` would feed, on the CPU. The options are those of `run`, by their names."""
    check_keywords("read_images", options, "task", "batch_size")
    pictures = [paths] if isinstance(paths, str | os.PathLike | Image.Image) else list(paths)
    if not pictures:
        raise ValueError("read_images needs at least one picture")
    loaded = opened(model, options)
    if len(loaded.inputs) != 1:
        raise ValueError(f"read_images needs a model with one input, and this one has {len(loaded.inputs)}")
    settings = Settings.of(**options)
    reader = ImageReader(loaded, 0, preprocessing_for(loaded, settings))
    runs = []
    for start in range(0, len(pictures), settings.batch_size):
        batch = reader.finish(reader.load(pictures[start : start + settings.batch_size]))
        if batch.failures:
            raise ValueError(batch.failures[min(batch.failures)])
        runs += [run.cpu() for run in batch.inputs]
    if len({run.shape[1:] for run in runs}) > 1:
        raise ValueError("the model leaves its size free, and the pictures differ in theirs; pass size=(height, width)")
    return torch.cat(runs).squeeze(1)


def preprocessing_for(model: Model, settings: Settings) -> Preprocessing:
    """The task may ask for a letterbox. As in `run`, a model whose outputs we cannot read still takes pictures."""
    with contextlib.suppress(ValueError):
        return settings.preprocessing_for(predicting_task(model, settings))
    return settings.preprocessing
