"""Carries pictures from a DataLoader's worker to the GPU, as pixels or as JPEG files."""

import collections
import functools
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image

from .geometry import Framing
from .jpeg import Jpeg, decoded
from .resizing import Source, View

_BYTES_A_PICTURE = 1 << 20  # 640x480 fits
_MOST_BYTES = 1 << 30  # offsets are int32
_PART_BYTES = 1 << 27  # of the JPEGs that are decoded at once
_BUFFERS_A_WORKER = 4
_SHARED_MEMORY = Path("/dev/shm")


class Buffers:
    """Shared memory that is used again, since a new page costs more than the copy into it.

    A buffer's last byte says that it is in use. The worker sets it, and the model's process clears it.
    """

    def __init__(self) -> None:
        self._made: collections.deque[torch.Tensor] = collections.deque(maxlen=_BUFFERS_A_WORKER)
        self._received: collections.deque[torch.Tensor] = collections.deque(maxlen=128)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Buffers, ()

    def take(self, size: int) -> torch.Tensor:
        """A buffer with room for at least so many bytes."""
        if torch.utils.data.get_worker_info() is None:
            return torch.empty(size + 1, dtype=torch.uint8)
        buffer = next((x for x in self._made if len(x) > size and not x[-1]), None)
        if buffer is None:
            buffer = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size + 1))
            self._made.append(buffer)
        buffer[-1] = 1
        return buffer

    def keep_mapped(self, buffer: torch.Tensor) -> None:
        """torch maps a buffer again unless its last arrival is still alive."""
        if buffer.is_shared():
            self._received.append(buffer)


def room_for(pictures: int) -> int:
    """The bytes of decoded pixels that a batch may carry. Together, the workers leave half of the shared memory."""
    room = min(pictures * _BYTES_A_PICTURE, _MOST_BYTES)
    worker = torch.utils.data.get_worker_info()
    if worker and _SHARED_MEMORY.is_dir():
        return min(room, shutil.disk_usage(_SHARED_MEMORY).total // (2 * _BUFFERS_A_WORKER * worker.num_workers))
    return room


class Part(NamedTuple):
    pixels: torch.Tensor  # flat, on the device
    sources: dict[int, Source]  # by position in the batch


class Shipment:
    """Pictures in a buffer. They can be fetched once, which frees it."""

    def __init__(self, buffer: torch.Tensor, device: torch.device) -> None:
        self.buffer = buffer
        self._device = device
        self._pixel_bytes = 0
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


class PixelShipment(Shipment):
    def __init__(self, buffers: Buffers, room: int, device: torch.device) -> None:
        super().__init__(buffers.take(room), device)
        self._room = room
        self._sources: dict[int, Source] = {}

    def add(self, position: int, image: Image.Image, frame: Framing) -> bool:
        """Whether there was room for this picture of bytes."""
        shape = image.height, image.width, len(image.getbands())
        end = self._pixel_bytes + math.prod(shape)
        if end > self._room:
            return False
        self.buffer.numpy()[self._pixel_bytes : end] = np.frombuffer(image.tobytes(), np.uint8)
        self._sources[position] = Source(interleaved(shape, self._pixel_bytes), frame)
        self._pixel_bytes = end
        return True

    def _fetch(self) -> Iterator[Part]:
        pixels = self.buffer[: self._pixel_bytes].to(self._device, copy=True)
        self.buffer[-1] = 0
        yield Part(pixels, self._sources)


class ShippedJpeg(NamedTuple):
    position: int
    path: Path | str
    jpeg: Jpeg
    frame: Framing


class JpegShipment(Shipment):
    def __init__(
        self, buffers: Buffers, files: Sequence[tuple[ShippedJpeg, bytes]], channels: int, device: torch.device
    ) -> None:
        self.files = [file for file, _ in files]
        self._lengths = [len(content) for _, content in files]
        self._channels = channels
        contents = np.frombuffer(b"".join(content for _, content in files), np.uint8)
        super().__init__(buffers.take(1 << len(contents).bit_length()), device)  # few sizes, so that buffers fit again
        self.buffer.numpy()[: len(contents)] = contents
        self._pixel_bytes = sum(channels * file.jpeg.height * file.jpeg.width for file in self.files)

    def _slices(self) -> Iterator[slice]:
        start = total = 0
        for number, file in enumerate(self.files):
            size = self._channels * file.jpeg.height * file.jpeg.width
            if total and total + size > _PART_BYTES:
                yield slice(start, number)
                start = number
                total = 0
            total += size
        yield slice(start, len(self.files))

    def _fetch(self) -> Iterator[Part]:
        contents = self.buffer[: sum(self._lengths)].split(self._lengths)
        for chosen in self._slices():
            planes, sources, start = [], {}, 0
            pictures = decoded(contents[chosen], self._channels, self._device)
            for (position, _, jpeg, frame), picture in zip(self.files[chosen], pictures, strict=True):
                if picture is not None and picture.shape == (self._channels, jpeg.height, jpeg.width):
                    planes.append(picture.reshape(-1))
                    sources[position] = Source(jpeg.upright_view(start), frame)
                    start += picture.numel()
            if planes:
                yield Part(torch.cat(planes), sources)
        self.buffer[-1] = 0


def interleaved(shape: Sequence[int], start: int = 0) -> View:
    """The view of a [y, x, channel] array."""
    _, width, channels = shape
    return View(start, width * channels, channels, 1)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out its few streams in turn. With another priority, this one is never one that captures a model."""
    return torch.cuda.Stream(device, priority=-1)
