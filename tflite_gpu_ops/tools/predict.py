"""Runs a model on files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..runtime.model import Model
from ..runtime.tensor_info import TensorInfo
from .classifier import Classifier
from .data.arrays import write_arrays
from .data.preprocessing import Preprocessing
from .data.samples import batches
from .models import as_tuple


class Results(NamedTuple):
    """One batch. The outputs are on the CPU, and lead with its samples."""

    names: list[str]
    outputs: list[torch.Tensor]


class RankedClass(NamedTuple):
    number: int
    label: str
    score: float


def run_files(model: Model, paths: Sequence[Path], preprocessing: Preprocessing, batch_size: int) -> Iterator[Results]:
    """Each sample starts from a fresh state. With no paths, the model runs once on zeros."""
    for names, inputs in batches(model, paths, preprocessing, batch_size):
        model.reset_state()
        yield Results(names, [y.cpu() if inputs else y.cpu()[None] for y in as_tuple(model(*inputs))])


def top_classes(classifier: Classifier, results: Results, count: int) -> Iterator[list[RankedClass]]:
    """Each sample's best classes, or none if a score is NaN. Of equal scores the lowest class comes first."""
    for scores in classifier.scores(results.outputs):
        order = [] if scores.isnan().any() else scores.argsort(descending=True, stable=True)[:count].tolist()
        yield [RankedClass(number, classifier.classes.name(number), float(scores[number])) for number in order]


def save_outputs(path: Path, infos: Sequence[TensorInfo], results: Sequence[Results]) -> None:
    """Samples take the place of an output's leading 1. Without one, several samples get an axis in front."""
    arrays: list[tuple[str, np.ndarray]] = []
    for info, *parts in zip(infos, *(batch.outputs for batch in results), strict=True):
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"output {info.name!r} changes its shape between inputs; save them in separate runs")
        y = torch.cat(parts)
        arrays.append((info.name, (y[:, 0] if y.shape[1:2] == (1,) else y.squeeze(0)).numpy()))
    write_arrays(path, arrays)
