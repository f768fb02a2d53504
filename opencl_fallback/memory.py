"""Buffers and images on a device."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import torch

from tflite_gpu_ops.errors import BackendError

from .device import Device
from .spec import Texture

_MOST_PACKINGS = 4  # each size of input has a kernel of its own
_TEXELS = {"float32": cl.channel_type.FLOAT, "float16": cl.channel_type.HALF_FLOAT, "int8": cl.channel_type.SIGNED_INT8}


class Place(NamedTuple):
    """Where a tensor starts."""

    buffer: cl.Buffer
    start: int = 0


Packed = list[Place | cl.Image]  # a kernel's weights


def allocate(device: Device, size: int) -> Place:
    _check_size(device, size)
    return Place(cl.Buffer(device.context, cl.mem_flags.READ_WRITE, max(size, 1)))


def upload(device: Device, array: np.ndarray) -> Place:
    if array.size == 0:
        return allocate(device, 0)
    _check_size(device, array.nbytes)
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    return Place(cl.Buffer(device.context, flags, hostbuf=np.ascontiguousarray(array).data))


def new_image(device: Device, texture: Texture, samples: int) -> cl.Image:
    texels = cl.ImageFormat(cl.channel_order.RGBA, _TEXELS[texture.dtype.name])
    return cl.create_image(device.context, cl.mem_flags.READ_WRITE, texels, (texture.width, texture.height * samples))


def bytes_of(x: torch.Tensor) -> np.ndarray:
    """A view of a contiguous tensor."""
    return x.detach().view(-1).view(torch.uint8).numpy()


class DeviceCopy:
    """A tensor's values on a device, and what the latest kernels to read them have packed from them."""

    def __init__(self, device: Device, x: torch.Tensor) -> None:
        self.place = upload(device, bytes_of(x.clone()))  # a NumPy view of `x` itself would hide later writes to it
        self._packed: dict[Hashable, Any] = {}

    def packed(self, key: Hashable, pack: Callable[[], Any]) -> Any:
        if (value := self._packed.get(key)) is None:
            value = pack()
            self._packed = dict([*self._packed.items(), (key, value)][-_MOST_PACKINGS:])
        return value


class Arena:
    """A buffer on the device, and pinned host memory that mirrors its start."""

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.buffer, self._size = device, allocate(device, size).buffer, size
        self._mirror = np.empty(0, np.uint8)

    def __len__(self) -> int:
        return self._size

    def mirror(self, size: int) -> np.ndarray:
        """One that was handed out before stays valid."""
        if len(self._mirror) < max(size, 1):
            size = max(size, min(2 * len(self._mirror), self._size), 1)
            pinned = cl.Buffer(self.device.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
            mapping: Any = cl.enqueue_map_buffer  # its stub has the wrong result
            self._mirror, _ = mapping(self.device.queue, pinned, cl.map_flags.READ | cl.map_flags.WRITE, 0, size, "u1")
        return self._mirror


def _check_size(device: Device, size: int) -> None:
    if size > device.capacity.buffer_bytes:
        most = device.capacity.buffer_bytes
        raise BackendError(f"{size:,} bytes are needed in one buffer, and {device.name} allows {most:,}")
