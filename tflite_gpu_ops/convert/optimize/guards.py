"""What a trace read. Its graph stands for the `forward` only while all of that is unchanged."""

import enum
import itertools
import operator
import types
from collections.abc import Iterable
from typing import Any

import torch

MISSING = object()
_REGISTRIES = "_parameters", "_buffers", "_modules"
_CONSTANTS = {
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
}


def is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return type(value) in _CONSTANTS or isinstance(value, enum.Enum)


def namespace_of(owner: Any, name: str) -> dict[str, Any] | None:
    """The dict from which `getattr` takes an instance's attribute. Reading that is ten times as fast for a module."""
    if name in vars(owner):
        return vars(owner)
    if not isinstance(owner, torch.nn.Module) or hasattr(type(owner), name):
        return None
    return next((each for key in _REGISTRIES if name in (each := vars(owner)[key])), None)


class Guards:
    """Parallel lists, so that a call checks a whole network without a loop in Python."""

    def __init__(self) -> None:
        self._attributes: tuple[list, list[str], list] = [], [], []  # owners, names and values
        self._entries: tuple[list[dict], list[str], list] = [], [], []  # the same in namespaces
        self._classes: tuple[list, list[type]] = [], []
        self._tensors: tuple[list[dict], list[str]] = [], []  # namespaces and names
        self._empty: list[list | dict] = []
        self._containers: list[Any] = []  # lists, and views of dicts
        self._lengths: list[int] = []
        self._items: list[Any] = []
        self._for_compiler: list[tuple[Any, ...]] = []
        self._seen: set[tuple] = set()

    def attribute(self, owner: Any, name: str) -> Any:
        """A module's tensor may be replaced by another, since a graph fetches it at each call."""
        value = getattr(owner, name, MISSING)
        if not self._is_new("attribute", id(owner), name):
            return value
        is_module = isinstance(owner, torch.nn.Module)
        namespace = namespace_of(owner, name) if is_module else None
        if namespace is not None and namespace is not vars(owner):
            self._registry(owner, namespace, name)
        if namespace is not None and isinstance(value, torch.Tensor):
            _append(self._tensors, namespace, name)
        elif isinstance(value, types.MethodType) and value.__self__ is owner:  # each look makes a new one
            self._method(owner, name)
        else:
            if is_module and name == "__class__":
                _append(self._classes, owner, value)
            elif namespace is not None:
                _append(self._entries, namespace, name, value)
            else:
                _append(self._attributes, owner, name, value)
            if is_constant(value) or (is_module and isinstance(value, torch.nn.Module | types.FunctionType)):
                self._for_compiler.append((_has_attribute, owner, name, value))
        return value

    def entry(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace.get(name, MISSING)
        if self._is_new("entry", id(namespace), name):
            _append(self._entries, namespace, name, value)
            if is_constant(value):
                self._for_compiler.append((_has_entry, namespace, name, value))
        return value

    def contents(self, container: list | dict) -> None:
        if not self._is_new("contents", id(container)):
            return
        is_dict = isinstance(container, dict)
        self._for_compiler.append((_has_items, container, list(_values(container, is_dict)), is_dict))
        if not container:
            self._empty.append(container)
            return
        for view in (container.keys(), container.values()) if isinstance(container, dict) else (container,):
            self._containers.append(view)
            self._lengths.append(len(view))
            self._items += view

    def hold(self) -> bool:
        missing = itertools.repeat(MISSING)
        owners, names, values = self._attributes
        namespaces, keys, entries = self._entries
        modules, classes = self._classes
        return (
            not any(self._empty)
            and list(map(len, self._containers)) == self._lengths
            and _are_identical(itertools.chain.from_iterable(self._containers), self._items)
            and list(map(type, modules)) == classes
            and _are_identical(map(getattr, owners, names, missing), values)
            and _are_identical(map(dict.get, namespaces, keys, missing), entries)
            and all(issubclass(kind, torch.Tensor) for kind in {*map(type, map(dict.get, *self._tensors))})
        )

    def hold_for_compiler(self) -> bool:
        """Reads the settings and submodules in a way that torch.compile follows, so that it guards them in turn."""
        return all([check(owner, *expected) for check, owner, *expected in self._for_compiler])  # noqa: C419

    def _registry(self, module: torch.nn.Module, registry: dict, name: str) -> None:
        """The module still has that dict, and no plain attribute hides the name in it."""
        self.entry(vars(module), next(key for key in _REGISTRIES if vars(module)[key] is registry))
        self.entry(vars(module), name)

    def _method(self, owner: Any, name: str) -> None:
        if isinstance(owner, torch.nn.Module):
            self.entry(vars(owner), name)
            self.attribute(type(owner), name)

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _append(columns: tuple[list, ...], *row: Any) -> None:
    for column, value in zip(columns, row, strict=True):
        column.append(value)


def _are_identical(these: Iterable, those: Iterable) -> bool:
    return all(map(operator.is_, these, those))


def _values(container: Any, is_dict: bool) -> Iterable:
    return container.values() if is_dict else container


def _is_same(value: Any, expected: Any) -> bool:
    if isinstance(expected, torch.nn.Module | torch.Tensor | types.FunctionType | types.NoneType):
        return value is expected
    return not isinstance(value, torch.Tensor) and value == expected


def _has_attribute(owner: Any, name: str, expected: Any) -> bool:
    return _is_same(getattr(owner, name), expected)


def _has_entry(namespace: dict[str, Any], name: str, expected: Any) -> bool:
    return _is_same(namespace[name], expected)


def _has_items(container: Any, expected: list, is_dict: bool) -> bool:
    return len(container) == len(expected) and all(map(_is_same, _values(container, is_dict), expected))
