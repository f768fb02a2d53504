"""Checking and describing a call takes several times as long as its launch. A call like an earlier one skips both."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ..backends.nvidia.kernel import KernelLaunch
from ..backends.nvidia.relaunch import Relaunch
from . import dispatch

_PLAIN_TYPES = {type(None), bool, int, float, str, torch.dtype}


class _Shortcut(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    kernel: str
    relaunch: Relaunch


_shortcuts: dict[Hashable, _Shortcut] = {}


class RealKernel:
    """What an operator does with real tensors."""

    def __init__(self, allocate: Callable[..., torch.Tensor], fill: Callable[..., dispatch.Run]) -> None:
        self._allocate, self._fill = allocate, fill

    def __call__(self, *arguments: Any) -> torch.Tensor:
        addresses: list[int] = []
        key = self, _signature(arguments, addresses, {}), dispatch.choice.get()
        if shortcut := _shortcuts.get(key):
            result = torch.empty_strided(shortcut.shape, shortcut.strides, dtype=shortcut.dtype, device=shortcut.device)
            shortcut.relaunch([*addresses, result.data_ptr()])
            dispatch.record(shortcut.kernel)
            return result
        result = self._allocate(*arguments)
        if result.numel():
            self._remember(key, self._fill(result, *arguments), result, addresses)
        return result

    def _remember(self, key: Hashable, run: dispatch.Run, result: torch.Tensor, addresses: list[int]) -> None:
        """Only where the launches were all the work: no input was copied, and the result was written in place."""
        launches = [launch for launch in run.launches if isinstance(launch, KernelLaunch)]
        is_direct = run.output.data_ptr() == result.data_ptr() and {x.data_ptr() for x in run.inputs} <= {*addresses}
        if is_direct and len(launches) == len(run.launches):
            if len(_shortcuts) >= dispatch.CACHED_CALLS:
                _shortcuts.clear()
            layout = result.shape, result.stride(), result.dtype, result.device
            _shortcuts[key] = _Shortcut(*layout, run.kernel, Relaunch(launches, [*addresses, result.data_ptr()]))


def _signature(arguments: tuple | list, addresses: list[int], distinct: dict[int, int]) -> tuple:
    """All that decides a call but the tensors' addresses, which are collected. Which of them coincide is part of it."""
    parts: list[Any] = []
    for x in arguments:
        if type(x) in _PLAIN_TYPES:
            parts.append(x)
        elif type(x) is list:
            parts.append(tuple(x) if x and type(x[0]) in _PLAIN_TYPES else _signature(x, addresses, distinct))
        else:
            addresses.append(address := x.data_ptr())
            number = distinct.setdefault(address, len(distinct))
            parts.append((x.shape, x.stride(), x.dtype, x.device, address % 16, number))
    return tuple(parts)
