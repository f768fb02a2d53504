"""An operator's call, from the host's tensors to the device and back, and what a module keeps between two."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyopencl as cl

from tflite_gpu_ops.backends.kernel import Launch

from .device import Device
from .memory import Packed, Place


@dataclass(frozen=True, eq=False)
class RoundTrip:
    """Launches that are bound to buffers of their own."""

    device: Device
    inputs: Sequence[Place]
    launches: Sequence[Launch]
    results: Sequence[Place]

    def send(self, arrays: Mapping[int, np.ndarray]) -> None:
        for position, array in arrays.items():
            if array.size:
                cl.enqueue_copy(self.device.queue, self.inputs[position].buffer, array)

    def fetch(self, arrays: Sequence[np.ndarray]) -> None:
        """Launches, and waits for the results."""
        for launch in self.launches:
            launch()
        for array, result in zip(arrays, self.results, strict=True):
            cl.enqueue_copy(self.device.queue, array, result.buffer)


@dataclass(eq=False)
class Kept:
    """A kernel's packed weights, and its latest call by the shapes of its tensors."""

    packed: Packed | None = None
    idle: dict[Hashable, RoundTrip] = field(default_factory=dict)
