"""Labelled files or arrays, read one batch at a time."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...runtime.model import Model
from ...runtime.tensor_info import TensorInfo
from .classes import Classes, Numbering
from .conversion import array_converters
from .own_inputs import OwnReader, Unprocessed, tensor_geometry
from .preprocessing import Preprocessing
from .readers import Batch, Call, Reader
from .streams import ArrayStream, array_streams

_TARGETS = "y", "label", "labels", "target", "targets", "class", "classes"


@dataclass(frozen=True)
class Targets:
    """A DataLoader does not look inside this, as it would inside a tuple, for tensors to pin."""

    samples: range
    values: Sequence[Any] = ()
    fault: str = ""  # of all the data; raised in a worker, it would come with a traceback


class Loaded(NamedTuple):
    decoded: Any  # for the reader to feed
    targets: Targets


class LabelledData(torch.utils.data.Dataset):
    """It is indexed by a range of samples."""

    count: int
    reader: Reader
    most_workers: int

    def name(self, sample: int) -> str:
        return str(sample)

    def files(self) -> Iterable[Path]:
        raise NotImplementedError

    def __getitem__(self, samples: range) -> Loaded:
        try:
            targets = Targets(samples, self._targets(samples))
            return Loaded(self._decoded(samples), targets)
        except ValueError as error:
            return Loaded(None, Targets(samples, fault=str(error)))

    def _targets(self, samples: range) -> Sequence[Any]:
        raise NotImplementedError

    def _decoded(self, samples: range) -> Any:
        raise NotImplementedError


class Files(LabelledData):
    most_workers = 32

    def __init__(self, root: Path, names: Sequence[str], target: Callable[[int], Any], reader: Reader) -> None:
        self._root = root
        # One array, because each worker would end up with its own copy of a list's strings.
        self._names = np.array([os.fsencode(name) for name in names])
        self._target = target
        self.count = len(names)
        self.reader = reader

    def name(self, sample: int) -> str:
        return os.fsdecode(self._names[sample])

    def files(self) -> Iterable[Path]:
        return (self._root / os.fsdecode(name) for name in self._names)

    def _targets(self, samples: range) -> Sequence[Any]:
        return [self._target(sample) for sample in samples]

    def _decoded(self, samples: range) -> Any:
        return self.reader.decode([self._root / self.name(sample) for sample in samples])


class Arrays(LabelledData):
    """An .npz file. `names` are those of its arrays to take: one for each input, then the targets."""

    most_workers = 1  # a zip is read from its start, so each would read it all

    def __init__(
        self, path: Path, model: Model, preprocessing: Preprocessing, names: Sequence[str], own: OwnReader | None
    ) -> None:
        streams = array_streams(path)
        *self._streams, self.target_stream = (streams[name] for name in _chosen(path, names, streams, model.inputs))
        if not self.target_stream.shape or 0 in self.target_stream.shape:
            raise ValueError(f"{self.target_stream} holds no samples")
        self._path = path
        self.count = self.target_stream.shape[0]
        self.classes: np.ndarray | None = None  # once they are numbered, these are the targets
        self.reader = own or Reader()
        if not own:
            self._shapes = [_sample_shape(x, info) for x, info in zip(self._streams, model.inputs, strict=True)]
            self._geometry = tensor_geometry(model.inputs[0], self._shapes[0], preprocessing)
            dtypes = {position: stream.dtype for position, stream in enumerate(self._streams)}
            self._converters = list(array_converters(model, dtypes, preprocessing, str(path)).values())
        for stream in self._streams:
            if stream.shape[:1] != (self.count,):
                count = stream.shape[0] if stream.shape else "no"
                raise ValueError(f"{stream} has {count} samples, but {self.target_stream} has {self.count}")

    def files(self) -> Iterable[Path]:
        return [self._path]

    def _targets(self, samples: range) -> Any:
        return self.target_stream.rows(samples) if self.classes is None else self.classes[samples.start : samples.stop]

    def _decoded(self, samples: range) -> Any:
        positions = list(range(len(samples)))
        if isinstance(self.reader, OwnReader):
            arrays = [torch.tensor(stream.rows(samples)) for stream in self._streams]
            return Unprocessed(arrays[0] if len(arrays) == 1 else arrays, positions, None, {})
        parts = zip(self._streams, self._shapes, self._converters, strict=True)
        inputs = [convert(stream.rows(samples).reshape(-1, *shape)) for stream, shape, convert in parts]
        return Batch([Call(positions, inputs, [self._geometry] * len(samples))], {})


def _chosen(
    path: Path, names: Sequence[Any], streams: dict[str, ArrayStream], inputs: Sequence[TensorInfo]
) -> list[str]:
    """The names of the inputs' arrays, then that of the classes."""
    if not names and len(streams) == len(inputs) + 1:
        # Without a telling name, the classes are the smallest array, or the last.
        targets = min(reversed(streams), key=lambda x: (x.lower() not in _TARGETS, np.prod(streams[x].shape)))
        others = [name for name in streams if name != targets]
        by_name = [next((x for x in (info.keyword, info.name) if x in others), None) for info in inputs]
        is_ordered = len(inputs) == 1 or all(name.startswith("arr_") for name in others)
        names = [*(others if is_ordered else by_name), targets]
    if len(names) != len(inputs) + 1 or not {*names} <= streams.keys():
        wanted = " ".join(info.keyword for info in inputs)
        raise ValueError(f"{path} holds {', '.join(map(repr, streams))}; pass --arrays for: {wanted} classes")
    return list(names)


def class_numbers(stream: ArrayStream, classes: Classes) -> tuple[np.ndarray, Numbering]:
    """The classes, from numbers, rows with one 1, or names; and how they were numbered."""
    parts = []
    for start in range(0, stream.shape[0], 4096):
        rows = stream.rows(range(start, min(start + 4096, stream.shape[0])))
        rows = rows.reshape(len(rows), -1)
        if rows.shape[1] > 1 and not (
            rows.dtype.kind in "biuf" and ((rows != 0).sum(1) == 1).all() and rows.min() >= 0
        ):
            raise ValueError(f"{stream} needs one class for each sample, but has the shape {list(stream.shape)}")
        parts.append(rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0])
    values, places = np.unique(np.concatenate(parts), return_inverse=True)
    width = math.prod(stream.shape[1:])
    if values.dtype.kind in "SU":
        numbering = classes.of_folders([x.decode() if isinstance(x, bytes) else x for x in values.tolist()])
    elif values.dtype.kind not in "biuf" or not np.isfinite(values).all() or (values % 1 != 0).any():
        raise ValueError(f"{stream} needs whole class numbers")
    elif width > 1:  # the columns are all of the data's classes, even those that no sample has
        numbering = classes.of_numbers(range(width))
        places = values[places]
    else:
        numbering = classes.of_numbers(values.astype(np.int64).tolist())
    return np.array(numbering.classes)[places], numbering


def _sample_shape(stream: ArrayStream, info: TensorInfo) -> tuple[int, ...]:
    """Axes of 1 may be left out."""
    given = stream.shape[1:]
    for shape in given, (1, *given):
        if stream.shape and info.fits(shape):
            return shape
    if not stream.shape or [n for n in given if n != 1] != [n for n in info.shape if n != 1]:
        raise ValueError(f"{stream} has the shape {list(stream.shape)}, but one sample needs {list(info.shape)}")
    return info.shape
