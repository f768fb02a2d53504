"""Stores the float tensors around a model's convolutions as float16. Kernels still compute in float32."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..ir.graph import Graph, Node, Value
from ..ir.operations import Concat, Convolution, Fused, Move, Pad, Pool, Resize, Softmax, View

_HALF = np.dtype(np.float16)
# The others, such as squares and exponentials, soon leave float16's range.
_TAME_OPERATORS = {
    *("abs", "add", "average_pool_2d", "dequantize", "elu", "hard_swish", "leaky_relu", "logistic", "maximum", "mean"),
    *("minimum", "mul", "neg", "prelu", "relu", "relu6", "relu_0_to_1", "relu_n1_to_1", "sub", "sum", "tanh"),
}


def in_half(graph: Graph) -> Graph:
    """A graph's ends stay float32, and so does any tensor that some step needs whole, such as a QUANTIZE."""
    whole = {*graph.inputs, *graph.outputs}
    for node in graph.nodes:
        whole.update(x for x in _values(node) if x.constant is not None or not _takes_half(node))
    whole = _spread(whole, [_values(node) for node in graph.nodes if _only_moves(node)])
    seeds = {x for node in graph.nodes if _is_convolution(node) for x in _values(node)} - whole
    links = [[x for x in _values(node) if x not in whole] for node in graph.nodes]
    halves = {x: Value(x.shape, _HALF) for x in _spread(seeds, links)}

    def changed(node: Node) -> Node:
        op = node.operation
        if isinstance(op, Convolution) and _is_convolution(node):
            op = replace(op, stored=op.weights.astype(_HALF))
        inputs = tuple(halves.get(x, x) for x in node.inputs)
        return replace(node, operation=op, inputs=inputs, outputs=tuple(halves.get(y, y) for y in node.outputs))

    return replace(graph, nodes=tuple(map(changed, graph.nodes)))


def _values(node: Node) -> list[Value]:
    return [*node.inputs, *node.outputs]


def _only_moves(node: Node) -> bool:
    """Such a step gives the dtype that it gets."""
    return isinstance(node.operation, View | Concat | Move)


def _is_convolution(node: Node) -> bool:
    return isinstance(node.operation, Convolution) and _takes_half(node)


def _takes_half(node: Node) -> bool:
    op, largest = node.operation, np.finfo(_HALF).max
    if any(x.dtype != np.float32 for x in _values(node)):
        return False
    if isinstance(op, Convolution):
        return bool(np.abs(op.weights).max(initial=0) <= largest)
    if isinstance(op, Pad):
        return not largest < abs(op.fill) < np.inf
    if isinstance(op, Fused):
        return op.name in _TAME_OPERATORS
    return _only_moves(node) or isinstance(op, Pool | Softmax | Resize)


def _spread(values: set[Value], groups: Iterable[list[Value]]) -> set[Value]:
    """The values, and all that the groups connect them with."""
    neighbours: dict[Value, list[list[Value]]] = {}
    for group in groups:
        for x in group:
            neighbours.setdefault(x, []).append(group)
    found, pending = set(values), list(values)
    while pending:
        new = {x for group in neighbours.pop(pending.pop(), []) for x in group} - found
        found |= new
        pending += new
    return found
