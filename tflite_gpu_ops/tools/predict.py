"""Runs a model on files, pictures or batches."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..runtime.model import Model, Source
from ..runtime.tensor_info import TensorInfo
from .data.arrays import write_arrays
from .data.folders import is_sound, pictures_in, sounds_in
from .data.kinds import reader_for
from .data.layout import image_layout
from .data.own_inputs import OwnReader, Unprocessed, tensor_geometry
from .data.pictures import upright_picture
from .data.preprocessing import Preprocessing
from .data.readers import Call, Reader
from .data.samples import batches
from .judging import postprocessed
from .settings import Settings, check_keywords, opened
from .tasks.base import Record, Task
from .tasks.choice import choose_task, recognized
from .tasks.custom import Custom


class Results(NamedTuple):
    """One call. The outputs lead with its samples."""

    names: list[str]
    outputs: Sequence[torch.Tensor]
    call: Call


def predict(
    model: Model | Source,
    pictures: Any,
    task: str | None = None,
    labels: str | os.PathLike | Sequence[str] | None = None,
    *,
    preprocess: Callable[[Any], Any] | None = None,
    postprocess: Callable[[Any], Any] | None = None,
    **options: Any,
) -> list[Record]:
    """The records of `run --json`, one for each sample.

    `pictures` is a file, a folder, a Pillow image, a batch of inputs, or an iterable of those. The other arguments are
    those of `evaluate`, and `options` are those of `run`.
    """
    check_keywords("predict", options, "batch_size")
    settings = Settings.of(task=task, labels=labels, preprocess=preprocess, postprocess=postprocess, **options)
    loaded = opened(model, options)
    chosen = predicting_task(loaded, settings)
    is_one = isinstance(pictures, str | os.PathLike | Image.Image | torch.Tensor | np.ndarray | Mapping)
    if isinstance(pictures, tuple) and len(pictures) == len(loaded.inputs) > 1:
        is_one = all(isinstance(x, torch.Tensor | np.ndarray) for x in pictures)
    results = run_inputs(loaded, [pictures] if is_one else pictures, settings, settings.preprocessing_for(chosen))
    return [record for batch in results for record in records(chosen, batch, postprocess)]


def predicting_task(model: Model, settings: Settings) -> Task:
    """Outputs that we do not know are given as they are."""
    options = settings.task_options
    if settings.task or (
        not settings.postprocess and (options.labels or options.scores or options.layout or recognized(model))
    ):
        return choose_task(model, settings.task, options)
    return Custom(model, options)


def records(task: Task, results: Results, postprocess: Callable[[Any], Any] | None = None) -> list[Record]:
    if postprocess:
        predictions = task.adopt(postprocessed(results.outputs, results.call, postprocess), results.call.geometries)
    else:
        predictions = task.decode(results.outputs, results.call.geometries)
    if len(predictions) != len(results.names):
        raise ValueError(f"a batch has {len(predictions)} predictions, but {len(results.names)} samples")
    return [{"input": name, **task.record(x)} for name, x in zip(results.names, predictions, strict=True)]


def run_files(
    model: Model, paths: Sequence[Path], settings: Settings, preprocessing: Preprocessing
) -> Iterator[Results]:
    """Each sample starts from a fresh state. With no paths, the model runs once on zeros."""
    if paths:
        return _run_listed(model, paths, settings, preprocessing)
    return _run_arrays(model, paths, settings, preprocessing)


def run_inputs(
    model: Model, items: Iterable[Any], settings: Settings, preprocessing: Preprocessing
) -> Iterator[Results]:
    """What has no path is named by its position."""
    count = 0
    listed = itertools.chain.from_iterable(_listed(item, model, settings) for item in items)
    for is_batch, alike in itertools.groupby(listed, lambda item: not isinstance(item, Path | Image.Image)):
        run = _run_batches if is_batch else _run_listed
        for results in run(model, alike, settings, preprocessing):
            yield results._replace(names=[name or str(n) for n, name in enumerate(results.names, count)])
            count += len(results.names)


def _listed(item: Any, model: Model, settings: Settings) -> list[Any]:
    """The pictures or sounds of a folder, or the item as a path, a Pillow image or a batch."""
    if isinstance(item, str | os.PathLike):
        path = Path(item)
        if not path.is_dir():
            return [path]
        if names := max(pictures_in(path), sounds_in(path), key=len):
            return [path / name for name in names]
        raise ValueError(f"{path} has no pictures and no .wav files")
    takes_colours = len(model.inputs) == 1 and len(model.inputs[0].shape) == 4 and image_layout(model.inputs[0])
    has_pixels = isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] in ((3,), (4,))
    return [Image.fromarray(item) if takes_colours and has_pixels and not settings.preprocess else item]


def _run_listed(
    model: Model, items: Iterable[Any], settings: Settings, preprocessing: Preprocessing
) -> Iterator[Results]:
    if len(model.inputs) != 1 and not settings.preprocess:
        yield from _run_arrays(model, list(items), settings, preprocessing)
        return
    readers: dict[str, Reader] = {}
    for kind, alike in itertools.groupby(items, _kind):
        if kind == "arrays":
            yield from _run_arrays(model, list(alike), settings, preprocessing)
            continue
        while chunk := list(itertools.islice(alike, settings.batch_size)):
            if settings.preprocess:
                readers[kind] = OwnReader(model, preprocessing, settings.preprocess)
            elif kind not in readers:
                readers[kind] = reader_for(model, chunk[0] if isinstance(chunk[0], Path) else None, preprocessing)
            reader = readers[kind]
            batch = reader.feed(reader.decode(chunk), model.device)
            if batch.failures:
                raise ValueError(batch.failures[min(batch.failures)])
            for call in batch.calls:
                names = [str(chunk[n]) if isinstance(chunk[n], Path) else "" for n in call.positions]
                yield Results(names, reader.run(model, call.inputs), call)


def _kind(item: Path | Image.Image) -> str:
    if isinstance(item, Path) and item.suffix.lower() in (".npy", ".npz"):
        return "arrays"
    return "sounds" if isinstance(item, Path) and is_sound(item.name) else "pictures"


def _run_arrays(
    model: Model, paths: Sequence[Any], settings: Settings, preprocessing: Preprocessing
) -> Iterator[Results]:
    """Arrays, or a file for each input."""
    if settings.preprocess or not all(isinstance(path, Path) for path in paths):
        raise ValueError("for several inputs, or to preprocess arrays, pass batches of tensors")
    size = None
    if paths and _kind(paths[0]) == "pictures":
        width, height = upright_picture(paths[0], preprocessing.background).size
        size = height, width
    else:  # the task's letterbox is for pictures, and arrays would refuse it
        preprocessing = settings.preprocessing
    for names, inputs in batches(model, paths, preprocessing, settings.batch_size):
        outputs = Reader().run(model, inputs)
        geometry = tensor_geometry(model.inputs[0], inputs[0].shape[1:], preprocessing, size) if inputs else None
        if not inputs:
            outputs = tuple(y[None] for y in outputs)
        yield Results(names, outputs, Call(list(range(len(names))), [], [geometry] * len(names)))


def _run_batches(
    model: Model, items: Iterable[Any], settings: Settings, preprocessing: Preprocessing
) -> Iterator[Results]:
    reader = OwnReader.of_batches(model, settings.preprocessing, settings.preprocess)
    for item in items:
        has_targets = isinstance(item, tuple | list) and len(item) == 2
        if has_targets and (len(model.inputs) != 2 or isinstance(item[0], tuple | list | Mapping)):
            item = item[0]
        for call in reader.feed(Unprocessed(item, None, None, {}), model.device).calls:
            yield Results([""] * len(call.positions), reader.run(model, call.inputs), call)


def save_outputs(path: Path, infos: Sequence[TensorInfo], results: Sequence[Results]) -> None:
    """Samples take the place of an output's leading 1. Without one, several samples get an axis in front."""
    arrays: list[tuple[str, np.ndarray]] = []
    for info, *parts in zip(infos, *(batch.outputs for batch in results), strict=True):
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"output {info.name!r} changes its shape between inputs; save them in separate runs")
        y = torch.cat(parts)
        arrays.append((info.name, (y[:, 0] if y.shape[1:2] == (1,) else y.squeeze(0)).numpy()))
    write_arrays(path, arrays)
