"""The labelled batches of an evaluation, from a path or from the user's iterable."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..runtime.model import Model
from .data.datasets import Arrays, Files, LabelledData, Loaded
from .data.kinds import reader_for
from .data.loading import loader
from .data.own_inputs import OwnReader, Unprocessed
from .data.readers import Batch, Reader
from .judging import Labelled, on_cpu
from .processes import Processes
from .settings import Settings
from .tasks.base import Task
from .tasks.classification import Classification
from .tasks.custom import Custom, split


class Source:
    reader: Reader
    count: int | None = None  # of the samples, where it is known beforehand

    def files(self) -> Iterable[Path]:
        return ()

    def trial(self) -> Labelled | None:
        """A batch to compile with, if reading one twice does no harm."""
        return None

    def turns(self) -> Iterator[Labelled]:
        """This process's batches. Every process takes as many turns."""
        raise NotImplementedError


class Stored(Source):
    """A folder, or an .npz file of which `arrays` names the arrays to take."""

    def __init__(
        self,
        path: Path,
        annotations: Path | None,
        arrays: Sequence[str],
        model: Model,
        task: Task,
        settings: Settings,
        workers: int | None,
        processes: Processes,
    ) -> None:
        self._model = model
        self._task = task
        self._annotations: Iterable[Path] = ()
        self._has_hooks = bool(settings.preprocess or settings.postprocess)
        if path.is_dir():
            self._data = self._files(path, annotations, settings)
        else:
            self._data = self._arrays(path, annotations, arrays, settings)
        self.reader = self._data.reader
        self.count = total = self._data.count
        # The batches are the same for any number of processes.
        size = settings.batch_size
        self._starts = range(processes.rank * size, processes.rank * size + total, size * processes.count)
        self._batches = [range(start, min(start + size, total)) for start in self._starts if start < total]
        self._loader = loader(self._data, self._batches, workers, model, processes.local_count)

    def files(self) -> Iterable[Path]:
        self._annotations = list(self._annotations)  # it may be a generator, and this may be called again
        return itertools.chain(self._data.files(), self._annotations)

    def trial(self) -> Labelled | None:
        return self._labelled(self._data[self._batches[0]]) if self._batches and not self._has_hooks else None

    def turns(self) -> Iterator[Labelled]:
        yield from map(self._labelled, self._loader)
        yield from [Labelled([], Batch([], {}), [])] * (len(self._starts) - len(self._batches))

    def _files(self, path: Path, annotations: Path | None, settings: Settings) -> LabelledData:
        model, preprocessing = self._model, settings.preprocessing_for(self._task)
        if len(model.inputs) != 1 and not settings.preprocess:
            raise ValueError(f"the model has {len(model.inputs)} inputs, so it needs an .npz file and not a folder")
        root, names, target, self._annotations = self._task.annotated(path, annotations)
        if not names:
            raise ValueError(f"{path} has no samples")
        if settings.preprocess:
            return Files(root, names, target, OwnReader(model, preprocessing, settings.preprocess))
        return Files(root, names, target, reader_for(model, root / names[0], preprocessing))

    def _arrays(self, path: Path, annotations: Path | None, names: Sequence[str], settings: Settings) -> LabelledData:
        if annotations:
            raise ValueError(f"--annotations are for a folder of pictures, and {path} is none")
        own = (
            OwnReader.of_batches(self._model, settings.preprocessing, settings.preprocess)
            if settings.preprocess
            else None
        )
        data = Arrays(path, self._model, settings.preprocessing, names, own)
        if isinstance(self._task, Classification):
            data.classes = self._task.numbered(data.target_stream)
        return data

    def _labelled(self, loaded: Loaded) -> Labelled:
        data, targets = self._data, loaded.targets.values
        if loaded.targets.fault:
            raise ValueError(loaded.targets.fault)
        if isinstance(data, Arrays) and data.classes is None:
            targets = self._task.targets(targets)
        names = list(map(data.name, loaded.targets.samples))
        return Labelled(names, self.reader.feed(loaded.decoded, self._model.device), targets)


class Given(Source):
    """Pairs of inputs and targets, which are read once."""

    def __init__(self, batches: Iterable[Any], model: Model, task: Task, settings: Settings) -> None:
        self._batches = batches
        self._model = model
        self._task = task
        self._preprocesses = settings.preprocess is not None
        self.reader = OwnReader.of_batches(model, settings.preprocessing, settings.preprocess)

    def turns(self) -> Iterator[Labelled]:
        start = 0
        for pair in self._batches:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                found = f"{len(pair)} items" if isinstance(pair, tuple | list) else f"a {type(pair).__name__}"
                raise ValueError(f"each batch must be a pair of inputs and targets, but one is {found}")
            labelled = self._labelled(start, pair[0], on_cpu(pair[1]))
            start += len(labelled.names)
            yield labelled

    def _labelled(self, start: int, inputs: Any, given: Any) -> Labelled:
        is_custom = isinstance(self._task, Custom)
        targets = self._task.targets(given)
        # `preprocess` may cut a sample into several windows, which `postprocess` joins again.
        is_counted = not is_custom or (
            self._preprocesses and isinstance(given, torch.Tensor | np.ndarray) and given.ndim
        )
        positions = list(range(len(targets))) if is_counted else None
        batch = self.reader.feed(Unprocessed(inputs, positions, None, {}), self._model.device)
        count = sum(len(call.positions) for call in batch.calls)
        names = list(map(str, range(start, start + count)))
        return Labelled(names, batch, split(given, count) if is_custom else targets, True, given)
