"""Lets the producers of a concatenation's inputs write straight into its result."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..ir.graph import Graph, Node, Part, Value
from ..ir.operations import Concat, ConcatSlice, Copy, Problem, View
from .rewriting import is_reshape


def join(graph: Graph, supports: Callable[[Problem], object]) -> Graph:
    """The concatenation becomes a view of its parts. An input that cannot be written in place is copied there."""
    readers = graph.readers()
    nodes: dict[Value, Node] = {}

    def writer(x: Value) -> Node | None:
        node = nodes.get(x) if readers[x] == 1 else None
        while node and is_reshape(node):
            node = nodes.get(node.inputs[0]) if readers[node.inputs[0]] == 1 else None
        return node if node and len(node.outputs) == 1 else None

    def placed(node: Node | None, slot: ConcatSlice, whole: Value) -> Node | None:
        node = node and replace(node, parts={node.output: Part(whole, slot)})
        return node if node and _is_served(node, supports) else None

    for node in graph.nodes:
        parts = _slots(node, node.operation.axis) if isinstance(node.operation, Concat) else []
        inputs, writers = [], []
        for x, slot in parts:
            direct = placed(writer(x), slot, node.output)
            direct = direct if direct and _is_aligned(slot, direct.output) else None
            if each := direct or placed(_copy(x, node), slot, node.output):
                inputs.append(x if direct else each.output)
                writers.append(each)
        copies = len(set(inputs) - set(node.inputs))
        # Many copies cost more launches than a kernel for the whole, if there is one.
        if parts and len(writers) == len(parts) and (len(parts) >= 2 * copies or not _is_served(node, supports)):
            nodes.update((each.output, each) for each in writers)
            node = replace(node, operation=View(), inputs=tuple(inputs))
        nodes |= dict.fromkeys(node.outputs, node)
    return replace(graph, nodes=tuple(dict.fromkeys(nodes.values())))


def _is_served(node: Node, supports: Callable[[Problem], object]) -> bool:
    return node.problem is not None and bool(supports(node.problem))


def _slots(node: Node, axis: int) -> list[tuple[Value, ConcatSlice]]:
    rows, start, parts = math.prod(node.output.shape[:axis]), 0, []
    for x in node.inputs:
        if x.operand.size:
            parts.append((x, ConcatSlice(x.operand.size // rows, node.output.operand.size // rows, start)))
            start += x.operand.size // rows
    return parts


def _is_aligned(slot: ConcatSlice, x: Value) -> bool:
    """A producer that would have to store single bytes instead of words is better off writing apart."""
    own, there = (
        math.gcd(slot.run, *x.shape[-1:]) * x.dtype.itemsize,
        math.gcd(slot.pitch, slot.start) * x.dtype.itemsize,
    )
    return own % 4 > 0 or there % 4 == 0


def _copy(x: Value, concat: Node) -> Node:
    return Node(Copy((x.operand.size,), (1,)), (x,), (Value(x.shape, x.dtype),), concat.operators)
