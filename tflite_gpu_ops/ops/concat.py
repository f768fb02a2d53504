"""Concatenation."""

import functools
from collections.abc import Sequence

import torch

from ..ir.operations import Concat
from .arguments import channels_last_order, check_tensor, checked_axis, is_channels_last, new_result
from .call_forms import either, into
from .dispatch import Run, run
from .library import define

_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_operation = functools.cache(Concat)


def cat(
    tensors: Sequence[torch.Tensor], dim: int = 0, *, out: torch.Tensor | None = None, axis: int | None = None
) -> torch.Tensor:
    """torch.cat. `axis` is another name for `dim`."""
    if isinstance(tensors, torch.Tensor):
        raise TypeError("tensors must be a sequence of tensors, not one tensor")
    if len(tensors) == 0:
        raise ValueError("cat needs at least one tensor")
    if axis is not None:
        dim = either("dim", dim, "axis", axis, default=0)
    if out is not None:
        return into(out, _cat, list(tensors), dim, casts=True)
    return _cat(list(tensors), dim)


def _allocate(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    if any(x is None for x in tensors):  # which the dispatcher lets through
        raise TypeError("tensors must not hold None")
    # As in torch, an empty vector joins anything.
    shaped = [x for x in tensors if x.dim() != 1 or x.shape[0] != 0] or tensors
    first, shape = tensors[0], list[int | str](shaped[0].shape)
    if not shape:
        raise ValueError("tensors with no axes cannot be joined")
    axis = checked_axis(dim, len(shape))
    shape[axis] = "any"
    for index, x in enumerate(tensors):
        is_skipped = x.dim() == 1 and x.shape[0] == 0
        check_tensor(f"tensors[{index}]", x, (x.dtype,), first.device, None if is_skipped else shape)
    joined = [*shaped[0].shape[:axis], sum(x.shape[axis] for x in shaped), *shaped[0].shape[axis + 1 :]]
    dtype = functools.reduce(torch.promote_types, dict.fromkeys(x.dtype for x in tensors))
    return new_result(first, joined, dtype, all(map(is_channels_last, tensors)))


def _fill(y: torch.Tensor, tensors: Sequence[torch.Tensor], dim: int) -> Run:
    order = tuple(range(y.dim())) if y.is_contiguous() else channels_last_order(y.dim())
    *inputs, output = (_as_sample(x.to(y.dtype), order) for x in (*tensors, y) if x.numel())
    return run(_operation(order.index(dim % y.dim())), inputs, [], output)


def _as_sample(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """In the order of the result's memory, and as integers: only bits move."""
    x = x.permute(order)
    if x.is_complex():
        x = torch.view_as_real(x)
    return x.view(_CARRIERS[x.itemsize]).unsqueeze(0)


_cat = define("cat(Tensor[] tensors, int dim) -> Tensor", _allocate, _fill)
