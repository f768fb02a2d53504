"""Turns the files named on the command line into batches."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ...runtime.tensor_info import TensorInfo
from .arrays import arrange, as_input, read_arrays
from .images import ImageReader


@dataclass(frozen=True)
class Sample:
    name: str
    inputs: list[torch.Tensor]


def batches(infos: Sequence[TensorInfo], options: argparse.Namespace) -> Iterator[tuple[list[str], list[torch.Tensor]]]:
    """Names, and inputs with one more axis in front. Files are read as they are needed."""
    for _, alike in itertools.groupby(_samples(infos, options), lambda sample: [x.shape for x in sample.inputs]):
        while batch := list(itertools.islice(alike, options.batch_size)):
            columns = zip(*(sample.inputs for sample in batch), strict=True)
            yield [sample.name for sample in batch], [torch.stack(column) for column in columns]


def _samples(infos: Sequence[TensorInfo], options: argparse.Namespace) -> Iterator[Sample]:
    paths: list[Path] = options.inputs
    if not paths:
        yield Sample("zeros", [info.quantize(torch.zeros(info.shape)) for info in infos])
    elif len(infos) == 1 or all(path.suffix.lower() == ".npz" for path in paths):
        for path in paths:
            yield from _split(str(path), _read(path, infos, options), infos)
    elif len(paths) == len(infos):
        inputs = [_read(path, [info], options)[0] for path, info in zip(paths, infos, strict=True)]
        yield from _split(" ".join(map(str, paths)), inputs, infos)
    else:
        names = ", ".join(repr(info.keyword) for info in infos)
        raise ValueError(f"the model has {len(infos)} inputs ({names}); pass one file for each, or .npz files")


def _read(path: Path, infos: Sequence[TensorInfo], options: argparse.Namespace) -> list[torch.Tensor]:
    if path.suffix.lower() not in (".npy", ".npz"):
        return [torch.from_numpy(ImageReader(infos[0], options).read(path))]
    arrays = arrange(path, read_arrays(path), infos)
    return [as_input(path, array, info, options.quantize) for array, info in zip(arrays, infos, strict=True)]


def _split(name: str, inputs: Sequence[torch.Tensor], infos: Sequence[TensorInfo]) -> Iterator[Sample]:
    stacks = [_stacked(name, x, info) for x, info in zip(inputs, infos, strict=True)]
    counts = {len(stack) for stack in stacks} - {1}
    if len(counts) > 1 or 0 in counts:
        raise ValueError(f"{name}: the arrays hold {' and '.join(map(str, sorted(counts)))} samples")
    for index in range(max(counts, default=1)):
        yield Sample(f"{name}[{index}]" if counts else name, [stack[index % len(stack)] for stack in stacks])


def _stacked(name: str, x: torch.Tensor, info: TensorInfo) -> torch.Tensor:
    """[samples, *shape], from one sample or several, each with or without the file's leading 1."""
    forms = [x, x[None]]
    if info.shape[:1] == (1,) and x.dim():
        forms.insert(1 if len(info.shape) > 1 else 2, x[:, None])
        forms.append(x[None, None])
    for form in forms:
        if form.dim() and info.fits(form.shape[1:]):
            return form
    raise ValueError(f"{name}: input {info.name!r} needs the shape {list(info.shape)}, but got {list(x.shape)}")
