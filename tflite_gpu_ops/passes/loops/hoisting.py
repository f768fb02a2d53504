"""Takes a loop's products with its input sequence out of it, as one product for all turns.

A step that needs no carried value can run for every turn beforehand. The body then reads its row of the result.
"""

from collections.abc import Mapping
from dataclasses import replace

from ...ir.expansion import expanded
from ...ir.expr import INT32, Expr
from ...ir.graph import Node, Value
from ...ir.indexing import affine, clipped, index, indices, load, load_all, rewritten, store
from ...ir.operations import Convolution, DynamicConvolution, Fused, Loop, Move
from ..rewriting import is_reshape

_MOST_BYTES = 2**26  # that a sample may gain
_TURNS_LABEL = (-(2**6),)  # the axis lies outside all of a region's own


def hoisted(op: Loop, node: Node) -> list[Node]:
    """The steps that come before the loop, and last the loop."""
    turn, *inputs = op.body.inputs
    outside = dict(zip(inputs[op.carried :], node.inputs[op.carried :], strict=True))
    stacks: dict[Value, Value | None] = {turn: None}  # a value in all turns; the turn's number needs no tensor
    before, body = [], []
    for step in op.body.nodes:
        is_ahead = all(x in stacks or x in outside or x.operand.shared for x in step.inputs)
        if is_ahead and is_reshape(step) and step.inputs[0] in stacks:
            stacks[step.output] = stacks[step.inputs[0]]
            body.append(step)
        elif is_ahead and (stacked := _for_all_turns(step, op.turns, stacks, outside)):
            stacks |= zip(step.outputs, stacked.outputs, strict=True)
            before.append(stacked)
            rows = [_row(stack, turn, y, op.turns) for y, stack in zip(step.outputs, stacked.outputs, strict=True)]
            body += [step] if isinstance(step.operation, Move) else rows  # in the body, a move costs only an index
        else:
            body.append(step)
    has_product = any(not isinstance(step.operation, Fused) for step in before)
    if op.has_condition or not has_product or sum(y.operand.nbytes for x in before for y in x.outputs) > _MOST_BYTES:
        return [node]
    graph = replace(op.body, nodes=tuple(body)).pruned()
    readers = graph.readers()
    others = {x: source for x, source in (outside | {y: y for x in before for y in x.outputs}).items() if readers[x]}
    graph = replace(graph, inputs=(turn, *inputs[: op.carried], *others))
    return [
        *before,
        replace(node, operation=replace(op, body=graph), inputs=(*node.inputs[: op.carried], *others.values())),
    ]


def _for_all_turns(
    step: Node, turns: int, stacks: Mapping[Value, Value | None], outside: Mapping[Value, Value]
) -> Node | None:
    op, problem = step.operation, step.problem
    inputs = tuple(stacks.get(x) or outside.get(x, x) for x in step.inputs)
    outputs = tuple(Value((turns, *y.shape), y.dtype) for y in step.outputs)
    if isinstance(op, Convolution | DynamicConvolution):
        if [x in stacks for x in step.inputs] != [True] + [False] * len(
            step.inputs[1:]
        ) or op.epilogue.tail is not None:
            return None
        return Node(
            replace(op, window=replace(op.window, images=turns * op.window.images)), inputs, outputs, step.operators
        )
    if not (region := problem and expanded(problem)):
        return None
    axis = index(_TURNS_LABEL, turns)
    kept = [position for position, x in enumerate(step.inputs) if stacks.get(x, x) is not None]

    def rule(expr: Expr, new: Mapping[Expr, Expr]) -> Expr | None:
        args = [new[x] for x in expr.args]
        if expr.op == "store":
            return store(expr.value, affine([(axis, step.outputs[expr.value].operand.size), (args[0], 1)]), args[1])
        if expr.op != "load" or not isinstance(position := expr.value[0], int):
            return None
        if position not in kept:
            return axis
        x = step.inputs[position]
        place = affine([(axis, x.operand.size if x in stacks else 0), (args[0], 1)])
        return load(kept.index(position), x.dtype, inputs[position].operand.size, place, *args[1:])

    operation = Fused(region.name, rewritten(region.stores, rule))
    return Node(operation, tuple(inputs[position] for position in kept), outputs, step.operators)


def _row(stack: Value, turn: Value, y: Value, turns: int) -> Node:
    (place,) = indices([y.operand.size])
    at = affine([(clipped(load_all(1, INT32, ()), turns), y.operand.size), (place, 1)])
    return Node(Fused("row", (store(0, place, load(0, y.dtype, stack.operand.size, at)),)), (stack, turn), (y,), ())
