"""Values, and the nodes that compute them."""

from dataclasses import dataclass, replace

import numpy as np

from ..operations import Operand, Operation, Problem, Shape, View


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of one sample. At run time it gains a leading sample axis, unless it is constant."""

    shape: Shape
    dtype: np.dtype
    constant: np.ndarray | None = None

    @property
    def operand(self) -> Operand:
        return Operand(self.shape, self.dtype, self.constant is not None)


@dataclass(frozen=True, eq=False)
class Node:
    operation: Operation
    inputs: tuple[Value, ...]
    output: Value
    operators: tuple[str, ...]  # those of the source that this node stands for

    @property
    def problem(self) -> Problem | None:
        """What a back end must compute, if anything."""
        if isinstance(self.operation, View) or self.output.operand.size == 0:
            return None
        return Problem(self.operation, tuple(value.operand for value in self.inputs), self.output.operand)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are in an order in which they can run."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def pruned(self) -> "Graph":
        """Without the nodes that no output needs."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
                nodes.append(node)
        return replace(self, nodes=tuple(reversed(nodes)))
