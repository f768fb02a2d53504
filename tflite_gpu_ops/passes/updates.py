"""Finds the outputs that can be written over an input, as a decoder's caches can."""

from collections import Counter
from collections.abc import Mapping

from ..ir.graph import Graph, Value
from ..ir.operations import Fused, View
from ..ir.regions import updated_load


def updated_inputs(graph: Graph, owners: Mapping[Value, Value]) -> dict[int, int]:
    """By position, the input of which an output changes a part, where nothing else reads that input."""
    steps = [node for node in graph.nodes if not isinstance(node.operation, View)]
    uses = Counter(owners.get(x) for x in (*graph.outputs, *(x for node in steps for x in node.inputs)))
    inputs = {x: position for position, x in enumerate(graph.inputs) if uses[x] == 1}
    sources: dict[Value | None, int] = {}
    for node in steps:
        old = updated_load(node.operation.stores) if isinstance(node.operation, Fused) and not node.parts else None
        if old is not None and (x := owners.get(node.inputs[old.value[0]])) in inputs and x.dtype == node.output.dtype:
            sources[node.output] = inputs[x]
    firsts = {owners.get(y): position for position, y in reversed(list(enumerate(graph.outputs)))}
    return {position: sources[y] for y, position in firsts.items() if y in sources}
