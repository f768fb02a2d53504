"""Repeats a loop's steps for each turn."""

import math
from dataclasses import replace

import numpy as np

from ...ir.graph import Graph, Node, Value
from ...ir.operations import Concat, Loop, View
from ..rewriting import is_reshape
from .stages import copy_step


def unrolled_steps(op: Loop) -> float:
    """At most. A loop on the data cannot be unrolled."""
    return math.inf if op.has_condition else op.turns * _steps_in(op.body)


def unrolled(op: Loop, node: Node) -> list[Node]:
    nodes: list[Node] = []

    def of_each_sample(x: Value) -> Value:
        """A library kernel takes no constant for its input."""
        if not x.operand.shared:
            return x
        nodes.append(copy_step(x, Value(x.shape, x.dtype)))
        return nodes[-1].output

    inputs = tuple(map(of_each_sample, node.inputs))
    carried, others, rows = inputs[: op.carried], inputs[op.carried :], []
    for number in range(op.turns):
        turn = Value((), op.body.inputs[0].dtype, np.array(number, op.body.inputs[0].dtype))
        values = dict(zip(op.body.inputs, (turn, *carried, *others), strict=True))
        for step in op.body.nodes:
            values |= {y: Value(y.shape, y.dtype) for y in step.outputs}
            nodes.append(_repeated(step, values))
        results = tuple(of_each_sample(values.get(y, y)) for y in op.body.outputs)
        carried = results[: op.carried]
        rows.append(results[op.carried :])
    nodes += map(_viewed, carried, node.outputs)
    for parts, y in zip(zip(*rows, strict=True), node.outputs[op.carried :], strict=True):
        views = [_viewed(x, Value((1, *x.shape), x.dtype)) for x in parts]
        nodes += [*views, Node(Concat(0), tuple(view.output for view in views), (y,), node.operators)]
    return nodes


def _repeated(step: Node, values: dict[Value, Value]) -> Node:
    inputs, outputs = (tuple(values.get(x, x) for x in side) for side in (step.inputs, step.outputs))
    return _viewed(*inputs, *outputs) if is_reshape(step) else replace(step, inputs=inputs, outputs=outputs)


def _viewed(x: Value, y: Value) -> Node:
    """A constant has no bytes in the arena for a view to share."""
    return copy_step(x, y) if x.operand.shared else Node(View(), (x,), (y,), ())


def _steps_in(body: Graph) -> int:
    """At most, when it is unrolled."""
    loops = (node.operation for node in body.nodes if isinstance(node.operation, Loop))
    return (
        len(body.nodes) + len(body.outputs) + sum(op.turns * _steps_in(op.body) for op in loops if not op.has_condition)
    )
