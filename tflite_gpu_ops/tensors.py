"""Between numpy, in which models are lowered, and torch, in which they run."""

import numpy as np
import torch


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Always a copy: arrays that view a file's bytes are read-only and may be unaligned."""
    return torch.from_numpy(np.array(array, order="C")).to(device)
