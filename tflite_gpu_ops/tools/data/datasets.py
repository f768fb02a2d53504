"""Labelled data for `eval`, read one batch at a time."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...runtime.model import Model
from ...runtime.tensor_info import TensorInfo
from .classes import Classes, Numbering
from .conversion import array_converters
from .folders import class_folders
from .images import ImageReader
from .preprocessing import Preprocessing
from .streams import ArrayStream, array_streams

_TARGETS = "y", "label", "labels", "target", "targets", "class", "classes"


class Loaded(NamedTuple):
    calls: list[list[torch.Tensor]]  # the inputs of each run of samples that have one size
    samples: list[int]  # those that were read
    failures: dict[int, str]
    fault: str = ""  # of all the data; raised in a worker, it would come with a traceback


class LabelledData(torch.utils.data.Dataset):
    """It is indexed by a range of samples."""

    targets: np.ndarray
    numbering: Numbering
    most_workers: int

    def name(self, sample: int) -> str:
        return str(sample)

    def files(self) -> Iterable[Path]:
        raise NotImplementedError


def open_data(
    path: Path, model: Model, classes: Classes, preprocessing: Preprocessing, arrays: Sequence[str] = ()
) -> LabelledData:
    """`arrays` names those of an .npz file to take: one for each input, then the classes."""
    if not path.is_dir():
        return Arrays(path, model, classes, preprocessing, arrays)
    if len(model.inputs) != 1:
        raise ValueError(f"the model has {len(model.inputs)} inputs, so it needs an .npz file and not a folder")
    return ImageFolders(path, ImageReader(model, 0, preprocessing), classes)


class ImageFolders(LabelledData):
    most_workers = 32

    def __init__(self, root: Path, reader: ImageReader, classes: Classes) -> None:
        self._root, self._reader = root, reader
        folders = class_folders(root)
        filled = {folder: names for folder, names in folders.items() if names}
        if not filled:
            raise ValueError(f"{root} needs a folder of images for each class, and has none")
        # One array, because each worker would end up with its own copy of a list's strings.
        self._names = np.array([os.fsencode(name) for names in filled.values() for name in names])
        self.numbering = classes.of_folders(list(filled), [folder for folder in folders if folder not in filled])
        self.targets = np.repeat(self.numbering.classes, list(map(len, filled.values())))

    def name(self, sample: int) -> str:
        return os.fsdecode(self._names[sample])

    def files(self) -> Iterable[Path]:
        return (self._root / os.fsdecode(name) for name in self._names)

    def __getitem__(self, samples: range) -> Loaded:
        images, failures = {}, {}
        for sample in samples:
            try:
                images[sample] = self._reader.read(self._root / self.name(sample))
            except ValueError as error:
                failures[sample] = str(error)
        runs = itertools.groupby(images.values(), np.shape)
        return Loaded([[torch.from_numpy(np.stack(list(alike)))] for _, alike in runs], list(images), failures)


class Arrays(LabelledData):
    most_workers = 1  # a zip is read from its start, so each would read it all

    def __init__(
        self, path: Path, model: Model, classes: Classes, preprocessing: Preprocessing, names: Sequence[str]
    ) -> None:
        self._path, streams = path, array_streams(path)
        *self._streams, targets = (streams[name] for name in _chosen(path, names, streams, model.inputs))
        self.targets, self.numbering = _class_numbers(targets, classes)
        self._shapes = [_sample_shape(x, info) for x, info in zip(self._streams, model.inputs, strict=True)]
        for stream in self._streams:
            if stream.shape[0] != len(self.targets):
                raise ValueError(f"{stream} has {stream.shape[0]} samples, but {targets} has {len(self.targets)}")
        dtypes = {position: stream.dtype for position, stream in enumerate(self._streams)}
        self._converters = list(array_converters(model, dtypes, preprocessing, str(path)).values())

    def files(self) -> Iterable[Path]:
        return [self._path]

    def __getitem__(self, samples: range) -> Loaded:
        parts = zip(self._streams, self._shapes, self._converters, strict=True)
        try:
            inputs = [convert(stream.rows(samples).reshape(-1, *shape)) for stream, shape, convert in parts]
        except ValueError as error:
            return Loaded([], [], {}, str(error))
        return Loaded([inputs], list(samples), {})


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


def _class_numbers(stream: ArrayStream, classes: Classes) -> tuple[np.ndarray, Numbering]:
    """The classes, from numbers, rows with one 1, or names; and how they were numbered."""
    if not stream.shape or 0 in stream.shape:
        raise ValueError(f"{stream} holds no samples")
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
