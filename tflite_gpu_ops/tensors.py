"""Between numpy, in which problems are described, and torch, in which they run."""

import functools

import numpy as np
import torch
from torch.autograd import forward_ad

from .ir.dtypes import BFLOAT16


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return BFLOAT16 if dtype == torch.bfloat16 else np.dtype(str(dtype).removeprefix("torch."))


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Always a copy: arrays that view a file's bytes are read-only and may be unaligned."""
    return torch.from_numpy(np.array(array, order="C")).to(device)


def needs_gradient(x: torch.Tensor) -> bool:
    """Whether autograd, backward or forward, would follow a result that is computed from `x` now."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None
