"""Rebuilds a graph node by node, and lets rules put a cheaper node in the place of each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..ir.epilogue import Epilogue
from ..ir.graph import Graph, Node, Value
from ..ir.operations import Fused, Problem, View

# Computes a step on constants. The caller supplies it, so that a graph needs no back end.
Evaluate = Callable[[Problem, Sequence[np.ndarray]], list[np.ndarray]]

_MAX_DEPTH = 8  # of rules that add nodes, to which rules apply


class Rewriter:
    """A rule gives a node with the same output, or None. It removes nothing: what loses its readers is pruned."""

    def __init__(
        self, graph: Graph, rules: Sequence[Callable[["Rewriter", Node], Node | None]], evaluate: Evaluate
    ) -> None:
        self.evaluate, self._rules, self._readers, self._depth = evaluate, rules, graph.readers(), 0
        self._producers: dict[Value, Node] = {}
        self._positions: dict[Value, int] = {}
        for node in graph.nodes:
            self.add(node)
        self.graph = replace(graph, nodes=tuple(dict.fromkeys(self._producers.values()))).pruned()

    def add(self, node: Node) -> Value:
        self._depth += 1
        for rule in self._rules if self._depth <= _MAX_DEPTH else ():
            node = rule(self, node) or node
        self._depth -= 1
        self._positions |= dict.fromkeys(node.outputs, len(self._positions))
        self._producers |= dict.fromkeys(node.outputs, node)
        return node.output

    def producer(self, value: Value) -> Node | None:
        return self._producers.get(value)

    def position(self, value: Value) -> int:
        """Values that are computed later have higher ones."""
        return self._positions.get(value, -1)

    def source(self, value: Value) -> Node | None:
        """The node that wrote a value's bytes. It also names the reshaping operators since."""
        node = self.producer(value)
        if node and is_reshape(node) and (inner := self.producer(node.inputs[0])):
            return replace(inner, operators=inner.operators + node.operators)
        return node

    def is_private(self, value: Value) -> bool:
        return self._readers[value] <= 1

    def is_only_reader(self, node: Node) -> bool:
        """Of the bytes of its first input, also by way of a reshape."""
        inner = self.producer(node.inputs[0])
        return self.is_private(node.inputs[0]) and not (
            inner and is_reshape(inner) and not self.is_private(inner.inputs[0])
        )


def is_reshape(node: Node) -> bool:
    return isinstance(node.operation, View) and len(node.inputs) == 1


def stages_of(node: Node) -> Epilogue | None:
    """Those of a step that is an epilogue alone."""
    return node.operation.stages if isinstance(node.operation, Fused) else None


def as_view(node: Node) -> Node:
    return replace(node, operation=View(), inputs=node.inputs[:1])


def bypassing(producer: Node, node: Node, **changes: Any) -> Node:
    """`node`, changed so that it reads what its producer did."""
    inputs, operators = (producer.inputs[0], *node.inputs[1:]), producer.operators + node.operators
    return replace(node, inputs=inputs, operators=operators, **changes)
