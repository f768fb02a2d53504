"""Launches that were bound once, repeated on other tensors by changing only their addresses."""

import threading
from collections.abc import MutableSequence, Sequence

import torch

from .kernel import KernelLaunch


class Relaunch:
    """`addresses` are those of the caller's tensors. Any other in the launches is scratch. None is kept alive."""

    def __init__(self, launches: Sequence[KernelLaunch], addresses: Sequence[int]) -> None:
        self._lock = threading.Lock()
        indices = {address: index for index, address in enumerate(addresses)}
        self._launches = launches
        self._scratch_bytes: list[int] = []
        self._slots: list[tuple[MutableSequence[int], int, int]] = []
        for launch in launches:
            for position, x in launch.release_tensors():
                if x.data_ptr() not in indices:
                    indices[x.data_ptr()] = len(addresses) + len(self._scratch_bytes)
                    self._scratch_bytes.append(x.nbytes)
                self._slots.append((launch.values, position, indices[x.data_ptr()]))

    def __call__(self, addresses: list[int]) -> None:
        scratch = [
            torch.empty(size, dtype=torch.uint8, device=self._launches[0].device) for size in self._scratch_bytes
        ]
        addresses = addresses + [x.data_ptr() for x in scratch]
        with self._lock:
            for values, position, index in self._slots:
                values[position] = addresses[index]
            for launch in self._launches:
                launch()
