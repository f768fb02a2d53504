"""What the tools need of any model: its outputs as a tuple, and inputs to try."""

import torch

from ..runtime.model import Result
from ..runtime.tensor_info import TensorInfo


def as_tuple(result: Result) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def random_input(info: TensorInfo, samples: int, generator: torch.Generator) -> torch.Tensor:
    """Wide integers are taken for indices or counts, so they stay small."""
    shape = samples, *info.shape
    if info.dtype.is_floating_point or info.dtype.is_complex:
        return torch.rand(shape, generator=generator).to(info.dtype)
    is_small = info.dtype == torch.bool or info.dtype.itemsize > 2
    low, high = (0, 1) if is_small else (torch.iinfo(info.dtype).min, torch.iinfo(info.dtype).max)
    return torch.randint(low, high + 1, shape, generator=generator).to(info.dtype)
