"""Rules that merge a node into the only node that reads it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from ..arithmetic.epilogue import Epilogue, values_by_byte
from ..arithmetic.rounding import Float32Product, Quotient, Unrounded
from ..arithmetic.sums import FloatSum
from ..operations import Concat, Convolution, Elementwise, FcFcAdd, Formula, Operation, QuantizedGemm, Softmax, View
from .graph import Graph, Node, Value

# A rule gets the producer and the consumer, and returns the node that replaces both, or None to decline.
Rule = Callable[[Node, Node], Node | None]


def fuse(graph: Graph, fuses_fc_fc_add: bool = False) -> Graph:
    """The merged node takes the consumer's place, where all of its inputs exist."""
    rules = [*RULES, _fc_fc_add] if fuses_fc_fc_add else RULES
    readers = Counter(value for node in graph.nodes for value in node.inputs) + Counter(graph.outputs)
    producers: dict[Value, Node] = {}
    for node in graph.nodes:
        for value in node.inputs:
            if value in producers and readers[value] == 1 and (merged := _merge(producers[value], node, rules)):
                del producers[value]
                node = merged
        producers[node.output] = node
    return replace(graph, nodes=tuple(producers.values()))


def _merge(producer: Node, consumer: Node, rules: list[Rule]) -> Node | None:
    for rule in rules:
        if merged := rule(producer, consumer):
            return replace(merged, operators=producer.operators + consumer.operators)
    return None


def _residual_into_epilogue(producer: Node, consumer: Node) -> Node | None:
    host, add = producer.operation, consumer.operation
    if not (isinstance(host, Convolution | Softmax) and isinstance(add, Elementwise) and add.epilogue.residual):
        return None
    if host.epilogue.residual or host.epilogue.table is not None or host.epilogue.curve:
        return None
    if any(value.operand != consumer.output.operand for value in consumer.inputs):
        return None
    first, second = consumer.inputs
    residual, other = add.epilogue.residual, second
    if second is producer.output:
        residual, other = residual.swapped(), first
    fused = replace(host, epilogue=replace(host.epilogue, residual=residual))
    return replace(consumer, operation=fused, inputs=(*producer.inputs, other))


def _fc_fc_add(producer: Node, consumer: Node) -> Node | None:
    """The consumer is a layer that has already taken in the add. Quantized layers round before it, so they stay."""
    first, second = consumer.operation, producer.operation
    if not (_is_bare_float_layer(first) and _is_bare_float_layer(second)) or second.epilogue.residual:
        return None
    if not first.epilogue.residual or consumer.inputs[1] is not producer.output:
        return None
    arrays = [layer.weights[:, 0, 0] for layer in (first, second)]
    arrays += [layer.epilogue.bias for layer in (first, second) if layer.epilogue.bias is not None]
    inputs = consumer.inputs[0], producer.inputs[0], *(Value(array.shape, array.dtype, array) for array in arrays)
    fused = FcFcAdd(Epilogue(first.epilogue.dtype, clamp=first.epilogue.residual.clamp))
    return replace(consumer, operation=fused, inputs=inputs)


def _is_bare_float_layer(op: Operation) -> TypeGuard[Convolution]:
    """Fully connected, with no activation."""
    if not isinstance(op, Convolution) or op.epilogue.dtype.kind != "f":
        return False
    low, high = op.epilogue.bounds
    is_layer = op.window.is_pointwise and op.groups == op.window.height == op.window.width == 1
    return is_layer and not op.epilogue.curve and min(-low, high) >= np.finfo(op.epilogue.dtype).max


def _conversion_into_softmax(producer: Node, consumer: Node) -> Node | None:
    """Quantizing floats becomes the softmax's own rounding, and dequantizing bytes becomes a table."""
    softmax, step = producer.operation, consumer.operation
    if not (isinstance(softmax, Softmax) and isinstance(step, Elementwise)) or step.channel_axis is not None:
        return None
    own, conversion = softmax.epilogue, step.epilogue
    if own.residual or own.table is not None or own.curve or (own.clamp and own.dtype.kind == "f"):
        return None
    if own.dtype.kind == "f" and isinstance(conversion.rounding, Quotient | Float32Product):
        return replace(producer, operation=replace(softmax, epilogue=conversion), output=consumer.output)
    if own.dtype.itemsize == 1 and isinstance(conversion.rounding, Unrounded) and conversion.bias is not None:
        table = (values_by_byte(own.dtype) + conversion.bias).astype(np.float32) * conversion.rounding.scale
        return replace(producer, operation=replace(softmax, epilogue=replace(own, table=table)), output=consumer.output)
    return None


def _table_into_epilogue(producer: Node, consumer: Node) -> Node | None:
    table = _plain_table(consumer)
    if table is None or isinstance(producer.operation, View | Concat | QuantizedGemm | Formula):
        return None
    epilogue = producer.operation.epilogue
    if epilogue.table is not None:
        table = table[epilogue.table.view(np.uint8)]
    fused = replace(producer.operation, epilogue=replace(epilogue, table=table))
    return replace(producer, operation=fused, output=consumer.output)


def _activation_into_epilogue(producer: Node, consumer: Node) -> Node | None:
    """A float RELU narrows the last clamp, and a LOGISTIC or a TANH follows it."""
    host, step = producer.operation, consumer.operation
    if not isinstance(step, Elementwise) or isinstance(host, View | Concat | QuantizedGemm | Formula):
        return None
    own, added = host.epilogue, step.epilogue
    if not own.dtype == added.dtype == np.float32 or own.curve or added.residual or added.rounding:
        return None
    low, high = np.clip(own.residual.clamp if own.residual else own.bounds, *added.bounds).tolist()
    clamped = replace(own, residual=FloatSum((low, high))) if own.residual else replace(own, clamp=(low, high))
    fused = replace(host, epilogue=replace(clamped, curve=added.curve))
    return replace(producer, operation=fused, output=consumer.output)


def _offset_into_convolution(producer: Node, consumer: Node) -> Node | None:
    """A table that only adds a constant, as from uint8 to int8, is a change of zero point."""
    table, convolution = _plain_table(producer), consumer.operation
    if table is None or not isinstance(convolution, Convolution) or consumer.inputs[0] is not producer.output:
        return None
    if table.dtype.kind not in "iu" or table.itemsize > 1:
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


RULES: list[Rule] = [
    _residual_into_epilogue,
    _conversion_into_softmax,
    _activation_into_epilogue,
    _table_into_epilogue,
    _offset_into_convolution,
]
