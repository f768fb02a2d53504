"""Unlabelled inputs as real values, from tensors, batches or files. Nothing is read before it is needed."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...runtime.model import Model
from ...runtime.tensor_info import TensorInfo
from .arrays import arrange
from .conversion import array_converters
from .folders import pictures_in
from .preprocessing import Preprocessing
from .samples import batches
from .streams import array_streams

Data = torch.Tensor | np.ndarray | str | os.PathLike | Iterable[Any]
Inputs = list[torch.Tensor]  # one for each input, each leading with the samples
_CHUNK = 16  # samples that are read at a time
_PROBED = 4


class RealInputs:
    """It can be read once. `probe` has its first few samples, and `count` their number where that is known.

    `for_pictures` is `preprocessing` with what the model's task adds, such as a letterbox.
    """

    def __init__(self, model: Model, data: Data, preprocessing: Preprocessing, for_pictures: Preprocessing) -> None:
        if not model.inputs:
            raise ValueError("the model has no input")
        self._model, self._preprocessing, self._for_pictures = model, preprocessing, for_pictures
        self.files: list[Path] = []
        self.count: int | None = None
        self._samples = _checked(self._chunks(data))
        first = list(itertools.islice(self._samples, _PROBED))
        if not first:
            raise ValueError("the data has no samples")
        self.probe = _stacked(first)
        self._samples = itertools.chain(first, self._samples)

    def __iter__(self) -> Iterator[Inputs]:
        """Sample by sample."""
        return self._samples

    def batches(self, size: int) -> Iterator[Inputs]:
        while samples := list(itertools.islice(self._samples, size)):
            yield _stacked(samples)

    def _chunks(self, data: Data) -> Iterator[Inputs]:
        if isinstance(data, str | os.PathLike):
            return self._of_paths([Path(data)])
        if isinstance(data, list | tuple) and data and all(isinstance(x, str | os.PathLike) for x in data):
            return self._of_paths(list(map(Path, data)))
        if self._preprocessing.normalizes or self._preprocessing.resizes:
            raise ValueError("the options that resize and normalize are for files; tensors hold the real inputs")
        are_inputs = (
            isinstance(data, list | tuple) and len(data) == len(self._model.inputs) and all(map(_is_array, data))
        )
        if _is_array(data) or isinstance(data, Mapping) or are_inputs:
            return self._of_batch(data, is_all=True)
        if not isinstance(data, Iterable | torch.utils.data.Dataset):
            raise TypeError(f"data must be a tensor, a tuple of tensors, batches or a path, got {type(data).__name__}")
        return itertools.chain.from_iterable(map(self._of_batch, iter(data)))

    def _of_batch(self, batch: Any, is_all: bool = False) -> Iterator[Inputs]:
        """Targets after the inputs, as a DataLoader gives them, are left aside."""
        infos = self._model.inputs
        if isinstance(batch, list | tuple) and batch and not _is_array(batch[0]):
            batch = batch[0]
        if isinstance(batch, Mapping):
            batch = arrange(Path("a batch"), batch, infos)
        arrays = list(batch) if isinstance(batch, list | tuple) else [batch]
        if len(arrays) - len(infos) not in (0, 1) or not all(map(_is_array, arrays[: len(infos)])):
            found = ", ".join(type(x).__name__ for x in arrays[:4])
            raise TypeError(f"a batch needs a tensor for each of the model's {len(infos)} input(s), but has: {found}")
        arrays = arrays[: len(infos)]
        count, shapes = _sizes([x.shape for x in arrays], infos, may_lack_ones=False)
        self.count = count if is_all else None
        arrays = [x.reshape(count, *shape) for x, shape in zip(arrays, shapes, strict=True)]
        for start in range(0, count, _CHUNK):
            yield [_real(x[start : start + _CHUNK], info) for x, info in zip(arrays, infos, strict=True)]

    def _of_paths(self, paths: Sequence[Path]) -> Iterator[Inputs]:
        self.files = list(files_of(paths))
        for is_array, alike in itertools.groupby(self.files, lambda path: path.suffix.lower() in (".npy", ".npz")):
            group = list(alike)
            if is_array:
                yield from itertools.chain.from_iterable(map(self._of_arrays, group))
                continue
            if len(self._model.inputs) > 1:
                raise ValueError(f"the model has {len(self._model.inputs)} inputs, so it needs an .npz file")
            self.count = len(group) if len(group) == len(self.files) else None
            for _, (raw,) in batches(self._model, group, self._for_pictures, _CHUNK):
                yield [_dequantized(raw, self._model.inputs[0])]

    def _of_arrays(self, path: Path) -> Iterator[Inputs]:
        """Floats are real values. Other arrays hold pixels or stored values, as for `run`."""
        infos, preprocessing = self._model.inputs, self._preprocessing
        streams = _chosen(path, array_streams(path) if path.suffix.lower() == ".npz" else {"": _Mapped(path)}, infos)
        try:
            count, shapes = _sizes([x.shape for x in streams], infos, may_lack_ones=True)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        self.count = count if len(self.files) == 1 else None
        converters = array_converters(self._model, dict(enumerate(x.dtype for x in streams)), preprocessing, str(path))

        def real(position: int, array: np.ndarray) -> torch.Tensor:
            if array.dtype.kind == "f" and not preprocessing.normalizes:
                return _real(array, infos[position])
            return _dequantized(converters[position](array), infos[position])

        for start in range(0, count, _CHUNK):
            rows = [range(x.shape[0]) if count == 1 else range(start, min(start + _CHUNK, count)) for x in streams]
            parts = zip(streams, rows, shapes, strict=True)
            yield [real(at, x.rows(part).reshape(-1, *shape)) for at, (x, part, shape) in enumerate(parts)]


def files_of(paths: Iterable[Path]) -> Iterator[Path]:
    """A folder stands for the pictures in and below it."""
    for path in paths:
        found = [path / name for name in pictures_in(path)] if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path} has no pictures; pass other inputs as an .npy or .npz file")
        yield from found


class _Mapped:
    """An .npy file. It is mapped anew for each read, so that the pages that were read do not stay."""

    def __init__(self, path: Path) -> None:
        self._open: Callable[[], np.ndarray] = lambda: np.lib.format.open_memmap(path, "r")
        try:
            self.shape, self.dtype = self._open().shape, self._open().dtype
        except (EOFError, ValueError):
            raise ValueError(f"{path} is damaged, or is not a numpy file of plain numbers") from None

    def rows(self, samples: range) -> np.ndarray:
        return np.array(self._open()[samples.start : samples.stop])


def _chosen(path: Path, streams: Mapping[str, Any], infos: Sequence[TensorInfo]) -> list[Any]:
    """A lone input is the largest array, unless one has its name. The others may be labels."""
    if len(infos) == 1 and streams and streams.keys().isdisjoint((infos[0].keyword, infos[0].name)):
        return [max(streams.values(), key=lambda x: np.prod(x.shape))]
    return arrange(path, streams, infos)


def _is_array(x: Any) -> bool:
    return isinstance(x, torch.Tensor | np.ndarray)


def _sizes(
    shapes: Sequence[Sequence[int]], infos: Sequence[TensorInfo], may_lack_ones: bool
) -> tuple[int, list[tuple[int, ...]]]:
    """The number of samples, and the shapes of one."""
    pairs = [_size(tuple(shape), info, may_lack_ones) for shape, info in zip(shapes, infos, strict=True)]
    if len(counts := {count for count, _ in pairs}) > 1:
        raise ValueError(f"the inputs need one number of samples, but have {' and '.join(map(str, sorted(counts)))}")
    return pairs[0][0], [shape for _, shape in pairs]


def _size(shape: tuple[int, ...], info: TensorInfo, may_lack_ones: bool) -> tuple[int, tuple[int, ...]]:
    leads_with_one = info.shape[:1] == (1,)
    forms = [(shape[0], (1, *shape[1:]))] if shape and leads_with_one else []
    forms += [(shape[0], shape[1:])] if shape else []
    forms += [(1, shape), (1, (1, *shape))] if leads_with_one else [(1, shape)]
    for count, form in forms:
        if info.fits(form):
            return count, form
    if may_lack_ones and shape and [n for n in shape[1:] if n != 1] == [n for n in info.shape if n != 1]:
        return shape[0], info.shape
    sizes = ["any" if axis in info.dynamic_axes else str(size) for axis, size in enumerate(info.shape)]
    wanted = ", ".join(["N", *sizes[leads_with_one:]])
    raise ValueError(f"input {info.name!r} needs data of the shape [{wanted}], but the data has {list(shape)}")


def _real(array: torch.Tensor | np.ndarray, info: TensorInfo) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    takes_real = bool(info.scale) or info.dtype.is_floating_point
    if takes_real != array.is_floating_point():
        wanted = "real values as floats" if takes_real else f"{info.dtype} values"
        raise ValueError(f"input {info.name!r} needs {wanted}, but the data is {array.dtype}")
    x = array.detach().to(torch.float32 if takes_real else info.dtype, copy=True)  # a loader may reuse its buffer
    if takes_real and not x.isfinite().all():
        raise ValueError(f"the data for input {info.name!r} has values that are not finite")
    return x


def _dequantized(raw: torch.Tensor, info: TensorInfo) -> torch.Tensor:
    return info.dequantize(raw) if info.scale or info.dtype.is_floating_point else raw


def _checked(chunks: Iterable[Inputs]) -> Iterator[Inputs]:
    first = None
    for chunk in chunks:
        shapes = [list(x.shape[1:]) for x in chunk]
        if shapes != (first := first or shapes):
            raise ValueError(f"all samples need one shape, but some have {first} and others {shapes}")
        yield from map(list, zip(*chunk, strict=True))


def _stacked(samples: Sequence[Inputs]) -> Inputs:
    return [torch.stack(column) for column in zip(*samples, strict=True)]
