"""Replaces the parts of a graph that one of our operators can stand for."""

from typing import Any, NamedTuple

from torch import fx, nn
from torch.nn import functional

from . import fused
from .activations import activation_after
from .chains import ChainFinder, Unfit, is_convolution, is_norm
from .convolution import Conv2d
from .guards import Guards
from .layout import LayoutPass
from .pooling import max_pool_at, mean_at, scale_at
from .reading import CATS, Match, Reader, call_of, only_user
from .symbols import Recording

Part = nn.Module | str  # a layer, or the name of a function


class Change(NamedTuple):
    parts: list[Part]
    replacement: Any


class Left(NamedTuple):
    part: Part
    reason: str  # it completes "left alone, as"


class Rewriter:
    def __init__(self, recording: Recording, guards: Guards) -> None:
        self._reader = Reader(recording, guards)
        self._graph = recording.graph
        self.changes: list[Change] = []
        self.left: list[Left] = []

    def rewrite(self) -> None:
        self._skip_identities()
        self._reader.count_writes()
        patterns = self._convolution, self._two_linears, self._softmax, self._cat
        erased: set[fx.Node] = set()
        for node in list(self._graph.nodes):
            if node in erased:
                continue
            if match := next(filter(None, (each(node) for each in patterns)), None):
                erased.update(self._replace(match))
            elif is_norm(self._reader, node):
                self.left.append(Left(self._part(node), self._why_unfolded(node)))
        if any(isinstance(change.replacement, Conv2d) for change in self.changes):
            self._replace_pools()
        self._reader.recording.drop_unused_reads()
        LayoutPass(self._reader).run()

    def _replace_pools(self) -> None:
        """Alone they would not repay the checks of a rewritten graph."""
        for node in list(self._graph.nodes):
            if match := max_pool_at(self._reader, node) or mean_at(self._reader, node) or scale_at(self._reader, node):
                self._replace(match)

    def _skip_identities(self) -> None:
        for node in list(self._graph.nodes):
            if self._is_identity(node) and isinstance(node.args[0], fx.Node):
                node.replace_all_uses_with(node.args[0])
                self._graph.erase_node(node)

    def _is_identity(self, node: fx.Node) -> bool:
        if dropout := self._reader.layer(node, nn.Dropout, nn.Dropout2d):
            return not self._reader.read(dropout, "training")
        if node.target in (functional.dropout, functional.dropout2d) and node.args:
            named = call_of(node).bound(input=None, p=0.5, training=True)
            return named is not None and named["training"] is False
        return self._reader.layer(node, nn.Identity) is not None

    def _replace(self, match: Match) -> list[fx.Node]:
        """Gives the nodes that are gone."""
        parts = dict.fromkeys(map(self._part, match.parts or match.nodes))
        self.changes.append(Change(list(parts), match.replacement))
        with self._graph.inserting_before(match.place):
            name = self._reader.recording.name_of(match.replacement)
            call = self._graph.create_node("call_module", name, match.inputs)
        match.nodes[-1].replace_all_uses_with(call)
        for old in reversed(match.nodes):
            self._graph.erase_node(old)
        gone = list(match.nodes)
        for operand in sorted({*match.operands}, reverse=True):
            if not operand.users:
                self._graph.erase_node(operand)
                gone.append(operand)
        return gone

    def _convolution(self, node: fx.Node) -> Match | None:
        if not is_convolution(self._reader, node):
            return None
        try:
            return ChainFinder(self._reader, node).find()
        except Unfit as reason:
            self.left.append(Left(self._part(node), str(reason)))
            return None

    def _two_linears(self, node: fx.Node) -> Match | None:
        call = call_of(node)
        terms = sorted(x for x in node.all_input_nodes if only_user(x))
        if call.name != "add" or call.named or len(call.arguments) != 2 or len(terms) != 2:
            return None
        first, second = (self._reader.layer(x, nn.Linear) for x in terms)
        if not (first and second) or first.out_features != second.out_features:
            return None
        if not (self._reader.are_undisturbed(terms) and all(fused.is_dense_float(x.weight) for x in (first, second))):
            return None
        activation, nodes = activation_after(self._reader, node)
        inputs = *terms[0].args, *terms[1].args
        return Match(fused.TwoLinears(first, second, activation), [*terms, node, *nodes], inputs, terms[1])

    def _softmax(self, node: fx.Node) -> Match | None:
        dim = None
        if layer := self._reader.layer(node, nn.Softmax):
            dim = self._reader.read(layer, "dim")
        elif call_of(node).name == "softmax" and node.kwargs.get("dtype") is None:
            dim = _dim(node, None)
        if not isinstance(dim, int):
            return None
        activation, nodes = activation_after(self._reader, node)
        return Match(fused.Softmax(dim, activation), [node, *nodes], node.args[:1], node)

    def _cat(self, node: fx.Node) -> Match | None:
        if call_of(node).name not in CATS or not isinstance(dim := _dim(node, 0), int):
            return None
        joins_convolutions = any(isinstance(self._reader.module(x), Conv2d) for x in node.all_input_nodes)
        return Match(fused.Cat(dim, joins_convolutions), [node], node.args[:1], node)

    def _why_unfolded(self, norm: fx.Node) -> str:
        if layer := self._reader.module(norm):
            uses_the_batch = layer.training or layer.running_mean is None
        else:
            uses_the_batch = norm.kwargs.get("training") or any(x is True for x in norm.args[5:6])
        return "it takes its statistics from the batch" if uses_the_batch else "no convolution of ours feeds it alone"

    def _part(self, node: Any) -> Part:
        """A convolution or a norm that is a function goes by the module whose tensors it takes."""
        if not isinstance(node, fx.Node):
            return node
        if layer := self._reader.module(node):
            return layer
        holders = filter(None, map(self._reader.holder, node.all_input_nodes))
        return next((owner for owner, _ in holders if isinstance(owner, nn.Module)), call_of(node).name)


def _dim(node: fx.Node, default: int | None) -> Any:
    if len(node.args) == 1:
        return node.kwargs.get("dim", node.kwargs.get("axis", default))
    return node.args[1] if len(node.args) == 2 else None
