"""Lets values stay channels-last from one of our convolutions to the next, and restores them for all other readers.

A value is tracked from its convolution through the operators that give the same in any layout. From its first other
reader on, only the restored tensor is used, under all of the value's names. So views and writes act as they did.
"""

import operator
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from . import fused
from .convolution import Conv2d, Stretch
from .pooling import MaxPool, Mean, Scale
from .reading import CATS, Reader, call_of, reads_metadata
from .turning import aligned, restored

_METADATA = "shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_cuda"
# Of contiguous operands each of these makes a new contiguous tensor, unless it works in place.
_POINTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "exp", "sqrt", "rsqrt", "maximum", "minimum", "clamp", "clip"),
    *("relu", "relu6", "hardtanh", "tanh", "sigmoid", "silu", "hardswish", "hardsigmoid", "gelu", "leaky_relu"),
    *("elu", "selu", "mish", "softplus", "prelu"),
}
_OVER_IMAGES = {
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d", "mean", "sum", "amax"),
    *("interpolate", "batch_norm", "pad"),
}
_LAYERS = (
    *(nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.Hardswish, nn.Hardsigmoid, nn.GELU),
    *(nn.LeakyReLU, nn.ELU, nn.SELU, nn.Mish, nn.Softplus, nn.PReLU, nn.BatchNorm2d, nn.ZeroPad2d),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    *(nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d),
)


@dataclass(eq=False)
class _Value:
    """One tensor. Operators in place give it more names."""

    flag: fx.Node
    stretch: Stretch
    names: list[fx.Node] = field(default_factory=list)


class LayoutPass:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._graph = reader.graph
        self._values: dict[fx.Node, _Value] = {}
        self._restored: dict[fx.Node, fx.Node] = {}
        self._turned_inputs: dict[fx.Node, fx.Node] = {}  # copies that are valid until something is written to
        self._convolutions: list[Conv2d] = []
        self._joined: dict[Stretch, Stretch] = {}

    def run(self) -> None:
        for node in list(self._graph.nodes):
            self._use_restored(node)
            with self._graph.inserting_before(node):
                if isinstance(conv := self._reader.module(node), Conv2d):
                    self._convolution(node, conv)
                    continue
                if not (reads_metadata(node, _METADATA) or self._passes_through(node)):
                    self._restore_operands(node)
            if self._reader.may_write(node):
                self._turned_inputs.clear()
        for conv in self._convolutions:
            conv.stretch = self._whole(conv.stretch)

    def _convolution(self, node: fx.Node, conv: Conv2d) -> None:
        x: Any = node.args[0]
        _, residual, pads = node.args
        readers = sum(user.args[:2].count(x) for user in x.users if isinstance(self._reader.module(user), Conv2d))
        if x not in self._values and x not in self._turned_inputs and readers > 1:
            turn = self._graph.call_method("turned", (self._graph.get_attr(str(node.target)), x))
            self._turned_inputs[x] = self._track_pair(turn, Stretch(copies=1))
        operands = [self._turned_inputs.get(each, each) for each in (x, residual)]  # type: ignore[arg-type]
        copies_residual = residual is not None and operands[1] not in self._values  # the kernel reads any input itself
        stretch = conv.stretch = self._join(Stretch(int(copies_residual), convolutions=1), *operands)
        self._convolutions.append(conv)
        arguments = operands[0], self._flag(operands[0]), operands[1], self._flag(operands[1]), pads
        call = self._graph.create_node("call_module", node.target, arguments)
        node.replace_all_uses_with(self._track_pair(call, stretch))
        self._graph.erase_node(node)

    def _passes_through(self, node: fx.Node) -> bool:
        """Track the result of an operator that takes any layout, if it is one."""
        tracked = [x for x in node.all_input_nodes if x in self._values]
        if not tracked or not node.args:
            return False
        call = call_of(node)
        if call.name in CATS or isinstance(self._reader.module(node), fused.Cat):
            is_listed = isinstance(node.args[0], list | tuple)
            return is_listed and self._align(node, [x for x in node.args[0] if isinstance(x, fx.Node)])  # type: ignore[union-attr]
        if isinstance(self._reader.module(node), MaxPool | Mean):
            return self._follow(node, node.args[0], is_in_place=False)
        if isinstance(self._reader.module(node), Scale):
            return self._align(node, node.all_input_nodes)
        if layer := self._reader.layer(node, *_LAYERS):
            gives_pair = hasattr(layer, "return_indices") and self._reader.read(layer, "return_indices")
            return not gives_pair and self._follow(node, node.args[0], self._reader.may_write(node))
        if call.name in _OVER_IMAGES and not _may_give_indices(node, call.name):
            return tracked == [node.args[0]] and self._follow(node, node.args[0], is_in_place=False)
        if call.name not in _POINTWISE:
            return False
        if not call.is_in_place:
            return self._align(node, node.all_input_nodes)
        return self._follow(node, call.arguments[0], is_in_place=True)

    def _follow(self, node: fx.Node, x: Any, is_in_place: bool) -> bool:
        """The result is turned if `x` is."""
        if not isinstance(x, fx.Node) or (value := self._values.get(x)) is None:
            return False
        self._track(node, value if is_in_place else _Value(value.flag, value.stretch))
        return True

    def _align(self, node: fx.Node, operands: list[fx.Node]) -> bool:
        flags = [self._flag(x) for x in operands]
        flag = flags[0]
        if any(each is not flag for each in flags):
            items = self._graph.call_function(aligned, (tuple(operands), tuple(flags)))
            *news, flag = (self._item(items, index) for index in range(len(operands) + 1))
            for old, new in zip(operands, news, strict=True):
                node.replace_input_with(old, new)
        self._track(node, _Value(flag, self._join(Stretch(), *operands)))
        return True

    def _restore_operands(self, node: fx.Node) -> None:
        for x in node.all_input_nodes:
            if value := self._values.get(x):
                copy = self._graph.call_function(restored, (x, value.flag))
                self._whole(value.stretch).copies += 1
                for name in value.names:
                    self._restored[name] = copy
                    del self._values[name]
        self._use_restored(node)

    def _use_restored(self, node: fx.Node) -> None:
        for x in node.all_input_nodes:
            if x in self._restored:
                node.replace_input_with(x, self._restored[x])

    def _track_pair(self, pair: fx.Node, stretch: Stretch) -> fx.Node:
        result = self._item(pair, 0)
        self._track(result, _Value(self._item(pair, 1), stretch))
        return result

    def _track(self, node: fx.Node, value: _Value) -> None:
        self._values[node] = value
        value.names.append(node)

    def _item(self, items: fx.Node, index: int) -> fx.Node:
        return self._graph.call_function(operator.getitem, (items, index))

    def _flag(self, x: Any) -> Any:
        return self._values[x].flag if x in self._values else False

    def _join(self, new: Stretch, *operands: Any) -> Stretch:
        """The one stretch that a new one makes with those of its operands."""
        whole = new
        for x in operands:
            if x in self._values and (other := self._whole(self._values[x].stretch)) is not whole:
                other.copies += whole.copies
                other.convolutions += whole.convolutions
                self._joined[whole] = other
                whole = other
        return whole

    def _whole(self, stretch: Stretch) -> Stretch:
        while stretch in self._joined:
            stretch = self._joined[stretch]
        return stretch


def _may_give_indices(node: fx.Node, name: str) -> bool:
    """A max pool's last parameter asks for a pair."""
    limit = {"max_pool2d": 6, "adaptive_max_pool2d": 2}.get(name, len(node.args))
    return len(node.args) > limit or bool(node.kwargs.get("return_indices"))
