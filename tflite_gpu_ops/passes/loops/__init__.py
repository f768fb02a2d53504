"""Decides how each loop runs: as one kernel whose stages are regions, unrolled, or else in plain torch."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...ir.graph import Graph, Node
from ...ir.indexing import strides_of
from ...ir.operations import Convolution, DynamicConvolution, Loop, Problem
from ..regions import Supports
from .hoisting import hoisted
from .stages import as_stages, bytes_read
from .unrolling import unrolled, unrolled_steps

# Each sample's block reads all weights in every turn. Up to this much, that beats a launch for each step at batch 256.
_LIGHT_BYTES = 96 * 2**10
# A heavier body is unrolled unless that takes seconds, and one past this if it can be.
_HEAVY_BYTES = 2**21
_FEW_STEPS, _MOST_STEPS = 4000, 20_000


def arranged_loops(graph: Graph, supports: Supports) -> Graph:
    if not any(isinstance(node.operation, Loop) for node in graph.nodes):
        return graph
    return replace(graph, nodes=tuple(step for node in graph.nodes for step in _arranged(node, supports))).pruned()


def _arranged(node: Node, supports: Supports) -> list[Node]:
    if not isinstance(node.operation, Loop):
        return [node]
    *before, loop = hoisted(node.operation, node)
    return [*map(_with_own_weights, before), *_placed(loop, supports)]


def _placed(node: Node, supports: Supports) -> list[Node]:
    op = node.operation
    assert isinstance(op, Loop)
    if op.turns == 1 and not op.has_condition:
        return [step for each in unrolled(_packed(op), node) for step in _arranged(each, supports)]
    if any(map(supports, _problems(op.body))):
        if (body := as_stages(op.body)) and not _is_better_unrolled(op, bytes_read(body)):
            staged = replace(node, operation=replace(op, body=body))
            if staged.problem and supports(staged.problem):
                return [staged]
        if unrolled_steps(op) <= _MOST_STEPS:
            return [step for each in unrolled(op, node) for step in _arranged(each, supports)]
    return [replace(node, operation=_packed(op))]


def _is_better_unrolled(op: Loop, read: int) -> bool:
    return read > _LIGHT_BYTES and unrolled_steps(op) <= (_MOST_STEPS if read > _HEAVY_BYTES else _FEW_STEPS)


def _packed(op: Loop) -> Loop:
    return replace(op, body=replace(op.body, nodes=tuple(map(_with_own_weights, op.body.nodes))))


def _with_own_weights(step: Node) -> Node:
    """A body's layers take their weights as inputs, so that unrolled turns share them. Packed ones are faster."""
    op = step.operation
    if not (isinstance(op, DynamicConvolution) and op.has_bias and op.weight_strides == strides_of(op.weight_shape)):
        return step
    x, weights, bias, *others = step.inputs
    if others or weights.constant is None or bias.constant is None:
        return step
    filters = weights.constant.reshape(op.weight_shape)
    if filters.dtype.kind != "f":
        filters = filters.astype(np.int16 if filters.itemsize == 1 else np.int32) - op.weight_zero_point
    is_needed = bias.constant.any() or bias.dtype == np.int64  # which asks for 64-bit sums
    layer = Convolution(
        op.window, filters, op.zero_point, replace(op.epilogue, bias=bias.constant if is_needed else None)
    )
    return replace(step, operation=layer, inputs=(x,))


def _problems(body: Graph) -> Iterator[Problem]:
    """Of the steps, with those of inner loops in their place."""
    for node in body.nodes:
        if isinstance(node.operation, Loop):
            yield from _problems(node.operation.body)
        elif problem := node.problem:
            yield problem
