"""Finds a convolution in a graph, with the padding before it and the steps after it that can be part of it."""

from typing import Any

import torch
from torch import fx, nn

from .activations import activation_after
from .convolution import Conv2d, Sum
from .folding import Arithmetic, Chain, Computed, Norm, Source
from .fused import is_dense_float
from .guards import is_constant, namespace_of
from .reading import Match, Reader, call_of, only_user, reads_metadata

# These have no effects and draw no numbers, so what they make of a model's tensors can be kept.
_PURE = {
    *("add", "sub", "mul", "div", "neg", "sqrt", "rsqrt", "reciprocal", "exp", "abs"),
    *("view", "reshape", "unsqueeze", "squeeze", "flatten", "getitem"),
}
_MOST_COMPUTED = 64  # operators for one operand
_RANK = "ndim", "dim"


class Unfit(Exception):
    """Its message completes "left alone, as"."""


def is_convolution(reader: Reader, node: fx.Node) -> bool:
    return reader.layer(node, nn.Conv2d) is not None or call_of(node).name == "conv2d"


def is_norm(reader: Reader, node: fx.Node) -> bool:
    return reader.layer(node, nn.BatchNorm2d) is not None or call_of(node).name == "batch_norm"


class ChainFinder:
    """For one convolution. Layers and their functional forms give the same chain."""

    def __init__(self, reader: Reader, conv: fx.Node) -> None:
        self._reader = reader
        self._conv = conv
        self._holders: list[tuple[Any, str]] = []
        self._operands: list[fx.Node] = []
        self._nodes = [conv]
        self._parts: list[Any] = []
        self._rank_reads: list[fx.Node] = []

    def find(self) -> Match:
        """Raises `Unfit`. Otherwise the graph is ready for the replacement."""
        x, bias, geometry = self._convolution()
        steps = self._steps()
        x, pads = self._padding(x)
        residual, sum_ = self._residual()
        place = self._nodes[-1]
        activation, nodes = activation_after(self._reader, self._nodes[-1])
        for read in self._rank_reads:
            read.update_arg(0, x)
        replacement = Conv2d(self._holders, Chain(bias, geometry, steps), sum_, activation)
        parts = self._parts + nodes
        return Match(replacement, self._nodes + nodes, (x, residual, pads), place, parts, self._operands)

    def _convolution(self) -> tuple[fx.Node, Source | None, tuple]:
        reader = self._reader
        names = "stride", "padding", "dilation", "groups"
        if layer := reader.layer(self._conv, nn.Conv2d):
            if (mode := reader.read(layer, "padding_mode")) != "zeros":
                raise Unfit(f"its padding mode is {mode!r}")
            x = self._conv.args[0]
            weight, bias = (self._layer_source(layer, name) for name in ("weight", "bias"))
            geometry = tuple(reader.read(layer, name) for name in names)
        else:
            defaults = dict(zip(names, (1, 0, 1, 1), strict=True))
            if (named := call_of(self._conv).bound(input=None, weight=None, bias=None, **defaults)) is None:
                raise Unfit("its arguments are not a convolution's")
            if any(each is not None and not reader.holder(each) for each in (named["weight"], named["bias"])):
                raise Unfit("its weights are computed")
            x = named["input"]
            weight, bias = (self._operand(named[name]) for name in ("weight", "bias"))
            geometry = tuple(reader.constant(named[name]) for name in names)
        if weight is None or not isinstance(x, fx.Node) or not is_dense_float(getattr(*self._holders[0])):
            raise Unfit("its weights are not plain floats")
        if not _is_geometry(*geometry):
            raise Unfit("its stride, padding, dilation or groups are not fixed numbers")
        self._parts.append(self._conv)
        return x, bias, geometry

    def _steps(self) -> tuple[Norm | Arithmetic, ...]:
        steps: list[Norm | Arithmetic] = []
        while True:
            last = self._nodes[-1]
            keeps_rank = all(isinstance(step, Norm) for step in steps)
            reads = [user for user in last.users if keeps_rank and reads_metadata(user, _RANK)]
            # The rank is asked of the input instead, which holds whether or not another step follows.
            if reads and self._reader.are_undisturbed([self._conv, *self._nodes, *reads]):
                for read in reads:
                    read.update_arg(0, self._input())
                self._rank_reads += reads
            if (node := only_user(last)) is None or activation_after(self._reader, last)[1]:
                return tuple(steps)
            holders = len(self._holders)
            operands = len(self._operands)
            try:
                step = self._norm(node, last) if is_norm(self._reader, node) else self._arithmetic(node, last)
            except Unfit:
                step = None
            if step is None or not self._reader.are_undisturbed([*self._operands, *self._nodes, node]):
                del self._holders[holders:], self._operands[operands:]
                return tuple(steps)
            steps.append(step)
            self._nodes.append(node)
            self._parts.append(self._holder_or(node, holders))

    def _input(self) -> Any:
        return self._conv.args[0] if self._conv.args else self._conv.kwargs["input"]

    def _norm(self, node: fx.Node, y: fx.Node) -> Norm | None:
        names = "running_mean", "running_var", "weight", "bias"
        if layer := self._reader.layer(node, nn.BatchNorm2d):
            is_training = self._reader.read(layer, "training")
            tensors = tuple(self._layer_source(layer, name) for name in names)
            epsilon = self._reader.read(layer, "eps")
        else:
            named = call_of(node).bound(input=None, **dict.fromkeys(names), training=False, momentum=0.1, eps=1e-5)
            if node.target is not nn.functional.batch_norm or named is None or named["input"] is not y:
                return None
            is_training = named["training"]
            tensors = tuple(self._operand(named[name]) for name in names)
            epsilon = named["eps"]
        if is_training or None in tensors[:2] or type(epsilon) not in (int, float) or epsilon <= 0:
            return None
        return Norm(tensors, epsilon, is_layer=layer is not None)

    def _arithmetic(self, node: fx.Node, y: fx.Node) -> Arithmetic | None:
        call = call_of(node)
        if call.name not in ("add", "sub", "mul", "div") or call.named or len(call.arguments) != 2:
            return None
        first, second = call.arguments
        if first is not y and (call.is_in_place or call.name in ("sub", "div")):
            return None
        step = Arithmetic(call.name, self._operand(second if first is y else first), call.is_in_place)
        try:
            with torch.no_grad():
                return step if step.affine([getattr(*holder) for holder in self._holders]) else None
        except (RuntimeError, TypeError, IndexError, ArithmeticError):  # the model's own call is to raise it
            return None

    def _padding(self, x: fx.Node) -> tuple[Any, Any]:
        """What is padded with zeros and by how much, or `x` and None."""
        source = pads = None
        if layer := self._reader.layer(x, nn.ZeroPad2d):
            source = x.args[0] if self._reader.read(layer, "value") == 0 else None
            pads = self._reader.read(layer, "padding")
        elif x.target is nn.functional.pad:
            named = call_of(x).bound(input=None, pad=None, mode="constant", value=None)
            if named and named["mode"] == "constant" and named["value"] in (None, 0):
                source = named["input"]
                pads = self._reader.constant(named["pad"])
        is_only_ours = x.users.keys() <= {self._conv, *self._rank_reads}
        if source is None or type(pads) is not tuple or len(pads) != 4 or not is_only_ours:
            return x, None
        if not self._reader.are_undisturbed([x, self._conv]):
            return x, None
        self._nodes.insert(0, x)
        return source, pads

    def _residual(self) -> tuple[fx.Node | None, Sum | None]:
        y = self._nodes[-1]
        node = only_user(y)
        call = call_of(node)
        if node is None or call.name != "add" or call.named not in ({}, {"alpha": 1}) or len(call.arguments) != 2:
            return None, None
        leads = call.arguments[0] is not y
        residual = call.arguments[0 if leads else 1]
        if not isinstance(residual, fx.Node) or residual is y:
            return None, None
        if leads and call.is_in_place and not self._is_spent(residual, node):
            return None, None
        if not self._reader.are_undisturbed([*self._operands, *self._nodes, node]):
            return None, None
        self._nodes.append(node)
        self._parts.append(node)
        return residual, Sum(leads, call.is_in_place)

    def _is_spent(self, x: fx.Node, sum_: fx.Node) -> bool:
        """Whether no one would see the sum's write to `x`: it is a new tensor, with no view or later reader."""
        others = [each for each in x.users.keys() - {sum_, *self._nodes} if not reads_metadata(each, _RANK)]
        are_convolutions = all(isinstance(self._reader.module(each), Conv2d) for each in (x, *others))
        return are_convolutions and all(each < sum_ for each in others)

    def _layer_source(self, layer: nn.Module, name: str) -> Source | None:
        if self._reader.read(layer, name) is None:
            return None
        if namespace_of(layer, name) is None:
            raise Unfit("its weights are computed")
        return self._source((layer, name))

    def _source(self, holder: tuple[Any, str]) -> Source:
        for index, (owner, name) in enumerate(self._holders):
            if owner is holder[0] and name == holder[1]:
                return Source(index)
        self._holders.append(holder)
        return Source(len(self._holders) - 1)

    def _operand(self, value: Any) -> Any:
        """An expression for a value that depends on the model's tensors alone. Raises `Unfit` for any other."""
        if isinstance(value, list):
            return Computed(list, (self._operand(tuple(value)),))
        if isinstance(value, tuple):
            return tuple(map(self._operand, value))
        if isinstance(value, slice):
            return Computed(slice, self._operand((value.start, value.stop, value.step)))
        if holder := self._reader.holder(value):
            return self._source(holder)
        if is_constant(value := self._reader.constant(value)):
            return value
        call = call_of(value)
        if call.name not in _PURE or call.is_in_place or len(self._operands) >= _MOST_COMPUTED:
            raise Unfit("it depends on the input")
        self._operands.append(value)
        named = tuple((name, self._operand(item)) for name, item in call.named.items())
        return Computed(value.target, self._operand(call.arguments), named)

    def _holder_or(self, node: fx.Node, index: int) -> Any:
        """Arithmetic is reported under the name of the module whose tensors it brought."""
        owner = self._holders[index][0] if index < len(self._holders) else None
        return owner if isinstance(owner, nn.Module) and node.op != "call_module" else node


def _is_geometry(stride: Any, padding: Any, dilation: Any, groups: Any) -> bool:
    if isinstance(padding, str):  # torch refuses "same" with a stride
        is_padding = padding == "valid" or (padding == "same" and stride in (1, (1,), (1, 1)))
    else:
        is_padding = _is_pair(padding)
    return is_padding and _is_pair(stride) and _is_pair(dilation) and type(groups) is int


def _is_pair(value: Any) -> bool:
    items = value if type(value) is tuple else (value,)
    return len(items) in (1, 2) and all(type(item) is int for item in items)
