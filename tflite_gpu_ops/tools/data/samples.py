"""Turns the files named on the command line into batches."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ...runtime.model import Model, runner_of
from ...runtime.tensor_info import TensorInfo
from .arrays import arrange, read_arrays
from .conversion import array_converters
from .folders import is_sound
from .images import ImageReader
from .preprocessing import Preprocessing


class Sample(NamedTuple):
    name: str
    inputs: list[torch.Tensor]


def batches(
    model: Model, paths: Sequence[Path], preprocessing: Preprocessing, batch_size: int
) -> Iterator[tuple[list[str], list[torch.Tensor]]]:
    """Names, and inputs with one more axis in front. Files are read as they are needed."""
    samples = _samples(model, paths, preprocessing)
    for _, alike in itertools.groupby(samples, lambda sample: [x.shape for x in sample.inputs]):
        while batch := list(itertools.islice(alike, batch_size)):
            columns = zip(*(sample.inputs for sample in batch), strict=True)
            yield [sample.name for sample in batch], [torch.stack(column) for column in columns]


def _samples(model: Model, paths: Sequence[Path], preprocessing: Preprocessing) -> Iterator[Sample]:
    infos = model.inputs
    reader = functools.cache(lambda position: ImageReader(model, position, preprocessing))
    if not paths:
        yield Sample("zeros", [info.quantize(torch.zeros(info.shape)) for info in infos])
        return
    holds_all = all(path.suffix.lower() == ".npz" for path in paths)
    if len(infos) != 1 and len(paths) != len(infos) and not holds_all:
        names = ", ".join(repr(info.keyword) for info in infos)
        raise ValueError(f"the model has {len(infos)} inputs ({names}); pass one file for each, or .npz files")
    for files in [[path] for path in paths] if len(infos) == 1 or holds_all else [list(paths)]:
        name = " ".join(map(str, files))
        yield from _split(name, _read(name, files, model, preprocessing, reader))


def _read(
    name: str, files: list[Path], model: Model, preprocessing: Preprocessing, reader: Callable[[int], ImageReader]
) -> list[torch.Tensor]:
    """Each input as [samples, *shape], from a file for each input or from one for all."""
    infos = model.inputs
    arrays: dict[int, np.ndarray] = {}
    inputs: dict[int, torch.Tensor] = {}
    for position, path in enumerate(files):
        if path.suffix.lower() in (".npy", ".npz"):
            served = infos if len(files) == 1 else infos[position : position + 1]
            arrays.update(enumerate(arrange(path, read_arrays(path), served), position))
        elif is_sound(path.name):
            raise ValueError(f"{path}: only run and eval take sound, and for a model of one input")
        else:
            inputs[position] = torch.from_numpy(reader(position).read(path))[None]
    shapes = [arrays[at].shape if at in arrays else tuple(inputs[at].shape[1:]) for at in range(len(infos))]
    if not runner_of(model).checkers[None].rows_are_samples(shapes):
        arrays = {position: array[None] for position, array in arrays.items()}
    dtypes = {position: array.dtype for position, array in arrays.items()}
    for position, convert in array_converters(model, dtypes, preprocessing, name).items():
        inputs[position] = convert(_stacked(name, arrays[position], infos[position]))
    return [inputs[position] for position in range(len(infos))]


def _split(name: str, stacks: Sequence[torch.Tensor]) -> Iterator[Sample]:
    counts = {len(stack) for stack in stacks} - {1}
    if len(counts) > 1 or 0 in counts:
        raise ValueError(f"{name}: the arrays hold {' and '.join(map(str, sorted(counts)))} samples")
    for index in range(max(counts, default=1)):
        yield Sample(f"{name}[{index}]" if counts else name, [stack[index % len(stack)] for stack in stacks])


def _stacked(name: str, x: np.ndarray, info: TensorInfo) -> np.ndarray:
    """[samples, *shape], from one sample or several, each with or without the file's leading 1."""
    forms = [x, x[None]]
    if info.shape[:1] == (1,) and x.ndim:
        forms.insert(1 if len(info.shape) > 1 else 2, x[:, None])
        forms.append(x[None, None])
    for form in forms:
        if form.ndim and info.fits(form.shape[1:]):
            return form
    raise ValueError(f"{name}: input {info.name!r} needs the shape {list(info.shape)}, but got {list(x.shape)}")
