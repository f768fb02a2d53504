"""Values, and the nodes that compute them."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from .meanings import Meaning
from .operations import ConcatSlice, Formula, Operand, Operation, Problem, Shape, View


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
    slot: ConcatSlice | None = None  # where in `whole` the output goes, if it is part of a concatenation
    whole: Value | None = None

    @property
    def meaning(self) -> Meaning | None:
        return self.operation.meaning if isinstance(self.operation, Formula) else None

    @property
    def problem(self) -> Problem | None:
        """What a back end must compute, if anything."""
        if isinstance(self.operation, View) or self.output.operand.size == 0:
            return None
        return Problem(self.operation, tuple(value.operand for value in self.inputs), self.output.operand, self.slot)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are in an order in which they can run."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def readers(self) -> Counter[Value]:
        """An output of the graph counts as one."""
        return Counter(value for node in self.nodes for value in node.inputs) + Counter(self.outputs)

    def pruned(self) -> "Graph":
        """Without the nodes that no output needs."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
                nodes.append(node)
        return replace(self, nodes=tuple(reversed(nodes)))
