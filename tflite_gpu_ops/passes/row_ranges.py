"""Joins a dynamic-range layer with the region that quantizes for it alone, and with the product that made the rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from ..ir.graph import Graph, Node, Value
from ..ir.operations import Fused, Problem, RangedPair
from .rewriting import is_reshape


def with_row_ranges(graph: Graph, supports: Callable[[Problem], object]) -> Graph:
    """The merged node takes the layer's place, where all of its inputs exist."""
    roots: dict[Value, Value] = {}
    readers: dict[Value, set[Node | None]] = defaultdict(set)
    for node in graph.nodes:
        if is_reshape(node):
            roots[node.output] = roots.get(node.inputs[0], node.inputs[0])
        else:
            for x in node.inputs:
                readers[roots.get(x, x)].add(node)
    for y in graph.outputs:
        readers[roots.get(y, y)].add(None)

    def only_reader(node: Node) -> Node | None:
        reader, *others = set().union(*(readers[y] for y in node.outputs)) or [None]
        return None if others or node.parts else reader

    merged: dict[Node, Node] = {}
    taken: set[Node] = set()

    def join(product: Node | None, region: Node | None) -> None:
        layer = only_reader(region) if region and isinstance(region.operation, Fused) else None
        if region and layer and taken.isdisjoint((product, layer)):
            pair = _pair(product, region, layer, roots)
            if pair and pair.problem and supports(pair.problem):
                merged[layer] = pair
                taken.update(filter(None, (product, layer)))

    for product in graph.nodes:  # these go first, since only they serve many rows
        join(product, only_reader(product))
    for region in graph.nodes:
        join(None, region)
    return replace(graph, nodes=tuple(merged.get(node, node) for node in graph.nodes)).pruned()


def _pair(product: Node | None, region: Node, layer: Node, roots: Mapping[Value, Value]) -> Node | None:
    if not (region.problem and layer.problem) or layer.parts or len({roots.get(x, x) for x in region.inputs}) > 1:
        return None
    if product and (not product.problem or len(product.outputs) > 1):
        return None
    sources = [roots.get(x, x) for x in layer.inputs]
    reads = {at: region.outputs.index(x) for at, x in enumerate(sources) if x in region.outputs}
    inputs = *(product or region).inputs, *(x for at, x in enumerate(layer.inputs) if at not in reads)
    operation = RangedPair(product.problem if product else None, region.problem, layer.problem, reads)
    operators = (product.operators if product else ()) + region.operators + layer.operators
    return Node(operation, inputs, layer.outputs, operators)
