"""Lowers one turn of a WHILE: its body, and then its condition."""

from collections.abc import Collection
from dataclasses import dataclass

from ....ir.expr import is_computable
from ....ir.graph import Value
from ...builder import Builder
from ...checks import NeedsValueError, require
from ...scopes import Carried, Scope, apart, held, like, refuse_foreign
from .lists import Lists

Key = int | str  # a position among the operator's inputs, or a variable's name


@dataclass(frozen=True)
class Turn:
    scope: Scope
    carried: dict[Key, Carried]
    goes_on: Value
    lists: Lists
    inner_turns: int  # of the loops in it
    most: int  # how often the limit lets it run


def condition_of(b: Builder, values: list[Value]) -> Value:
    results = b.context.call(b.context, b.options["CondSubgraphIndex"], values)
    require([(x.dtype, x.operand.size) for x in results] == [(bool, 1)], "the condition must be one bool")
    return results[0]


def lowered_turn(b: Builder, variables: Collection[str] = ()) -> Turn:
    """What the body passes on as it is stays what it was, so a constant can still give a shape."""
    context, inputs, index = b.context, b.inputs, b.options["BodySubgraphIndex"]
    require(0 <= index < len(context.file.subgraphs), f"subgraph {index} does not exist")
    body, visits, turns = context.file.subgraphs[index], len(context.visits), context.turns
    require(len(body.inputs) == len(body.outputs) == len(inputs), "its body must give as many tensors as it takes")
    initial: dict[Key, Value] = {
        position: x
        for position, x in enumerate(inputs)
        if body.inputs[position] != body.outputs[position] and x.operand.size
    }
    initial |= {name: held(context, name) for name in variables}
    current, lists = {key: like(x) for key, x in initial.items()}, Lists(body)
    with apart(context, is_loop=True) as scope:
        context.state |= {name: current[name] for name in variables}
        arguments = [current.get(position, x) for position, x in enumerate(inputs)]
        results = context.call(context, index, arguments, lists.overrides)
        goes_on = condition_of(b, results)
    refuse_foreign(scope)
    inner_turns, context.turns = context.turns - turns, turns
    if not scope.written.keys() <= {*variables}:  # only now is it known which variables the loop carries
        del context.visits[visits:]
        return lowered_turn(b, list(scope.written))
    following: dict[Key, Value] = dict([*enumerate(results), *scope.written.items()])
    pairs = [*zip(inputs, results, strict=True), *((initial[name], following[name]) for name in variables)]
    if any((x.shape, x.dtype) != (y.shape, y.dtype) for x, y in pairs):
        raise NeedsValueError
    if not all(is_computable(x.dtype) for x in initial.values()):
        raise NeedsValueError
    carried = {key: Carried(x, current[key], following[key]) for key, x in initial.items()}
    return Turn(scope, carried, goes_on, lists, inner_turns, (b.limits.loop_turns - turns) // (1 + inner_turns))
