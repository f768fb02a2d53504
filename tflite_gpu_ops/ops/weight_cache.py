"""Keeps what is derived from weights until one of them is written to.

A tensor's version misses writes through `.data`, and inference tensors have none. So its storage is also marked as
copy-on-write. With no second owner nothing is ever copied, but torch clears the mark when it hands out a pointer to
write through. Our kernels ask for such pointers too, so a derived value must not share its sources' memory.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

Tensor = torch.Tensor
_Derived = TypeVar("_Derived", bound=tuple)
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


class _Watch:
    """One storage's state: `epoch` is a new object after each write."""

    def __init__(self) -> None:
        self.epoch: object = None
        self.holds_weights = False
        self.snapshot: np.ndarray | None = None  # of host memory that others can write to without torch
        self.entries: dict[Hashable, tuple[list, Any]] = {}  # a stamp and a value, for each user of this storage
        self.shortcuts: weakref.WeakKeyDictionary[object, Shortcut] = weakref.WeakKeyDictionary()

    def renew(self, x: Tensor) -> None:
        # NumPy's views leave a storage unresizable. torch refuses to mark shared or borrowed memory.
        if not x.is_cpu or x.untyped_storage().resizable():
            with contextlib.suppress(RuntimeError):
                torch._lazy_clone(x)
        self.snapshot = _bytes(x).copy() if x.is_cpu and not _is_marked(x) else None
        self.epoch = object()


_watches: dict[int, _Watch] = {}  # by the identity of the storage
_deriving = threading.Lock()
_derivations = 0


def derived(
    user: object, derive: Callable[..., _Derived], sources: Sequence[Tensor | None], *settings: Any
) -> _Derived | None:
    """`derive(*sources, *settings)`, kept for as long as the first source's memory.

    The result is None where nothing can be kept: under a compiler, or for a value that a capture would have to make.
    """
    global _derivations
    first = sources[0]
    if torch.compiler.is_compiling() or first is None or first.is_meta or not _are_real(sources):
        return None
    key = id(user), derive
    watch = _watches.get(id(first.untyped_storage()))
    stamp, value = watch.entries.get(key, (None, None)) if watch else (None, None)
    if stamp == [*map(_stamp, sources), settings]:
        return value
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    with _deriving, torch.inference_mode(False), torch.no_grad():
        _derivations += 1
        value = _in_place_of(value, derive(*sources, *settings))
        declare_weights(value)
        if first.is_cuda:
            torch.cuda.current_stream(first.device).synchronize()  # the next call may be on another stream
        for x in sources:
            if x is not None and _stamp(x) is False:
                _watch(x.untyped_storage()).renew(x)
        stamp = [*map(_stamp, sources), settings]
        if False not in stamp:
            _watch(first.untyped_storage()).entries[key] = stamp, value
    return value


def declare_weights(tensors: Iterable[Any]) -> None:
    """Lets a back end with memory of its own keep copies of these. Other tensors are never marked for that."""
    for x in tensors:
        if type(x) in _PLAIN_TYPES and x is not None and x.is_cpu and _are_real([x]):
            _watch(x.untyped_storage()).holds_weights = True


def is_declared_weight(x: Tensor) -> bool:
    """A part of a larger storage is not one, since a write to any of that would count."""
    storage = x.untyped_storage()
    watch = _watches.get(id(storage))
    return watch is not None and watch.holds_weights and storage.nbytes() == x.nbytes


class Shortcut:
    """A quick proof that a call is like an earlier one, so that what was worked out for that one still serves.

    torch's compiler has a check in C++ of tensors' types, layouts and gradients, and of modes such as autocast.
    """

    def __init__(self, x: Tensor, sources: Sequence[Tensor | None], value: Any) -> None:
        tensors = [each for each in sources if each is not None]
        any_sizes = [None] * x.dim()
        guards: Any = torch._C._dynamo.guards  # its stub has the wrong signature
        self._are_alike = guards.TensorGuards(
            x,
            *tensors,
            dynamic_dims_sizes=[any_sizes, *(list(each.shape) for each in tensors)],
            dynamic_dims_strides=[any_sizes, *(list(each.stride()) for each in tensors)],
        ).check
        self._count = len(tensors)
        self._marks = _marks(sources)
        self._derivations = _derivations  # a later one may renew a mark, or write over a derived tensor
        self.value = value

    def holds(self, x: Tensor, sources: Sequence[Tensor | None]) -> bool:
        tensors = [each for each in sources if each is not None]
        if self._derivations != _derivations or len(tensors) != self._count or not self._are_alike(x, *tensors):
            return False
        try:
            return _marks(sources) == self._marks
        except RuntimeError:  # an inference tensor has taken a source's place
            return False


def shortcut(user: object, x: Tensor, sources: Sequence[Any], value: Any) -> weakref.ref[Shortcut] | None:
    """For sources that `derived` has just served. It lasts as long as `user` and the first source's memory."""
    tensors = [each for each in sources if each is not None]
    if x.requires_grad or any(each.requires_grad or each.is_inference() or not _is_marked(each) for each in tensors):
        return None
    made = _watch(tensors[0].untyped_storage()).shortcuts[user] = Shortcut(x, sources, value)
    return weakref.ref(made)


def _marks(sources: Sequence[Tensor | None]) -> list:
    return [x is None or (_is_marked(x), id(x.untyped_storage()), x._version, x.storage_offset()) for x in sources]


def _watch(storage: torch.UntypedStorage) -> _Watch:
    if id(storage) not in _watches:
        _watches[id(storage)] = _Watch()
        weakref.finalize(storage, _watches.pop, id(storage))
    return _watches[id(storage)]


def _are_real(sources: Sequence[Tensor | None]) -> bool:
    is_traced = torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
    return not is_traced and _PLAIN_TYPES.issuperset(map(type, sources))


def _stamp(x: Tensor | None) -> tuple | bool | None:
    """All that decides a tensor's values, or False if it may have been written to since it was last looked at."""
    if x is None:
        return None
    watch = _watches.get(id(x.untyped_storage()))
    if watch is None or not (_is_marked(x) if watch.snapshot is None else np.array_equal(_bytes(x), watch.snapshot)):
        return False
    # CUDA's `_foreach` operators write through read-only pointers, but they raise the version.
    if x.is_cuda and x.is_inference():
        return False
    version = None if x.is_inference() else x._version
    return watch.epoch, version, x.dtype, x.shape, x.stride(), x.storage_offset()


def _bytes(x: Tensor) -> np.ndarray:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(x.untyped_storage()).numpy()


def _in_place_of(old: tuple | None, new: Any) -> Any:
    """Old tensors take the new values where they can, since a graph that the caller captured holds their addresses."""
    if old is None:
        return new
    return tuple(a.copy_(b) if _are_alike(a, b) else b for a, b in zip(old, new, strict=True))


def _are_alike(a: Any, b: Any) -> bool:
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_tensors and (a.shape, a.stride(), a.dtype, a.device) == (b.shape, b.stride(), b.dtype, b.device)
