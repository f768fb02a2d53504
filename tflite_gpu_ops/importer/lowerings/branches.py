"""A choice among subgraphs that depends on the data: every sample runs them all, and keeps the results of one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ir.expr import Expr, is_computable, select
from ...ir.graph import Node, Value
from ...ir.operations import Loop
from ..builder import Builder, loaded
from ..checks import NeedsValueError
from ..scopes import apart, held, on_trial, refuse_foreign


def selected(
    b: Builder, subgraphs: Sequence[int], conditions: Sequence[Expr], arguments: Sequence[Value]
) -> list[Value]:
    """Just one of the conditions must hold. The branches must agree on the shapes of results and variables."""
    context, scopes, results = b.context, [], []
    with on_trial(context):
        for index in subgraphs:
            with apart(context) as scope:
                results.append(context.call(context, index, arguments))
            refuse_foreign(scope)
            scopes.append(scope)
        names = list(dict.fromkeys(name for scope in scopes for name in scope.written))
        sides = [
            [*values, *(scope.written.get(name) or held(context, name) for name in names)]
            for values, scope in zip(results, scopes, strict=True)
        ]
        kinds = {tuple((x.shape, x.dtype) for x in side) for side in sides}
        if len(kinds) > 1 or not all(is_computable(x.dtype) for x in sides[0]):
            raise NeedsValueError
    for scope, is_taken in zip(scopes, conditions, strict=True):
        for node in scope.nodes:
            context.nodes.append(_stopped_unless(b, is_taken, node))
        for fault in scope.faults:
            flag = b.fused(is_taken & (loaded(fault.flag) != 0), (1,), np.uint8)
            context.faults.append(fault._replace(flag=flag))
    b.merged = [x for side in sides for x in side]
    merged = [_merged(b, conditions, choices) for choices in zip(*sides, strict=True)]
    context.state |= zip(names, merged[len(results[0]) :], strict=True)
    return merged[: len(results[0])]


def _stopped_unless(b: Builder, is_taken: Expr, node: Node) -> Node:
    """A loop on the data might never end for the samples that the branch keeps from it."""
    if not (isinstance(node.operation, Loop) and node.operation.has_condition):
        return node
    starts, *others = node.inputs
    return replace(node, inputs=(b.fused(select(is_taken, loaded(starts), 0), (), starts.dtype), *others))


def _merged(b: Builder, conditions: Sequence[Expr], choices: Sequence[Value]) -> Value:
    *others, last = choices
    if all(_is_same(x, last) for x in others):
        return last
    value = loaded(last)
    for is_taken, x in zip(conditions, others, strict=False):
        value = select(is_taken, loaded(x), value)
    return b.fused(value, last.shape, last.dtype)


def _is_same(x: Value, y: Value) -> bool:
    """Equal constants stay constant, since shapes may follow from them."""
    return x is y or (
        x.constant is not None and y.constant is not None and x.constant.tobytes() == y.constant.tobytes()
    )
