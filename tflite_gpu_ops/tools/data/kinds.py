"""Picks the reader for a kind of file."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import torch

from ...runtime.model import Model
from .folders import is_sound
from .images import ImageBatch, ImageReader, Picture
from .preprocessing import Preprocessing
from .readers import Batch, Call, Reader
from .sounds import SoundReader


def reader_for(model: Model, path: Path | None, preprocessing: Preprocessing) -> Reader:
    """The reader of files like this one. A picture in memory has no path."""
    if path is not None and is_sound(path.name):
        return SoundReader(model, preprocessing)
    if preprocessing.features is not None:
        raise ValueError("--features is for .wav files")
    return _Pictures(ImageReader(model, 0, preprocessing))


class _Pictures(Reader):
    def __init__(self, images: ImageReader) -> None:
        self._images = images

    def decode(self, paths: Sequence[Picture]) -> ImageBatch:
        return self._images.load(paths)

    def feed(self, decoded: ImageBatch, device: torch.device) -> Batch:
        batch = self._images.finish(decoded)
        waiting, calls = iter(batch.geometries), []
        for x in batch.inputs:
            positions = list(itertools.islice(waiting, len(x)))
            geometries = [batch.geometries[position] for position in positions]
            calls.append(Call(positions, [x.to(device, non_blocking=True)], geometries))
        return Batch(calls, batch.failures)
