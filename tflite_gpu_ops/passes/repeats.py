"""Computes a repeated reduction once, such as the quantized rows that a transformer's Q, K and V all read."""

from collections.abc import Hashable
from dataclasses import replace

from ..ir.graph import Graph, Node, Value
from ..ir.operations import Fused, View
from ..ir.regions import reduced_axes
from .rewriting import is_reshape


def without_repeats(graph: Graph) -> Graph:
    """A repeat's results become views of the first's."""
    roots: dict[Value, Value] = {}
    firsts: dict[Hashable, Node] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        first, own = node, [node]
        if isinstance(op := node.operation, Fused) and reduced_axes(op.stores):
            sources = tuple(roots.get(x, x) for x in node.inputs)
            first = firsts.setdefault((*map(id, op.stores), sources, *(y.dtype for y in node.outputs)), node)
        if first is not node:
            pairs = enumerate(zip(first.outputs, node.outputs, strict=True))
            own = [Node(View(), (x,), (y,), () if position else node.operators) for position, (x, y) in pairs]
        roots |= {each.output: roots.get(each.inputs[0], each.inputs[0]) for each in own if is_reshape(each)}
        nodes += own
    return replace(graph, nodes=tuple(nodes))
