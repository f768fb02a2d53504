"""The way from files to a model's outputs, which each kind of file fills in."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...runtime import batching
from ...runtime.model import Model
from ..models import as_tuple
from .geometry import Geometry


class Call(NamedTuple):
    """Samples of one size."""

    positions: list[int]  # in their batch
    inputs: list[torch.Tensor]
    geometries: Sequence[Geometry | None]
    form: batching.Batch | None = None  # in which the user gave the inputs, if not as files


class Batch(NamedTuple):
    calls: list[Call]
    failures: dict[int, str]  # by position, why a sample could not be read


class Reader:
    """A subclass gives `sample`, or both `decode` and `feed`."""

    def sample(self, path: Path) -> tuple[np.ndarray, Geometry | None]:
        """One file's input. A file that cannot be read raises a ValueError that names it."""
        raise NotImplementedError

    def decode(self, paths: Sequence[Path]) -> Any:
        """The part of the work that a worker process does. Its tensors travel in shared memory."""
        samples, failures = {}, {}
        for position, path in enumerate(paths):
            try:
                samples[position] = self.sample(path)
            except ValueError as error:
                failures[position] = str(error)
        calls = []
        for _, alike in itertools.groupby(samples, lambda position: samples[position][0].shape):
            positions = list(alike)
            arrays, geometries = zip(*(samples[position] for position in positions), strict=True)
            calls.append(Call(positions, [torch.from_numpy(np.stack(arrays))], geometries))
        return Batch(calls, failures)

    def feed(self, decoded: Any, device: torch.device) -> Batch:
        """The rest of the work, in the process that has the device."""
        calls = [call._replace(inputs=[x.to(device, non_blocking=True) for x in call.inputs]) for call in decoded.calls]
        return Batch(calls, decoded.failures)

    def run(self, model: Model, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The raw outputs for a call's inputs, from a fresh state. They lead with the samples."""
        model.reset_state()
        return as_tuple(model(*inputs))
