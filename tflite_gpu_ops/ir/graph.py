"""Values, and the nodes that compute them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from .indexing import Shape
from .operations import ConcatSlice, Operand, Operation, Problem, View


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of one sample. At run time it gains a leading sample axis, unless it is constant."""

    shape: Shape
    dtype: np.dtype
    constant: np.ndarray | None = None

    @property
    def operand(self) -> Operand:
        return Operand(self.shape, self.dtype, self.constant is not None, self.constant)


class Part(NamedTuple):
    """A result that is written straight into a concatenation."""

    whole: Value
    slot: ConcatSlice


@dataclass(frozen=True, eq=False)
class Node:
    operation: Operation
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    operators: tuple[str, ...]  # those of the source that this node stands for
    parts: Mapping[Value, Part] = field(default_factory=dict)

    @property
    def output(self) -> Value:
        """The first, which most operations have alone."""
        return self.outputs[0]

    @property
    def targets(self) -> tuple[Value, ...]:
        """For each output, the tensor that it is written to."""
        return tuple(self.parts[y].whole if y in self.parts else y for y in self.outputs)

    @property
    def problem(self) -> Problem | None:
        """What a back end must compute, if anything."""
        if isinstance(self.operation, View) or not any(y.operand.size for y in self.outputs):
            return None
        inputs, outputs = (tuple(x.operand for x in values) for values in (self.inputs, self.outputs))
        slots = {position: self.parts[y].slot for position, y in enumerate(self.outputs) if y in self.parts}
        return Problem(self.operation, inputs, outputs, slots)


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
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return replace(self, nodes=tuple(reversed(nodes)))
