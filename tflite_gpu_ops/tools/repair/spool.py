"""Samples in temporary files, so that they can be read again in any order while memory stays flat."""

import random
import tempfile
from collections.abc import Iterable, Sequence

import torch


class Spool:
    """Each sample is a list of tensors, of the same shapes and dtypes as the others'."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._count = device, 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def __len__(self) -> int:
        return self._count

    def __setitem__(self, position: int, sample: Sequence[torch.Tensor]) -> None:
        if not self._count:
            self._forms = [(x.shape, x.dtype) for x in sample]
            self._size = sum(x.nbytes for x in sample)
        self._file.seek(position * self._size)
        for x in sample:
            self._file.write(x.cpu().numpy().tobytes())
        self._count = max(self._count, position + 1)

    def __getitem__(self, positions: Sequence[int]) -> list[torch.Tensor]:
        """As a batch on the device."""
        batch = [torch.empty((len(positions), *shape), dtype=dtype) for shape, dtype in self._forms]
        for row, position in enumerate(positions):
            self._file.seek(position * self._size)
            for x in batch:
                self._file.readinto(x[row : row + 1].numpy().data)
        return [x.to(self._device) for x in batch]

    def draw(self, samples: Iterable[Sequence[torch.Tensor]], most: int) -> None:
        """Reservoir sampling: each of the samples is as likely to stay as any other."""
        generator = random.Random(0)
        for number, sample in enumerate(samples):
            if (position := number if number < most else generator.randint(0, number)) < most:
                self[position] = sample

    def close(self) -> None:
        self._file.close()
