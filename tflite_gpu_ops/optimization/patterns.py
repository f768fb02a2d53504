"""The chains of a graph that one of our operators can stand for."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx
from torch.nn import functional

from .. import nn
from ..ops.arguments import FLOATS
from .modules import Cat, Softmax, TwoLinears
from .tracing import has_hooks, may_mutate

_Layer = TypeVar("_Layer", bound=torch.nn.Module)
_BY_RANGE = {(0, 6): "relu6", (-1, 1): "relu_n1_to_1"}
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((torch.nn.ReLU, torch.relu, torch.relu_, functional.relu, "relu", "relu_"), "relu"),
    **dict.fromkeys((torch.nn.ReLU6, functional.relu6), "relu6"),
    **dict.fromkeys((torch.nn.Tanh, torch.tanh, "tanh"), "tanh"),
    **dict.fromkeys((torch.nn.Sigmoid, torch.sigmoid, "sigmoid"), "sigmoid"),
}


class _Match(NamedTuple):
    nodes: list[fx.Node]  # in order; the last has the result
    inputs: tuple
    make: Callable[[str | None], torch.nn.Module]  # for an activation
    place: fx.Node  # where the inputs are read
    takes_activation: bool = True


def rewrite(module: fx.GraphModule) -> list[str]:
    """Gives a line for each change."""
    graph, notes, erased = module.graph, [], set()
    for node in list(graph.nodes):
        matches = (pattern(node) for pattern in (_convolution, _two_linears, _softmax, _cat) if node not in erased)
        if not (match := next(filter(None, matches), None)):
            continue
        following = _only_user(match.nodes[-1])
        activation = _activation(following) if following and match.takes_activation else None
        nodes = [*match.nodes, following] if following and activation else match.nodes
        replacement, name = match.make(activation), f"{node.name}_fused"
        while hasattr(module, name):
            name += "_"
        labels = (str(each.target) if each.op == "call_module" else each.name for each in nodes)
        notes.append(f"{' + '.join(labels)}: {type(replacement).__name__}")
        module.add_module(name, replacement.eval())
        with graph.inserting_before(match.place):
            nodes[-1].replace_all_uses_with(graph.call_module(name, match.inputs))
        for old in reversed(nodes):
            graph.erase_node(old)
        erased.update(nodes)
    module.delete_all_unused_submodules()
    module.recompile()
    return notes


def _convolution(node: fx.Node) -> _Match | None:
    conv = _layer(node, torch.nn.Conv2d)
    if not conv or conv.padding_mode != "zeros" or conv.weight.dtype not in FLOATS or not conv.weight.numel():
        return None
    following, weight, bias, nodes = _only_user(node), conv.weight, conv.bias, [node]
    if following and (norm := _layer(following, torch.nn.BatchNorm2d)) and norm.running_var is not None:
        assert norm.running_mean is not None
        scale = (norm.running_var.double() + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        shift = ((0 if bias is None else bias) - norm.running_mean.double()) * scale
        weight = torch.empty_like(weight).copy_(weight * scale.view(-1, 1, 1, 1))
        bias, nodes = (shift if norm.bias is None else shift + norm.bias).to(weight.dtype), [node, following]
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    return _Match(nodes, node.args, lambda activation: nn.Conv2d(weight, bias, *geometry, activation=activation), node)


def _two_linears(node: fx.Node) -> _Match | None:
    is_sum = node.op != "call_module" and node.target in (operator.add, operator.iadd, torch.add, "add", "add_")
    terms = sorted(x for x in node.all_input_nodes if _only_user(x))
    if not is_sum or node.kwargs or len(terms) != 2:
        return None
    first, second = (_layer(x, torch.nn.Linear) for x in terms)
    if not (first and second) or first.out_features != second.out_features:
        return None
    if first.weight.dtype not in FLOATS or first.weight.dtype != second.weight.dtype or _may_mutate_between(*terms):
        return None
    inputs = *terms[0].args, *terms[1].args
    return _Match([*terms, node], inputs, lambda name: TwoLinears.from_torch(first, second, activation=name), terms[1])


def _softmax(node: fx.Node) -> _Match | None:
    dim: Any = None
    if layer := _layer(node, torch.nn.Softmax):
        dim = layer.dim
    elif node.op != "call_module" and node.target in (torch.softmax, functional.softmax, "softmax"):
        dim = _dim(node, None) if node.kwargs.get("dtype") is None else None
    return _Match([node], node.args[:1], lambda name: Softmax(dim, name), node) if isinstance(dim, int) else None


def _cat(node: fx.Node) -> _Match | None:
    if node.target not in (torch.cat, torch.concat, torch.concatenate) or "out" in node.kwargs:
        return None
    dim = _dim(node, 0)
    return _Match([node], node.args[:1], lambda _: Cat(dim), node, False) if isinstance(dim, int) else None


def _dim(node: fx.Node, default: int | None) -> Any:
    if len(node.args) == 1:
        return node.kwargs.get("dim", node.kwargs.get("axis", default))
    return node.args[1] if len(node.args) == 2 else None


def _activation(node: fx.Node) -> str | None:
    if node.op == "call_module":
        if layer := _layer(node, torch.nn.Hardtanh):
            return _BY_RANGE.get((layer.min_val, layer.max_val))  # type: ignore[arg-type]
        return next((name for kind, name in _ACTIVATIONS.items() if _layer(node, kind)), None)
    if len(node.args) != 1 or "out" in node.kwargs or node.op == "output":
        return None
    if node.target is functional.hardtanh:
        return _BY_RANGE.get((node.kwargs["min_val"], node.kwargs["max_val"]))  # type: ignore[arg-type]
    return _ACTIVATIONS.get(node.target)


def _module(node: fx.Node) -> torch.nn.Module | None:
    root = node.graph.owning_module
    return root.get_submodule(str(node.target)) if root and node.op == "call_module" else None


def _layer(node: fx.Node, kind: type[_Layer]) -> _Layer | None:
    """A subclass or a hook may compute something else."""
    module = _module(node)
    return module if type(module) is kind and len(node.args) == 1 and not has_hooks(module) else None


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _may_mutate_between(first: fx.Node, last: fx.Node) -> bool:
    while (first := first.next) is not last:
        module = _module(first)
        is_known = module is None or isinstance(module, nn._Frozen) or type(module).__module__.startswith("torch.nn.")
        if may_mutate(first) or not is_known or getattr(module, "inplace", False) or (module and has_hooks(module)):
            return True
    return False
