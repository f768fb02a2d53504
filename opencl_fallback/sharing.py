"""Constants on a device, found by their content, so that signatures and batch sizes share one copy of the weights."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tflite_gpu_ops.tensors import content_key

from .device import Device
from .memory import Place, upload

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Shared(Generic[T]):
    """Others find the value for as long as anybody holds this."""

    value: T


_alive: weakref.WeakValueDictionary[Hashable, Shared] = weakref.WeakValueDictionary()


def shared(device: Device, key: Hashable, make: Callable[[], T]) -> Shared[T]:
    found = _alive.get((device, key))
    if found is None:
        found = _alive[device, key] = Shared(make())
    return found


def shared_constant(device: Device, array: np.ndarray) -> Shared[Place]:
    return shared(device, content_key(array), lambda: upload(device, array))
