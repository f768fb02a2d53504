"""The model that a command's options name."""

import argparse
import math
from typing import Any

import torch

from ..runtime.model import Model, Result
from ..runtime.tensor_info import TensorInfo


def open_model(options: argparse.Namespace, **changes: Any) -> Model:
    chosen = {
        name: getattr(options, name) for name in ("device", "backend", "arithmetic", "precision", "opencl_device")
    }
    return Model(options.model, **chosen | changes)


def as_tuple(result: Result) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def class_count(model: Model, user: str) -> int:
    info = model.outputs[0]
    if math.prod(info.shape) != max(info.shape, default=1):
        raise ValueError(f"{user} needs a classifier, but output {info.name!r} has the shape {list(info.shape)}")
    return math.prod(info.shape)


def random_input(info: TensorInfo, samples: int, generator: torch.Generator) -> torch.Tensor:
    """Wide integers are taken for indices or counts, so they stay small."""
    shape = samples, *info.shape
    if info.dtype.is_floating_point or info.dtype.is_complex:
        return torch.rand(shape, generator=generator).to(info.dtype)
    is_small = info.dtype == torch.bool or info.dtype.itemsize > 2
    low, high = (0, 1) if is_small else (torch.iinfo(info.dtype).min, torch.iinfo(info.dtype).max)
    return torch.randint(low, high + 1, shape, generator=generator).to(info.dtype)
