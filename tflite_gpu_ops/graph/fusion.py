"""Rules that merge a node into the only node that reads it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..arithmetic.epilogue import values_by_byte
from ..operations import Convolution, Elementwise, View
from .graph import Graph, Node, Value

# A rule gets the producer and the consumer, and returns the node that replaces both, or None to decline.
Rule = Callable[[Node, Node], Node | None]


def fuse(graph: Graph) -> Graph:
    """The merged node takes the consumer's place, where all of its inputs exist."""
    readers = Counter(value for node in graph.nodes for value in node.inputs) + Counter(graph.outputs)
    producers: dict[Value, Node] = {}
    for node in graph.nodes:
        for value in node.inputs:
            if value in producers and readers[value] == 1 and (merged := _merge(producers[value], node)):
                del producers[value]
                node = merged
                break
        producers[node.output] = node
    return replace(graph, nodes=tuple(producers.values()))


def _merge(producer: Node, consumer: Node) -> Node | None:
    for rule in RULES:
        if merged := rule(producer, consumer):
            return replace(merged, operators=producer.operators + consumer.operators)
    return None


def _residual_into_convolution(producer: Node, consumer: Node) -> Node | None:
    convolution, add = producer.operation, consumer.operation
    if not (isinstance(convolution, Convolution) and isinstance(add, Elementwise) and add.epilogue.residual):
        return None
    if convolution.epilogue.residual or convolution.epilogue.table is not None:
        return None
    if any(value.operand != consumer.output.operand for value in consumer.inputs):
        return None
    first, second = consumer.inputs
    residual, other = add.epilogue.residual, second
    if second is producer.output:
        residual, other = residual.swapped(), first
    fused = replace(convolution, epilogue=replace(convolution.epilogue, residual=residual))
    return replace(consumer, operation=fused, inputs=(*producer.inputs, other))


def _table_into_epilogue(producer: Node, consumer: Node) -> Node | None:
    table = _plain_table(consumer)
    if table is None or isinstance(producer.operation, View):
        return None
    epilogue = producer.operation.epilogue
    if epilogue.table is not None:
        table = table[epilogue.table.view(np.uint8)]
    fused = replace(producer.operation, epilogue=replace(epilogue, table=table))
    return replace(producer, operation=fused, output=consumer.output)


def _offset_into_convolution(producer: Node, consumer: Node) -> Node | None:
    """A table that only adds a constant, as from uint8 to int8, is a change of zero point."""
    table, convolution = _plain_table(producer), consumer.operation
    if table is None or not isinstance(convolution, Convolution) or consumer.inputs[0] is not producer.output:
        return None
    offsets = table - values_by_byte(producer.inputs[0].dtype)
    if (offsets != offsets[0]).any():
        return None
    fused = replace(convolution, zero_point=convolution.zero_point - int(offsets[0]))
    return replace(consumer, operation=fused, inputs=producer.inputs + consumer.inputs[1:])


def _plain_table(node: Node) -> np.ndarray | None:
    """The node's table, if looking up is all that it does."""
    if not isinstance(node.operation, Elementwise):
        return None
    epilogue = node.operation.epilogue
    stages = epilogue.bias, epilogue.rounding, epilogue.clamp, epilogue.residual
    return epilogue.table if all(stage is None for stage in stages) else None


RULES: list[Rule] = [_residual_into_convolution, _table_into_epilogue, _offset_into_convolution]
