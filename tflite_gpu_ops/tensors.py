"""Between numpy, in which problems are described, and torch, in which they run."""

import contextlib
import functools
import hashlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from .ir.dtypes import bfloat16

_LEAST_SHARED_BYTES = 2**12
_constants: weakref.WeakValueDictionary[tuple, torch.Tensor] = weakref.WeakValueDictionary()


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return bfloat16() if dtype == torch.bfloat16 else np.dtype(str(dtype).removeprefix("torch."))


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Always a copy: arrays that view a file's bytes are read-only and may be unaligned."""
    return torch.from_numpy(np.array(array, order="C")).to(device)


def content_key(array: np.ndarray) -> tuple:
    """Equal only for arrays of the same type, shape and bytes."""
    return hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).ravel().data).digest(), array.shape, array.dtype


def upload_constant(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """For what nobody writes to. Equal arrays share a tensor, so signatures and batch sizes share weights."""
    if array.nbytes < _LEAST_SHARED_BYTES:
        return upload(array, device)
    key = content_key(array), device
    tensor = _constants.get(key)
    if tensor is None:
        tensor = _constants[key] = upload(array, device)
    return tensor


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Inside, torch computes real values, also while a compiler traces the caller with fake tensors."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def guard_of(x: torch.Tensor) -> Callable[[Any], bool]:
    """The check in C++ that torch's compiler makes: of the type, dtype, device, sizes, strides and `requires_grad`.

    It also compares the dispatch keys, with those that the thread adds or takes away, as autocast and functorch do.
    Each tensor has its own, since one check of several fails where a tensor is passed twice.
    """
    guards: Any = torch._C._dynamo.guards  # its stub has the wrong signature
    return guards.TensorGuards(x, dynamic_dims_sizes=[list(x.shape)], dynamic_dims_strides=[list(x.stride())]).check


def needs_gradient(x: torch.Tensor) -> bool:
    """Whether autograd, backward or forward, would follow a result that is computed from `x` now."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None
