"""Rewrites that turn any function of one byte into a table, and move it to where an epilogue can take it in."""

from dataclasses import replace

import numpy as np

from ..ir.epilogue import Epilogue, values_by_byte
from ..ir.graph import Node, Value
from ..ir.meanings import Arithmetic, Cast, Lookup, Selection
from ..ir.operations import Concat, Copy, Elementwise, Operand, Problem
from .rewriting import Rewriter, as_view, is_reshape

_MAX_STEPS = 16  # that are followed towards a graph's inputs


def plain_table(node: Node) -> np.ndarray | None:
    """The node's table, if looking up is all that it does."""
    if not isinstance(node.operation, Elementwise):
        return None
    epilogue = node.operation.epilogue
    stages = epilogue.bias, epilogue.rounding, epilogue.clamp, epilogue.residual
    return epilogue.table if all(stage is None for stage in stages) else None


def is_identity(table: np.ndarray, dtype: np.dtype) -> bool:
    return table.dtype == dtype and np.array_equal(table, values_by_byte(dtype))


def tabulated(r: Rewriter, node: Node) -> Node | None:
    """Steps from bytes to bytes, perhaps by way of floats, are computed now for all 256 values."""
    chain, x = [node], _lone_input(node) if _is_byte(node.output) else None
    while x and not _is_byte(x) and len(chain) < _MAX_STEPS and (inner := r.producer(x)):
        chain, x = [inner, *chain], _lone_input(inner)
    if not (x and _is_byte(x)):
        return None
    table = values_by_byte(x.dtype).astype(x.dtype)
    for step in chain:
        table = _evaluated(r, step, table)
    operators = tuple(name for step in chain for name in step.operators)
    return Node(Elementwise(Epilogue(x.dtype, table=table)), (x,), node.output, operators)


def table_that_changes_nothing(r: Rewriter, node: Node) -> Node | None:
    table = plain_table(node)
    return as_view(node) if table is not None and is_identity(table, node.inputs[0].dtype) else None


def hoisted(r: Rewriter, node: Node) -> Node | None:
    """A step that gives bytes goes in front of a move, if it has no more to do there or an epilogue awaits it."""
    x = _lone_input(node)
    if not (x and _is_byte(node.output) and isinstance(node.operation, Elementwise) and len(node.inputs) == 1):
        return None
    if not (move := r.producer(x)) or not (sources := _moved(move)) or not (r.is_private(x) or is_reshape(move)):
        return None
    is_free = len(sources) == 1 and sources[0].operand.size <= x.operand.size
    if not (
        is_free or (plain_table(node) is not None and all(_ends_in_epilogue(r, each, _MAX_STEPS) for each in sources))
    ):
        return None
    dtype, operation = node.output.dtype, move.operation
    results = [r.add(replace(node, inputs=(each,), output=Value(each.shape, dtype))) for each in sources]
    if isinstance(operation, Copy):
        operation = replace(operation, epilogue=Epilogue(dtype))
    return Node(operation, (*results, *move.inputs[len(results) :]), node.output, move.operators)


def _moved(node: Node) -> tuple[Value, ...]:
    """The inputs whose values the node only moves."""
    op = node.operation
    if isinstance(op, Concat) and all(x.constant is None for x in node.inputs):
        return node.inputs
    moves = (
        is_reshape(node) or isinstance(node.meaning, Selection) or (isinstance(op, Copy) and not op.epilogue.has_stages)
    )
    return node.inputs[:1] * moves


def _ends_in_epilogue(r: Rewriter, x: Value, steps: int) -> bool:
    if not (steps and r.is_private(x) and (node := r.producer(x))):
        return False
    if sources := _moved(node):
        return all(_ends_in_epilogue(r, each, steps - 1) for each in sources)
    return hasattr(node.operation, "epilogue")


def _lone_input(node: Node) -> Value | None:
    """The one tensor that a step maps value by value, and in the same way everywhere."""
    op, operands = node.operation, node.inputs[: -1 if isinstance(node.meaning, Lookup) else None]
    if not (
        isinstance(node.meaning, Arithmetic | Cast | Lookup)
        or (isinstance(op, Elementwise) and op.channel_axis is None)
    ):
        return None
    varying = {x for x in operands if x.constant is None or (x.constant != x.constant.flat[0]).any()}
    return x if len(varying) == 1 and (x := varying.pop()).constant is None and x.shape == node.output.shape else None


def _evaluated(r: Rewriter, node: Node, values: np.ndarray) -> np.ndarray:
    if (table := plain_table(node)) is not None:
        return table[values.view(np.uint8)]
    arrays = [values if x.constant is None else np.full(256, x.constant.flat[0], x.dtype) for x in node.inputs]
    if isinstance(node.meaning, Lookup) and (table := node.inputs[-1].constant) is not None:
        arrays[-1] = table
    assert node.problem is not None
    operands = tuple(Operand(array.shape, array.dtype) for array in arrays)
    return r.evaluate(Problem(node.problem.operation, operands, Operand((256,), node.output.dtype)), arrays)


def _is_byte(x: Value) -> bool:
    return x.dtype.kind in "iu" and x.dtype.itemsize == 1
