"""The chains of a graph that one of our operators can stand for."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from ...ops.arguments import FLOATS
from . import fused
from .guards import Guards
from .layers import kind_of
from .symbols import Recording, operate

_BY_RANGE = {(0, 6): "relu6", (-1, 1): "relu_n1_to_1"}
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((torch.nn.ReLU, torch.relu, torch.relu_, functional.relu, "relu", "relu_"), "relu"),
    functional.relu6: "relu6",
    **dict.fromkeys((torch.nn.Tanh, torch.tanh, functional.tanh, "tanh"), "tanh"),
    **dict.fromkeys((torch.nn.Sigmoid, torch.sigmoid, functional.sigmoid, "sigmoid"), "sigmoid"),
}


class Change(NamedTuple):
    parts: list[torch.nn.Module | str]  # layers, and the names of functions
    replacement: Any


class _Match(NamedTuple):
    nodes: list[fx.Node]  # in order; the last has the result
    inputs: tuple
    make: Callable[[str | None], Any]  # for an activation
    place: fx.Node  # where the inputs are read
    takes_activation: bool = True


class Rewriter:
    """Whatever a pattern reads of a layer, it reads through the guards."""

    def __init__(self, recording: Recording, guards: Guards) -> None:
        self._recording = recording
        self._guards = guards
        nodes = list(recording.graph.nodes)
        self._writes_up_to = dict(
            zip(nodes, itertools.accumulate(map(self._may_write, nodes), initial=0), strict=False)
        )

    def rewrite(self) -> list[Change]:
        graph = self._recording.graph
        patterns = self._convolution, self._two_linears, self._softmax, self._cat
        changes, erased = [], set()
        for node in list(graph.nodes):
            if node in erased or not (match := next(filter(None, (each(node) for each in patterns)), None)):
                continue
            following = _only_user(match.nodes[-1])
            activation = self._activation(following) if following and match.takes_activation else None
            nodes = [*match.nodes, following] if following and activation else match.nodes
            replacement = match.make(activation)
            changes.append(Change([self._module(x) or x.name for x in nodes], replacement))
            with graph.inserting_before(match.place):
                call = graph.create_node("call_module", self._recording.name_of(replacement), match.inputs)
            nodes[-1].replace_all_uses_with(call)
            for old in reversed(nodes):
                graph.erase_node(old)
            erased.update(nodes)
        return changes

    def _convolution(self, node: fx.Node) -> _Match | None:
        conv = self._layer(node, torch.nn.Conv2d)
        if not conv or self._read(conv, "padding_mode") != "zeros" or not _is_dense_float(conv.weight):
            return None
        for name in "stride", "padding", "dilation", "groups":
            self._read(conv, name)
        following = _only_user(node)
        norm = following and self._layer(following, torch.nn.BatchNorm2d)
        if following and norm and self._has_fixed_statistics(norm) and not self._may_write_between(node, following):
            return _Match([node, following], node.args, functools.partial(fused.Conv2d, conv, norm), node)
        return _Match([node], node.args, functools.partial(fused.Conv2d, conv, None), node)

    def _has_fixed_statistics(self, norm: torch.nn.Module) -> bool:
        has_statistics = norm.running_mean is not None and norm.running_var is not None
        return has_statistics and not self._read(norm, "training")

    def _two_linears(self, node: fx.Node) -> _Match | None:
        is_in_place_sum = node.target is operate and node.args[0] == "iadd"
        is_sum = node.op != "call_module" and node.target in (operator.add, torch.add, "add", "add_")
        terms = sorted(x for x in node.all_input_nodes if _only_user(x))
        if not (is_sum or is_in_place_sum) or node.kwargs or len(terms) != 2 or len(node.args) != 2 + is_in_place_sum:
            return None
        first, second = (self._layer(x, torch.nn.Linear) for x in terms)
        if not (first and second) or first.out_features != second.out_features or self._may_write_between(*terms):
            return None
        if not (_is_dense_float(first.weight) and _is_dense_float(second.weight)):
            return None
        inputs = *terms[0].args, *terms[1].args
        return _Match([*terms, node], inputs, functools.partial(fused.TwoLinears, first, second), terms[1])

    def _softmax(self, node: fx.Node) -> _Match | None:
        dim = None
        if layer := self._layer(node, torch.nn.Softmax):
            dim = self._read(layer, "dim")
        elif node.op != "call_module" and node.target in (torch.softmax, functional.softmax, "softmax"):
            dim = _dim(node, None) if node.kwargs.get("dtype") is None and "out" not in node.kwargs else None
        if not isinstance(dim, int):
            return None
        return _Match([node], node.args[:1], functools.partial(fused.Softmax, dim), node)

    def _cat(self, node: fx.Node) -> _Match | None:
        if node.target not in (torch.cat, torch.concat, torch.concatenate) or "out" in node.kwargs:
            return None
        dim = _dim(node, 0)
        return _Match([node], node.args[:1], lambda _: fused.Cat(dim), node, False) if isinstance(dim, int) else None

    def _activation(self, node: fx.Node) -> str | None:
        if node.op == "call_module":
            if layer := self._layer(node, torch.nn.Hardtanh) or self._layer(node, torch.nn.ReLU6):
                return _BY_RANGE.get((self._read(layer, "min_val"), self._read(layer, "max_val")))
            return next((name for kind, name in _ACTIVATIONS.items() if self._layer(node, kind)), None)
        if node.op == "output" or "out" in node.kwargs or len(node.all_input_nodes) != 1 or not node.args:
            return None
        if node.target is functional.hardtanh:
            bounds = dict(zip(("min_val", "max_val"), node.args[1:], strict=False)) | dict(node.kwargs)
            return _BY_RANGE.get((bounds.get("min_val", -1), bounds.get("max_val", 1)))  # type: ignore[arg-type]
        return _ACTIVATIONS.get(node.target)

    def _module(self, node: fx.Node) -> Any:
        return getattr(self._recording.objects, str(node.target)) if node.op == "call_module" else None

    def _layer(self, node: fx.Node, kind: type) -> Any:
        module = self._module(node)
        return module if kind_of(module) is kind and len(node.args) == 1 and not node.kwargs else None

    def _read(self, layer: torch.nn.Module, name: str) -> Any:
        value = self._guards.attribute(layer, name)
        if isinstance(value, list):
            self._guards.contents(value)
        return value

    def _may_write_between(self, first: fx.Node, last: fx.Node) -> bool:
        return self._writes_up_to[first] != self._writes_up_to[last]

    def _may_write(self, node: fx.Node) -> bool:
        """Whether it may change a tensor that it is given."""
        if node.op == "call_module":
            layer = self._module(node)
            return hasattr(layer, "inplace") and bool(self._read(layer, "inplace"))
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        is_marked = name.endswith("_") or name == "setitem" or (node.target is operate and node.args[0] != "pow")
        has_flag = any(x is True for x in node.args)  # such as `inplace` or `training`, given by position
        has_keyword = any(node.kwargs.get(key) for key in ("inplace", "training", "out"))
        return node.op in ("call_function", "call_method") and (is_marked or has_flag or has_keyword)


def _is_dense_float(weight: torch.Tensor) -> bool:
    """A subclass may stand for quantized or sharded values, unless it is a compiler's."""
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) or torch.compiler.is_compiling()
    return is_plain and weight.dtype in (*FLOATS, torch.float64) and weight.numel() > 0


def _dim(node: fx.Node, default: int | None) -> Any:
    if len(node.args) == 1:
        return node.kwargs.get("dim", node.kwargs.get("axis", default))
    return node.args[1] if len(node.args) == 2 else None


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
