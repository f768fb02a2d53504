"""Shared memory that a DataLoader's workers use again, since a new page costs more than the copy into it."""

import shutil
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch

_BUFFERS_A_WORKER = 4
_SHARED_MEMORY = Path("/dev/shm")

Slot = tuple[int, int]  # a worker's number, and its own number for the buffer


class Buffer:
    """Its last byte says that it is in use. The worker sets that, and the model's process clears it."""

    def __init__(self, memory: torch.Tensor, address: tuple[uuid.UUID, Slot] | None = None) -> None:
        self.memory = memory
        self._address = address
        self._was_sent = False

    def release(self) -> None:
        self.memory.numpy()[-1] = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """The memory travels only once, because torch hands it over in a dialogue with the busy worker."""
        if self._address is None:
            return Buffer, (self.memory,)
        memory, self._was_sent = None if self._was_sent else self.memory, True
        return _arrived, (*self._address, memory)


class Buffers:
    """Each worker has a copy that makes buffers, and the original keeps those that arrive."""

    def __init__(self, key: uuid.UUID | None = None) -> None:
        self._key = key or uuid.uuid4()
        self._made: list[Buffer] = []
        self.received: dict[Slot, torch.Tensor] = {}
        _originals.setdefault(self._key, self)

    def __reduce__(self) -> tuple[type, tuple[uuid.UUID]]:
        return Buffers, (self._key,)

    def take(self, size: int) -> Buffer:
        """A buffer with room for at least so many bytes."""
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            return Buffer(torch.empty(size + 1, dtype=torch.uint8))
        free = [number for number, x in enumerate(self._made) if not x.memory[-1]]
        number = next((n for n in free if len(self._made[n].memory) > size), None)
        if number is None:
            number = free[0] if free else len(self._made)
            memory = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size + 1))
            self._made[number : number + 1] = [Buffer(memory, (self._key, (worker.id, number)))]
        self._made[number].memory[-1] = 1
        return self._made[number]


_originals: "weakref.WeakValueDictionary[uuid.UUID, Buffers]" = weakref.WeakValueDictionary()


def _arrived(key: uuid.UUID, slot: Slot, memory: torch.Tensor | None) -> Buffer:
    received = _originals[key].received
    if memory is not None:
        received[slot] = memory
    return Buffer(received[slot])


def fair_share(size: int) -> int:
    """At most `size`. Together, the workers leave half of the shared memory."""
    worker = torch.utils.data.get_worker_info()
    if worker and _SHARED_MEMORY.is_dir():
        return min(size, shutil.disk_usage(_SHARED_MEMORY).total // (2 * _BUFFERS_A_WORKER * worker.num_workers))
    return size
