"""Says a small concatenation as an expression, so that it can join the regions around it."""

from collections import defaultdict
from dataclasses import replace

from ..ir.expansion import concatenated
from ..ir.expr import is_computable
from ..ir.graph import Graph, Node, Value
from ..ir.operations import Concat, Fused, Move
from ..ir.regions import reduced_axes
from .rewriting import is_reshape

_MOST_INPUTS = 4
_FEW_VALUES = 16  # such as the start of a slice


def concats_as_regions(graph: Graph) -> Graph:
    """Where library kernels make all the parts, they had better write them in place."""
    makers: dict[Value, Node] = {}
    roots: dict[Value, Value] = {}
    readers = defaultdict[Value, list[Node]](list)
    for node in graph.nodes:
        if is_reshape(node):
            roots[node.output] = roots.get(node.inputs[0], node.inputs[0])
            continue
        makers |= dict.fromkeys(node.outputs, node)
        for x in node.inputs:
            readers[roots.get(x, x)].append(node)
    results = {roots.get(y, y) for y in graph.outputs}

    def changed(node: Node) -> Node:
        y, problem = node.output, node.problem
        if not isinstance(node.operation, Concat) or problem is None or not 1 < len(node.inputs) <= _MOST_INPUTS:
            return node
        sources = [makers.get(roots.get(x, x)) for x in node.inputs]
        saves_a_launch = any(source is None or _is_pointwise(source) for source in sources)
        vanishes = y.dtype.kind == "f" and y not in results and len(readers[y]) == 1 and _is_pointwise(readers[y][0])
        if saves_a_launch and is_computable(y.dtype) and (vanishes or y.operand.size <= _FEW_VALUES):
            return replace(node, operation=concatenated(node.operation, problem))
        return node

    return replace(graph, nodes=tuple(map(changed, graph.nodes)))


def _is_pointwise(node: Node) -> bool:
    op = node.operation
    return isinstance(op, Move) or (isinstance(op, Fused) and not reduced_axes(op.stores))
