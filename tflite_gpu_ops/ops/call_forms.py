"""What torch's functions do around their kernels: other names for arguments, `out=` and autocast."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Tensor = torch.Tensor
_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


def either(name: str, value: Any, alias: str, other: Any, default: Any = None) -> Any:
    """An argument that has two names. One with no default must be given."""
    if other is None:
        if value is None:
            raise TypeError(f"{name} is missing" if default is None else f"{name} must not be None")
        return value
    if value is not None and (default is None or value != default):
        raise TypeError(f"{alias} is another name for {name}, so give only one of them")
    return other


def into(out: Tensor, function: Callable[..., Tensor], *arguments: Any, casts: bool = False) -> Tensor:
    """Copies the function's result to `out`. As in torch, autocast leaves such a call alone."""
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, got {type(out).__name__}")
    if out.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("out requires a gradient, which a call with out= does not have")
    with torch.autocast("cuda" if out.is_cuda else "cpu", enabled=False):
        result = function(*arguments)
    if out.device != result.device:
        raise ValueError(f"out is on {out.device}, but the first input is on {result.device}")
    if out.dtype != result.dtype and not (casts and _kind(result.dtype) <= _kind(out.dtype)):
        raise TypeError(f"out is {out.dtype}, but the result is {result.dtype}")
    if out.shape != result.shape:
        if any(isinstance(x, Tensor) and _share_memory(x, out) for x in tree_leaves(arguments)):
            raise ValueError(f"out shares memory with an input, so it cannot be resized to {list(result.shape)}")
        if out.numel():
            warnings.warn(f"out had the shape {list(out.shape)}, and was resized to {list(result.shape)}", stacklevel=3)
        out.resize_as_(result, memory_format=torch.preserve_format)
    return out.copy_(result)


def _kind(dtype: torch.dtype) -> int:
    """The order of torch.can_cast, which the compiler cannot trace."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def is_autocast(device_type: str, x: Any) -> bool:
    """Whether autocast would cast this argument."""
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 and x.device.type == device_type


def in_lower_precision(device_type: str, *arguments: Any) -> list:
    """Autocast's rule for convolutions and matrix products."""
    dtype = torch.get_autocast_dtype(device_type)
    return [x.to(dtype) if is_autocast(device_type, x) else x for x in arguments]
