"""Carries pictures from a DataLoader's worker to the GPU, as pixels or as JPEG files.

The worker also plans their resizing. One process feeds the GPU, so it does as little as it can for each picture.
"""

import functools
import math
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image

from .buffers import Buffer, Buffers, fair_share
from .geometry import Framing
from .jpeg import Jpeg, decoded
from .resizing import Group, Source, View, planned

_BYTES_A_PICTURE = 1 << 20  # 640x480 fits
_MOST_BYTES = 1 << 30  # offsets are int32
_PART_BYTES = 1 << 27  # of the JPEGs that are decoded at once


class Part(NamedTuple):
    pixels: torch.Tensor  # flat, on the device
    groups: list[Group]  # their numbers are positions in the batch
    refused: dict[int, str]  # by position, the files that the decoder has left black


class Shipment:
    """Pictures in a buffer, and after them the plans for each part. They can be fetched once, which frees it."""

    def __init__(self, buffer: Buffer, device: torch.device) -> None:
        self.buffer = buffer
        self._device = device
        self._pixel_bytes = 0
        self._plans: slice | bytes = b""
        worker = torch.utils.data.get_worker_info()
        self._queue_length = 2 * worker.num_workers if worker else 1  # a DataLoader's default
        self._fetched: list[Part] | None = None

    def pin_memory(self) -> Self:
        """A DataLoader calls this in a thread of its own, so the fetching overlaps the batch before.

        It waits for `parts` if a queue of such batches would take much of the GPU's memory.
        """
        if self._device.type != "cuda":
            self._fetched = list(self._fetch())
        elif self._pixel_bytes * self._queue_length <= torch.cuda.get_device_properties(self._device).total_memory / 8:
            stream = _side_stream(self._device)
            with torch.cuda.stream(stream):
                self._fetched = list(self._fetch())
            stream.synchronize()
        return self

    def parts(self) -> Iterator[Part]:
        if self._fetched is None:
            yield from self._fetch()
            return
        for part in self._fetched:
            if part.pixels.is_cuda:  # it belongs to the side stream, which must not reuse it before we are done
                part.pixels.record_stream(torch.cuda.current_stream(self._device))
            yield part

    def _fetch(self) -> Iterator[Part]:
        raise NotImplementedError

    def _pack_plans(self, plans: bytes, start: int) -> None:
        """Where they do not fit, they take the DataLoader's slow pipe."""
        self._plans = plans
        if start + len(plans) < len(self.buffer.memory):
            self._plans = slice(start, start + len(plans))
            self.buffer.memory.numpy()[self._plans] = np.frombuffer(plans, np.uint8)

    def _unpacked_plans(self) -> list[list[Group]]:
        plans = self._plans
        return pickle.loads(self.buffer.memory.numpy()[plans].data if isinstance(plans, slice) else plans)


class PixelShipment(Shipment):
    def __init__(self, buffers: Buffers, pictures: int, device: torch.device) -> None:
        self._room = fair_share(min(pictures * _BYTES_A_PICTURE, _MOST_BYTES))
        super().__init__(buffers.take(self._room), device)
        self._sources: dict[int, Source] = {}

    def add(self, position: int, image: Image.Image, frame: Framing) -> bool:
        """Whether there was room for this picture of bytes."""
        shape = image.height, image.width, len(image.getbands())
        end = self._pixel_bytes + math.prod(shape)
        if end > self._room:
            return False
        self.buffer.memory.numpy()[self._pixel_bytes : end] = np.frombuffer(image.tobytes(), np.uint8)
        self._sources[position] = Source(interleaved(shape, self._pixel_bytes), frame)
        self._pixel_bytes = end
        return True

    def seal(self, channels: int, library: str) -> None:
        self._pack_plans(pickle.dumps([planned(self._sources, channels, library)]), self._pixel_bytes)
        self._sources = {}

    def _fetch(self) -> Iterator[Part]:
        pixels = self.buffer.memory[: self._pixel_bytes]
        if self._device.type == "cuda":  # a copy from unpinned memory would hold up the other thread's small ones
            pixels = pixels.pin_memory()
        pixels = pixels.to(self._device, non_blocking=True, copy=True)
        (groups,) = self._unpacked_plans()
        self.buffer.release()
        yield Part(pixels, groups, {})


class ShippedJpeg(NamedTuple):
    position: int
    path: Path | str
    jpeg: Jpeg
    frame: Framing
    content: bytes


class JpegShipment(Shipment):
    def __init__(
        self, buffers: Buffers, files: Sequence[ShippedJpeg], channels: int, library: str, device: torch.device
    ) -> None:
        self._channels = channels
        self._lengths = [len(file.content) for file in files]
        # Plain tuples are unpickled many times as fast as named ones and paths.
        self._files = [(x.position, str(x.path), (channels, x.jpeg.height, x.jpeg.width)) for x in files]
        sizes = [math.prod(shape) for *_, shape in self._files]
        self._slices = list(_slices(sizes))
        plans = pickle.dumps([planned(_decoded_sources(files[x], sizes[x]), channels, library) for x in self._slices])
        contents = np.frombuffer(b"".join(file.content for file in files), np.uint8)
        # Few sizes, so that buffers fit again.
        super().__init__(buffers.take(1 << (len(contents) + len(plans)).bit_length()), device)
        self.buffer.memory.numpy()[: len(contents)] = contents
        self._pack_plans(plans, len(contents))
        self._pixel_bytes = sum(sizes)

    def _fetch(self) -> Iterator[Part]:
        contents = self.buffer.memory[: sum(self._lengths)].split(self._lengths)
        for chosen, groups in zip(self._slices, self._unpacked_plans(), strict=True):
            planes, refused = [], {}
            pictures = decoded(contents[chosen], self._channels, self._device)
            for (position, path, shape), picture in zip(self._files[chosen], pictures, strict=True):
                if picture is None or picture.shape != shape:
                    refused[position] = path
                    picture = torch.zeros(shape, dtype=torch.uint8, device=self._device)
                planes.append(picture)
            yield Part(torch._utils._flatten_dense_tensors(planes), groups, refused)
        self.buffer.release()


def _slices(sizes: Sequence[int]) -> Iterator[slice]:
    start = total = 0
    for number, size in enumerate(sizes):
        if total and total + size > _PART_BYTES:
            yield slice(start, number)
            start = number
            total = 0
        total += size
    yield slice(start, len(sizes))


def _decoded_sources(files: Sequence[ShippedJpeg], sizes: Sequence[int]) -> dict[int, Source]:
    starts = np.cumsum([0, *sizes[:-1]]).tolist()
    return {x.position: Source(x.jpeg.upright_view(start), x.frame) for x, start in zip(files, starts, strict=True)}


def interleaved(shape: Sequence[int], start: int = 0) -> View:
    """The view of a [y, x, channel] array."""
    _, width, channels = shape
    return View(start, width * channels, channels, 1)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out its few streams in turn. With another priority, this one is never one that captures a model."""
    return torch.cuda.Stream(device, priority=-1)
