"""What the nodes of a recorded graph do. Whatever is read of a layer is read through the guards."""

import operator
import types
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from .guards import Guards, is_constant, namespace_of
from .layers import kind_of
from .symbols import Recording, operate

CATS = "cat", "concat", "concatenate"
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}


class Call(NamedTuple):
    """An operator's call, however it was spelt: `a += b`, `a.add_(b)` and `torch.add(a, b)` are all "add"."""

    name: str
    arguments: tuple
    named: dict[str, Any]
    is_in_place: bool

    def bound(self, **defaults: Any) -> dict[str, Any] | None:
        """The arguments by name, given all parameters in order. None if it has others."""
        if len(self.arguments) > len(defaults) or not self.named.keys() <= defaults.keys():
            return None
        return defaults | dict(zip(defaults, self.arguments, strict=False)) | self.named


class Match(NamedTuple):
    """Nodes that one call can replace."""

    replacement: Any
    nodes: list[fx.Node]  # in order; the last has the result
    inputs: tuple
    place: fx.Node  # where the inputs are read
    parts: Sequence[Any] = ()  # nodes and modules for the report, if not the nodes above
    operands: Sequence[fx.Node] = ()  # pure nodes that may be left unused


_NO_CALL = Call("", (), {}, False)


def call_of(node: Any) -> Call:
    """Its name is empty for all but torch's and Python's own functions and methods."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method") or "out" in node.kwargs:
        return _NO_CALL
    target: Any = node.target
    arguments = node.args
    if target is operate:
        name, arguments = str(arguments[0]), arguments[1:]
        name = f"{name[1:]}_" if name.startswith("i") else name
    elif isinstance(target, str):
        name = target
    elif str(getattr(target, "__module__", None)).startswith(("torch", "_operator")) and not _is_overload(target):
        name = target.__name__
    else:
        return _NO_CALL
    is_in_place = name.endswith("_") and target not in (operator.and_, operator.or_)
    name = name.removesuffix("_")
    named = dict(node.kwargs)
    parameters = target.__code__.co_varnames if isinstance(target, types.FunctionType) else ()
    if "inplace" in parameters:  # always the last, in torch.nn.functional
        position = parameters.index("inplace")
        flags = named.pop("inplace", False), *arguments[position:]
        if any(isinstance(flag, fx.Node) for flag in flags):
            return Call("", (), {}, is_in_place=True)
        is_in_place = any(flags)
        arguments = arguments[:position]
    return Call(_SYNONYMS.get(name, name), arguments, named, is_in_place)


def _is_overload(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def reads_metadata(node: fx.Node, names: Collection[str]) -> bool:
    """Whether it only asks a tensor for one of these attributes, or calls such a method."""
    return node.args[1] in names if node.target is getattr else node.op == "call_method" and node.target in names


class Reader:
    def __init__(self, recording: Recording, guards: Guards) -> None:
        self.recording = recording
        self.graph = recording.graph
        self._guards = guards
        self._writes_before: dict[fx.Node, int] = {}

    def count_writes(self) -> None:
        """For `are_undisturbed`, which knows only the nodes that there are now."""
        writes = 0
        for node in self.graph.nodes:
            self._writes_before[node] = writes
            writes += self.may_write(node)

    def module(self, node: Any) -> Any:
        """What a node calls, if that is a layer or a replacement."""
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return getattr(self.recording.objects, str(node.target)) if is_call else None

    def layer(self, node: Any, *kinds: type) -> Any:
        module = self.module(node)
        return module if kind_of(module) in kinds and len(node.args) == 1 and not node.kwargs else None

    def read(self, layer: nn.Module, name: str) -> Any:
        value = self._guards.attribute(layer, name)
        if isinstance(value, list):
            self._guards.contents(value)
            return tuple(value)
        return value

    def constant(self, value: Any) -> Any:
        """An argument, with tuples for lists and values for the nodes that name constants."""
        if isinstance(value, list | tuple):
            return tuple(map(self.constant, value))
        if isinstance(value, fx.Node) and value.op == "get_attr":
            named = getattr(self.recording.objects, str(value.target))
            return named if is_constant(named) else value
        return value

    def holder(self, node: Any) -> tuple[Any, str] | None:
        """The owner and the name of the tensor that a node fetches, if it does."""
        if not isinstance(node, fx.Node):
            return None
        if node.op == "get_attr":
            owner, name = self.recording.objects, str(node.target)
        elif node.target is getattr and isinstance(first := node.args[0], fx.Node) and first.op == "get_attr":
            owner, name = getattr(self.recording.objects, str(first.target)), str(node.args[1])
        else:
            return None
        is_owner = owner is self.recording.objects or isinstance(owner, nn.Module)
        namespace = namespace_of(owner, name) if is_owner else None
        return (owner, name) if namespace and isinstance(namespace[name], torch.Tensor) else None

    def are_undisturbed(self, nodes: Sequence[fx.Node]) -> bool:
        """Whether nothing else may write to a tensor from the first of these nodes to the last."""
        own = sorted({*nodes})
        between = self._writes_before[own[-1]] - self._writes_before[own[0]]
        return between == sum(map(self.may_write, own[:-1]))

    def may_write(self, node: fx.Node) -> bool:
        """Whether it may change a tensor that it is given."""
        if node.op == "call_module":
            layer = self.module(node)
            return hasattr(layer, "inplace") and bool(self.read(layer, "inplace"))
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        is_marked = name.endswith("_") or name == "setitem" or (node.target is operate and node.args[0] != "pow")
        has_flag = any(x is True for x in node.args)  # such as `inplace` or `training`, given by position
        has_keyword = any(node.kwargs.get(key) for key in ("inplace", "training", "out"))
        is_call = node.op in ("call_function", "call_method")
        return is_call and (is_marked or has_flag or has_keyword or call_of(node).is_in_place)
