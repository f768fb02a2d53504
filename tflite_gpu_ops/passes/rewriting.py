"""Rebuilds a graph node by node, and lets rules put a cheaper node in the place of each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..ir.graph import Graph, Node, Value
from ..ir.operations import Problem, View

# Computes a step on constants. The caller supplies it, so that a graph needs no back end.
Evaluate = Callable[[Problem, Sequence[np.ndarray]], np.ndarray]

_MAX_DEPTH = 8  # of rules that add nodes, to which rules apply


class Rewriter:
    """A rule gives a node with the same output, or None. It removes nothing: what loses its readers is pruned."""

    def __init__(
        self, graph: Graph, rules: Sequence[Callable[["Rewriter", Node], Node | None]], evaluate: Evaluate
    ) -> None:
        self.evaluate, self._rules, self._readers, self._depth = evaluate, rules, graph.readers(), 0
        self._producers: dict[Value, Node] = {}
        for node in graph.nodes:
            self.add(node)
        self.graph = replace(graph, nodes=tuple(self._producers.values())).pruned()

    def add(self, node: Node) -> Value:
        self._depth += 1
        for rule in self._rules if self._depth <= _MAX_DEPTH else ():
            node = rule(self, node) or node
        self._depth -= 1
        self._producers[node.output] = node
        return node.output

    def producer(self, value: Value) -> Node | None:
        return self._producers.get(value)

    def source(self, value: Value) -> Node | None:
        """The node that wrote a value's bytes. It also names the reshaping operators since."""
        node = self.producer(value)
        if node and is_reshape(node) and (inner := self.producer(node.inputs[0])):
            return replace(inner, operators=inner.operators + node.operators)
        return node

    def is_private(self, value: Value) -> bool:
        return self._readers[value] <= 1


def is_reshape(node: Node) -> bool:
    return isinstance(node.operation, View) and node.output.dtype == node.inputs[0].dtype


def as_view(node: Node) -> Node:
    return replace(node, operation=View(), inputs=node.inputs[:1])


def bypassing(producer: Node, node: Node, **changes: Any) -> Node:
    """`node`, changed so that it reads what its producer did."""
    inputs, operators = (producer.inputs[0], *node.inputs[1:]), producer.operators + node.operators
    return replace(node, inputs=inputs, operators=operators, **changes)
