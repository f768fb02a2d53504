"""Rules that merge a node into the only node that reads it."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from ..ir.epilogue import Epilogue, values_by_byte
from ..ir.graph import Graph, Node, Value
from ..ir.indexing import merged_axes
from ..ir.meanings import ArgExtreme, Bilinear
from ..ir.operations import (
    Concat,
    Convolution,
    Copy,
    Elementwise,
    FcFcAdd,
    Formula,
    InvertedResidual,
    Operation,
    Problem,
    QuantizedGemm,
    Softmax,
    View,
    strides_of,
)
from ..ir.rounding import Float32Product, Quotient, Unrounded
from ..ir.sums import FloatSum
from .tables import is_identity, plain_table

# A rule gets the producer and the consumer, and returns the node that replaces both, or None to decline.
Rule = Callable[[Node, Node], Node | None]
_WITHOUT_EPILOGUE = View | InvertedResidual | Concat | QuantizedGemm | Formula


def fuse(graph: Graph, rules: Sequence[Rule], supports: Callable[[Problem], bool] = lambda problem: True) -> Graph:
    """The merged node takes the consumer's place, where all of its inputs exist."""
    readers = graph.readers()
    producers: dict[Value, Node] = {}
    for node in graph.nodes:
        pending = list(node.inputs)
        while pending:
            producer = producers.get(pending.pop(0))
            if producer and readers[producer.output] == 1 and (merged := _merge(producer, node, rules, supports)):
                del producers[producer.output]
                node = merged
                pending += producer.inputs * isinstance(merged.operation, InvertedResidual)  # which may grow further
        producers[node.output] = node
    return replace(graph, nodes=tuple(producers.values()))


def _merge(producer: Node, consumer: Node, rules: Sequence[Rule], supports: Callable[[Problem], bool]) -> Node | None:
    for rule in rules:
        if (merged := rule(producer, consumer)) and (merged.problem is None or supports(merged.problem)):
            return replace(merged, operators=producer.operators + consumer.operators)
    return None


def _view_into_producer(producer: Node, consumer: Node) -> Node | None:
    """What a rewrite has left of a step that changes nothing."""
    is_same = isinstance(consumer.operation, View) and consumer.output.operand == producer.output.operand
    return replace(producer, output=consumer.output) if is_same else None


def _crop_into_convolution(producer: Node, consumer: Node) -> Node | None:
    """Rows and columns that are dropped at the far sides are never computed."""
    op, crop, shape = producer.operation, consumer.operation, consumer.output.shape
    if not (isinstance(op, Convolution) and isinstance(crop, Copy) and len(shape) == 4) or op.epilogue.residual:
        return None
    full = op.window.output_shape
    if crop.offset or crop.epilogue.has_stages or shape[::3] != full[::3] or any(map(operator.gt, shape, full)):
        return None
    if merged_axes(zip(crop.shape, crop.strides, strict=True)) != merged_axes(
        zip(shape, strides_of(full), strict=True)
    ):
        return None
    window = replace(op.window, out_height=shape[1], out_width=shape[2])
    return replace(producer, operation=replace(op, window=window), output=consumer.output)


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


def fc_fc_add(producer: Node, consumer: Node) -> Node | None:
    """The consumer is a layer that has already taken in the add. Quantized layers round before it, so they stay."""
    first, second = consumer.operation, producer.operation
    if not (_is_bare_float_layer(first) and _is_bare_float_layer(second)) or second.epilogue.residual:
        return None
    if not first.epilogue.residual or consumer.inputs[1] is not producer.output:
        return None
    if first.epilogue.bounds != second.epilogue.bounds or first.epilogue.bias is None or second.epilogue.bias is None:
        return None
    arrays = [layer.weights[:, 0, 0] for layer in (first, second)]
    arrays += [first.epilogue.bias, second.epilogue.bias]
    inputs = consumer.inputs[0], producer.inputs[0], *(Value(array.shape, array.dtype, array) for array in arrays)
    epilogue = Epilogue(first.epilogue.dtype, clamp=first.epilogue.residual.clamp)
    fused = FcFcAdd(epilogue, keeps_finite=bool(np.isfinite(first.epilogue.bounds).all()))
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
    table = plain_table(consumer)
    if table is None or isinstance(producer.operation, _WITHOUT_EPILOGUE):
        return None
    epilogue = producer.operation.epilogue
    if epilogue.table is not None:
        table = table[epilogue.table.view(np.uint8)]
    if is_identity(table, epilogue.dtype):
        fused = replace(producer.operation, epilogue=replace(epilogue, table=None))
        is_void = isinstance(fused, Elementwise) and not fused.epilogue.has_stages
        return replace(producer, operation=View() if is_void else fused, output=consumer.output)
    fused = replace(producer.operation, epilogue=replace(epilogue, table=table))
    return replace(producer, operation=fused, output=consumer.output)


def _activation_into_epilogue(producer: Node, consumer: Node) -> Node | None:
    """A float RELU narrows the last clamp, and a curve follows it."""
    host, step = producer.operation, consumer.operation
    if not isinstance(step, Elementwise) or isinstance(host, _WITHOUT_EPILOGUE):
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
    table, convolution = plain_table(producer), consumer.operation
    if table is None or not isinstance(convolution, Convolution) or consumer.inputs[0] is not producer.output:
        return None
    if table.dtype.kind not in "iu" or table.itemsize > 1:
        return None
    offsets = table - values_by_byte(producer.inputs[0].dtype)
    if (offsets != offsets[0]).any():
        return None
    fused = replace(convolution, zero_point=convolution.zero_point - int(offsets[0]))
    return replace(consumer, operation=fused, inputs=producer.inputs + consumer.inputs[1:])


def _layer_into_block(producer: Node, consumer: Node) -> Node | None:
    """A block grows from its end. A dense layer in front joins it unless it narrows."""
    first, rest = producer.operation, consumer.operation
    if (
        not (isinstance(first, Convolution) and isinstance(rest, Convolution | InvertedResidual))
        or first.epilogue.residual
    ):
        return None
    layers = (first, *rest.layers) if isinstance(rest, InvertedResidual) else (first, rest)
    before, after = first.window, layers[1].window
    if consumer.inputs[0] is not producer.output or before.output_shape != after.input_shape:
        return None
    if len(layers) == 2:
        fits = first.is_depthwise and after.is_pointwise and layers[1].groups == 1
    else:
        fits = len(layers) == 3 and first.groups == 1 and before.channels <= before.out_channels
    return (
        replace(consumer, operation=InvertedResidual(layers), inputs=producer.inputs + consumer.inputs[1:])
        if fits
        else None
    )


def _resize_into_arg_extreme(producer: Node, consumer: Node) -> Node | None:
    """The scores of a segmentation are then never stored at full size."""
    resize, extreme, op = producer.meaning, consumer.meaning, consumer.operation
    if not (isinstance(resize, Bilinear) and isinstance(extreme, ArgExtreme) and isinstance(op, Formula)):
        return None
    if extreme.axis != 3 or extreme.resize:
        return None
    return replace(consumer, operation=replace(op, meaning=replace(extreme, resize=resize)), inputs=producer.inputs[:1])


RULES: list[Rule] = [
    _view_into_producer,
    _crop_into_convolution,
    _residual_into_epilogue,
    _conversion_into_softmax,
    _activation_into_epilogue,
    _table_into_epilogue,
    _offset_into_convolution,
]
# What these give has no form in plain torch.
BLOCK_RULES: list[Rule] = [_layer_into_block, _resize_into_arg_extreme]
