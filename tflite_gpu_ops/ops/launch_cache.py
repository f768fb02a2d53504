"""Checking and describing a call takes several times as long as its launch. A call like an earlier one skips both."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends.nvidia.kernel import KernelLaunch
from ..backends.nvidia.relaunch import Relaunch
from ..tensors import guard_of
from . import dispatch

Tensor = torch.Tensor
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_MOST_UNDER_A_KEY = 16  # they are tried in turn
_is_none = functools.partial(operator.is_, None)


class _Copy(NamedTuple):
    """A strided view of one of a call's tensors, which the kernel takes as a contiguous copy."""

    position: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    def view_of(self, x: Tensor) -> Tensor:
        return (x if x.dtype == self.dtype else x.view(self.dtype)).as_strided(self.shape, self.strides)


class Replay:
    """The copies and launches of one call, for other tensors of the same layouts. It keeps no tensor alive."""

    def __init__(self, run: dispatch.Run, tensors: Sequence[Any], result: Tensor) -> None:
        addresses = _addresses(tensors)
        positions = _first_positions(addresses)
        self._kernel = run.kernel
        self._allocate = _allocator(tensors[0], result)
        # An address tells which tensor a launch read, but not among tensors that share one.
        self._aliases = [(positions[x], n) for n, x in enumerate(addresses) if x and positions[x] != n]
        self._copies_in = []
        addresses.append(result.data_ptr())
        for view, dense in run.inputs:
            if dense is not view:
                self._copies_in.append(_Copy(positions[view.data_ptr()], view.dtype, view.shape, view.stride()))
                addresses.append(dense.data_ptr())
        view, dense = run.output
        self._copy_out = None if dense is view else _Copy(0, view.dtype, view.shape, view.stride())
        if self._copy_out:
            addresses.append(dense.data_ptr())
        launches: Any = run.launches
        self._relaunch = Relaunch(launches, addresses).run

    @staticmethod
    def can_repeat(run: dispatch.Run, tensors: Sequence[Any]) -> bool:
        """Whether the run's launches and copies were all the work, as they are not where an input was first cast."""
        if not all(isinstance(launch, KernelLaunch) for launch in run.launches):
            return False
        addresses = _addresses(tensors)
        positions = _first_positions(addresses)
        for view, dense in run.inputs:
            position = positions.get(view.data_ptr())
            if position is None or (dense is not view and tensors[position].itemsize != view.itemsize):
                return False
        return math.gcd(16, *addresses) == 16

    def run(self, tensors: Sequence[Any]) -> Tensor | None:
        """The result, or None if these addresses do not suit the launches."""
        addresses = []
        for x in tensors:  # as `_addresses`, whose two frames would be a tenth of a small call
            addresses.append(0 if x is None else x.data_ptr())
        if math.gcd(16, *addresses) != 16:
            return None
        for first, second in self._aliases:
            if addresses[first] != addresses[second]:
                return None
        result = self._allocate(tensors[0])
        addresses.append(result.data_ptr())
        if self._copies_in or self._copy_out:
            self._through_copies(tensors, result, addresses)
        else:
            self._relaunch(addresses)
        for names in dispatch.records.get():
            names.append(self._kernel)
        return result

    def _through_copies(self, tensors: Sequence[Any], result: Tensor, addresses: list[int]) -> None:
        dense = [copy.view_of(tensors[copy.position]).contiguous() for copy in self._copies_in]
        if self._copy_out:
            dense.append(result.new_empty(self._copy_out.shape))
        self._relaunch(addresses + _addresses(dense))
        if self._copy_out:
            self._copy_out.view_of(result).copy_(dense[-1])


_Guard = Callable[[Any], bool]
_replays: dict[Hashable, list[tuple[_Guard, list[_Guard], Replay]]] = {}  # with the first tensor's guard apart


def replayed(context: Hashable, tensors: Sequence[Any], options: tuple) -> tuple[Tensor, Replay] | tuple[None, None]:
    """The result and what made it, if a like call was remembered under this context."""
    if not tensors or type(tensors[0]) not in _PLAIN_TYPES:
        return None, None
    try:
        known = _replays.get((context, options, len(tensors), tensors[0].shape, dispatch.choice.get()), ())
    except (TypeError, RuntimeError):  # an option has no hash, or a nested tensor no shape
        return None, None
    for first, others, replay in known:
        is_alike = first(tensors[0]) and (not others or all(map(operator.call, others, tensors[1:])))
        if is_alike and (result := replay.run(tensors)) is not None:
            return result, replay
    return None, None


def remember(context: Hashable, tensors: Sequence[Any], options: tuple, replay: Replay) -> None:
    if not (_is_constant(options) and all(x is None or type(x) in _PLAIN_TYPES for x in tensors)):
        return
    if len(_replays) >= dispatch.CACHED_CALLS:
        _replays.clear()
    key = context, options, len(tensors), tensors[0].shape, dispatch.choice.get()
    entry = guard_of(tensors[0]), [_is_none if x is None else guard_of(x) for x in tensors[1:]], replay
    _replays[key] = [entry, *_replays.get(key, ())][:_MOST_UNDER_A_KEY]  # a new list, since others may be reading


def _is_constant(option: Any) -> bool:
    """A tensor can stand for a number too, but it may change under the same hash."""
    if isinstance(option, tuple):
        return all(map(_is_constant, option))
    return isinstance(option, int | float | str | np.generic | torch.dtype | None)


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def _first_positions(addresses: list[int]) -> dict[int, int]:
    return {address: position for position, address in reversed(list(enumerate(addresses)))}


def _allocator(first: Tensor, result: Tensor) -> Callable[[Tensor], Tensor]:
    """A function of the first input. The fewer arguments torch has to parse, the sooner it allocates."""
    shape, strides, dtype = tuple(result.shape), result.stride(), result.dtype
    if result.is_cuda and torch.cuda.device_count() == 1:  # the compiler's allocator knows only the current GPU
        allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        return lambda _: allocate(shape, strides, dtype)
    if (first.shape, first.stride(), first.dtype) == (shape, strides, dtype):
        return torch.empty_like
    if first.dtype == dtype:
        return operator.methodcaller("new_empty_strided", shape, strides)
    return operator.methodcaller("new_empty_strided", shape, strides, dtype=dtype)
