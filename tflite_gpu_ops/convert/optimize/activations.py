"""The activations that our operators can end in, and the ways in which a graph may spell them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from ...ops.activations import NEGATIVE_SLOPE
from .reading import Reader, call_of, only_user

Tensor = torch.Tensor

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "relu_n1_to_1": functional.hardtanh,
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
}
_OUT_OF_PLACE: dict[str, Callable[..., Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_LAYERS = {
    nn.ReLU: "relu",
    nn.Tanh: "tanh",
    nn.Sigmoid: "sigmoid",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.Hardsigmoid: "hardsigmoid",
}
_BY_RANGE = {(0, 6): "relu6", (-1, 1): "relu_n1_to_1", (0, None): "relu"}
_BY_APPROXIMATION = {"none": "gelu", "tanh": "gelu_tanh"}
_BY_GATE = {"sigmoid": "silu", "hardsigmoid": "hardswish"}


class Activation(NamedTuple):
    name: str | None = None
    negative_slope: float = NEGATIVE_SLOPE

    def apply(self, y: Tensor) -> Tensor:
        """By torch. It may write over `y`, which must be no one else's."""
        if self.name is None:
            return y
        if self.name in _OUT_OF_PLACE:
            return _OUT_OF_PLACE[self.name](y)
        if self.name == "leaky_relu":
            return functional.leaky_relu(y, self.negative_slope, inplace=not y.requires_grad)
        return _FUNCTIONS[self.name](y, inplace=not y.requires_grad)


def activation_after(reader: Reader, y: fx.Node) -> tuple[Activation, list[fx.Node]]:
    """The activation that is all that reads `y`, and its nodes in order. With none, both are empty."""
    users = sorted(y.users)
    if len(users) == 1:
        return _of_one_reader(reader, y, users[0])
    if len(users) != 2 or reader.may_write(users[0]):
        return Activation(), []
    first, product = users
    gate, nodes = _of_one_reader(reader, y, first)
    if gate.name in _BY_GATE and _multiplies(product, y, nodes[-1]):
        return Activation(_BY_GATE[gate.name]), [*nodes, product]
    nodes = _shifted_relu6(reader, y, first)
    if nodes and _multiplies(product, y, nodes[-1]) and (last := _sixth(product)):
        return Activation("hardswish"), [*nodes, product, last]
    return Activation(), []


def _of_one_reader(reader: Reader, y: fx.Node, node: fx.Node) -> tuple[Activation, list[fx.Node]]:
    if (nodes := _shifted_relu6(reader, y, node)) and (last := _sixth(nodes[-1])):
        return Activation("hardsigmoid"), [*nodes, last]
    activation = _single(reader, node)
    return activation, [node] if activation.name else []


def _single(reader: Reader, node: fx.Node) -> Activation:
    if layer := reader.layer(node, *_LAYERS):
        return Activation(_LAYERS[type(layer)])
    if layer := reader.layer(node, nn.Hardtanh, nn.ReLU6):
        return Activation(_BY_RANGE.get((reader.read(layer, "min_val"), reader.read(layer, "max_val"))))
    if layer := reader.layer(node, nn.GELU):
        return Activation(_BY_APPROXIMATION.get(reader.read(layer, "approximate")))
    if layer := reader.layer(node, nn.LeakyReLU):
        return _leaky(reader.read(layer, "negative_slope"))
    call = call_of(node)
    if len(node.all_input_nodes) != 1:
        return Activation()
    if call.name in (*_LAYERS.values(), "relu6") and call.bound(input=None):
        return Activation(call.name)
    if call.name == "hardtanh" and (named := call.bound(input=None, min_val=-1, max_val=1)):
        return Activation(_BY_RANGE.get((named["min_val"], named["max_val"])))
    if call.name in ("clamp", "clip", "clamp_min") and (named := call.bound(input=None, min=None, max=None)):
        return Activation(_BY_RANGE.get((named["min"], named["max"])))
    if call.name == "gelu" and (named := call.bound(input=None, approximate="none")):
        return Activation(_BY_APPROXIMATION.get(named["approximate"]))
    if call.name == "leaky_relu" and (named := call.bound(input=None, negative_slope=NEGATIVE_SLOPE)):
        return _leaky(named["negative_slope"])
    return Activation()


def _leaky(slope: Any) -> Activation:
    return Activation("leaky_relu", float(slope)) if type(slope) in (int, float) else Activation()


def _shifted_relu6(reader: Reader, y: fx.Node, node: fx.Node) -> list[fx.Node]:
    """The nodes of `relu6(y + 3)`, if that starts here."""
    following = only_user(node)
    is_shift = _is(node, "add", y, 3) or _is(node, "add", 3, y)
    return [node, following] if is_shift and following and _single(reader, following).name == "relu6" else []


def _sixth(node: fx.Node) -> fx.Node | None:
    following = only_user(node)
    return following if following and (_is(following, "div", node, 6) or _is(following, "mul", node, 1 / 6)) else None


def _multiplies(node: fx.Node, y: fx.Node, gate: fx.Node) -> bool:
    return only_user(gate) is node and (_is(node, "mul", y, gate) or _is(node, "mul", gate, y))


def _is(node: fx.Node, name: str, *arguments: Any) -> bool:
    call = call_of(node)
    return call.name == name and call.arguments == arguments and not call.named
