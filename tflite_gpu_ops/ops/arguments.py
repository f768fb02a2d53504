"""Checks and conventions that the operators share. They also run on fake tensors, whose sizes may be symbols."""

from collections.abc import Sequence

import torch

FLOATS = torch.float32, torch.float16, torch.bfloat16


def check_tensor(
    name: str,
    x: torch.Tensor | None,
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    shape: Sequence[int | str] | None = None,
) -> None:
    """A name in `shape` stands for any size. An absent tensor passes."""
    if x is None:
        return
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise TypeError(f"{name} must be a dense tensor, not a sparse, nested or quantized one")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but the first input is on {device}")
    if shape is None:
        return
    if x.dim() != len(shape) or not all(isinstance(a, str) or a == b for a, b in zip(shape, x.shape, strict=True)):
        raise ValueError(f"{name} must have the shape [{', '.join(map(str, shape))}], got {list(x.shape)}")


def check_range(name: str, value: int, dtype: torch.dtype) -> None:
    limits = torch.iinfo(dtype)
    if not limits.min <= value <= limits.max:
        raise ValueError(f"{name} is {value}, which is outside the range of {dtype}")


def checked_axis(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"dim is {dim}; it must be from {-rank} to {rank - 1}")
    return dim % rank


def channels_last_order(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def is_channels_last(x: torch.Tensor) -> bool:
    """Whether torch's operators would take it to be. Where both formats fit, the strides of its unit axes decide."""
    if x.dim() not in (4, 5):
        return False
    shape, strides = x.shape, x.stride()
    reach = strides[1]
    for axis in reversed(channels_last_order(x.dim())):
        if reach == 0 or shape[axis] == 0 or strides[axis] < reach or (axis == 0 and reach == strides[1]):
            return False
        reach = strides[axis] * shape[axis]
    return True


def new_result(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    if not channels_last:
        return like.new_empty(shape, dtype=dtype)
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def with_depth(x: torch.Tensor, zero: int = 0) -> torch.Tensor:
    """A sum of no products equals one product of zeros, which kernels can take."""
    return x if x.shape[-1] else x.new_full((*x.shape[:-1], 1), zero)
