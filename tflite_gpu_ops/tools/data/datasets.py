"""Labelled data for `eval`, read one batch at a time."""

import argparse
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ...runtime.tensor_info import TensorInfo
from .arrays import as_input
from .classes import Classes
from .images import ImageReader, names_pixel_values
from .streams import ArrayStream, array_streams

_IMAGES = ".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"
_TARGETS = "y", "label", "labels", "target", "targets", "class", "classes"


class Loaded(NamedTuple):
    inputs: list[torch.Tensor]
    samples: list[int]  # those that were read
    failures: dict[int, str]
    fault: str = ""  # of all the data; raised in a worker, it would come with a traceback


class LabelledData(torch.utils.data.Dataset):
    """It is indexed by a range of samples."""

    targets: np.ndarray
    most_workers: int

    def name(self, sample: int) -> str:
        return str(sample)


def open_data(options: argparse.Namespace, inputs: Sequence[TensorInfo], classes: Classes) -> LabelledData:
    if options.data.is_dir():
        if len(inputs) != 1:
            raise ValueError(f"the model has {len(inputs)} inputs, so it needs an .npz file and not a folder")
        return ImageFolders(options.data, ImageReader(inputs[0], options), classes)
    return Arrays(options, inputs, classes)


class ImageFolders(LabelledData):
    most_workers = 32

    def __init__(self, root: Path, reader: ImageReader, classes: Classes) -> None:
        self._root, self._reader = root, reader
        folders = sorted(x.name for x in root.iterdir() if x.is_dir() and not _is_hidden(x.name))
        files = [sorted(_images(root, folder)) for folder in folders]
        if not any(files):
            raise ValueError(f"{root} needs a folder of images for each class, and has none")
        if loose := sum(map(_is_image, os.listdir(root))):
            warnings.warn(f"{loose} image(s) in {root} itself have no class, and are left out", stacklevel=1)
        # One array, because each worker would end up with its own copy of a list's strings.
        self._names = np.array([os.fsencode(name) for names in files for name in names])
        self.targets = np.repeat(classes.of_folders(folders), list(map(len, files)))

    def name(self, sample: int) -> str:
        return os.fsdecode(self._names[sample])

    def __getitem__(self, samples: range) -> Loaded:
        images, failures = {}, {}
        for sample in samples:
            try:
                images[sample] = self._reader.read(self._root / self.name(sample))
            except ValueError as error:
                failures[sample] = str(error)
        return Loaded([torch.from_numpy(np.stack([*images.values()]))] if images else [], [*images], failures)


class Arrays(LabelledData):
    most_workers = 1  # a zip is read from its start, so each would read it all

    def __init__(self, options: argparse.Namespace, inputs: Sequence[TensorInfo], classes: Classes) -> None:
        self._options, self._inputs, path = options, inputs, options.data
        streams = array_streams(path)
        *self._streams, targets = (streams[name] for name in _chosen(options, streams, inputs))
        self.targets = _class_numbers(targets, classes)
        self._shapes = [_sample_shape(x, info) for x, info in zip(self._streams, inputs, strict=True)]
        for stream in self._streams:
            if stream.shape[0] != len(self.targets):
                raise ValueError(f"{stream} has {stream.shape[0]} samples, but {targets} has {len(self.targets)}")

    def __getitem__(self, samples: range) -> Loaded:
        try:
            arrays = [x.rows(samples).reshape(-1, *shape) for x, shape in zip(self._streams, self._shapes, strict=True)]
            return Loaded(list(map(self._as_input, arrays, self._inputs)), list(samples), {})
        except ValueError as error:
            return Loaded([], [], {}, str(error))

    def _as_input(self, array: np.ndarray, info: TensorInfo) -> torch.Tensor:
        if array.dtype == np.uint8 and (info.dtype != torch.uint8 or names_pixel_values(self._options)):
            array = ImageReader(info, self._options).normalized(array)
        elif names_pixel_values(self._options):
            raise ValueError(
                f"{self._options.data}: only uint8 arrays hold pixels to normalize, not {array.dtype} ones"
            )
        return as_input(self._options.data, array, info, self._options.quantize)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir"))


def _is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGES) and not _is_hidden(name)


def _images(root: Path, folder: str) -> Iterator[str]:
    for parent, inner, names in os.walk(root / folder):
        inner[:] = [name for name in inner if not _is_hidden(name)]
        prefix = Path(parent).relative_to(root).as_posix()
        yield from (f"{prefix}/{name}" for name in names if _is_image(name))


def _chosen(options: argparse.Namespace, streams: dict[str, ArrayStream], inputs: Sequence[TensorInfo]) -> list[str]:
    """The names of the inputs' arrays, then that of the classes."""
    names = options.arrays or []
    if not names and len(streams) == len(inputs) + 1:
        # Without a telling name, the classes are the smallest array, or the last.
        targets = min(reversed(streams), key=lambda x: (x.lower() not in _TARGETS, np.prod(streams[x].shape)))
        others = [name for name in streams if name != targets]
        by_name = [next((x for x in (info.keyword, info.name) if x in others), None) for info in inputs]
        is_ordered = len(inputs) == 1 or all(name.startswith("arr_") for name in others)
        names = [*(others if is_ordered else by_name), targets]
    if len(names) != len(inputs) + 1 or not {*names} <= streams.keys():
        wanted = " ".join(info.keyword for info in inputs)
        raise ValueError(f"{options.data} holds {', '.join(map(repr, streams))}; pass --arrays for: {wanted} classes")
    return names


def _class_numbers(stream: ArrayStream, classes: Classes) -> np.ndarray:
    """From numbers, rows with one 1, or names."""
    if not stream.shape or 0 in stream.shape:
        raise ValueError(f"{stream} holds no samples")
    parts = []
    for start in range(0, stream.shape[0], 4096):
        rows = stream.rows(range(start, min(start + 4096, stream.shape[0])))
        rows = rows.reshape(len(rows), -1)
        if rows.shape[1] > 1 and not (rows.dtype.kind in "biuf" and ((rows != 0).sum(1) == 1).all()):
            raise ValueError(f"{stream} needs one class for each sample, but has the shape {list(stream.shape)}")
        parts.append(rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0])
    values, places = np.unique(np.concatenate(parts), return_inverse=True)
    if values.dtype.kind in "SU":
        return np.array(classes.of_folders(values.astype(str).tolist()))[places]
    if values.dtype.kind not in "biuf" or (values % 1 != 0).any():
        raise ValueError(f"{stream} needs whole class numbers")
    return values.astype(np.int64)[places] + classes.offset_for(values.astype(np.int64).tolist())


def _sample_shape(stream: ArrayStream, info: TensorInfo) -> tuple[int, ...]:
    """Axes of 1 may be left out."""
    given = stream.shape[1:]
    for shape in given, (1, *given):
        if stream.shape and info.fits(shape):
            return shape
    if not stream.shape or [n for n in given if n != 1] != [n for n in info.shape if n != 1]:
        raise ValueError(f"{stream} has the shape {list(stream.shape)}, but one sample needs {list(info.shape)}")
    return info.shape
