"""Lowers steps apart from the graph, as those of a branch or of a loop's body."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..errors import ModelError
from ..ir.expr import INT32
from ..ir.graph import Graph, Node, Value
from ..ir.operations import Extern, Loop
from .builder import Builder
from .checks import NeedsValueError
from .context import Context, Fault


@dataclass
class Scope:
    nodes: list[Node] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    written: dict[str, Value] = field(default_factory=dict)  # the variables that changed, once it has ended


@contextlib.contextmanager
def apart(context: Context, is_loop: bool = False) -> Iterator[Scope]:
    """The steps, faults and changes of state go to the scope, and leave the context as it was."""
    scope, state = Scope(), context.state
    saved = context.nodes, context.faults, context.remembered, context.is_in_loop, context.depth
    context.nodes, context.faults, context.state, context.remembered = scope.nodes, scope.faults, dict(state), {}
    context.is_in_loop |= is_loop
    try:
        yield scope
    finally:
        state = {name: value for name, (value, _) in context.state_inputs.items()} | state
        if context.file.changes_state:
            scope.written = {name: x for name, x in context.state.items() if x is not state.get(name)}
        context.state = state
        context.nodes, context.faults, context.remembered, context.is_in_loop, context.depth = saved


@contextlib.contextmanager
def on_trial(context: Context) -> Iterator[None]:
    """Around the lowering of what a run may never reach. What is wrong with that must not stop the load."""
    visits, turns, folded_bytes = len(context.visits), context.turns, context.folded_bytes
    try:
        yield
    except (ModelError, NeedsValueError):
        del context.visits[visits:]
        context.turns, context.folded_bytes = turns, folded_bytes
        raise NeedsValueError from None


def refuse_foreign(scope: Scope) -> None:
    """A user's operator is called just when LiteRT would call it."""
    if any(isinstance(node.operation, Extern) and node.operation.is_foreign for node in scope.nodes):
        raise NeedsValueError


def held(context: Context, name: str) -> Value:
    """A variable's present value, for the samples that do not write it."""
    if name not in context.state:
        if name not in context.initial_state:
            raise NeedsValueError
        context.take_state(name, context.initial_state[name])
    return context.state[name]


def like(x: Value) -> Value:
    return Value(x.shape, x.dtype)


@dataclass(frozen=True)
class Carried:
    initial: Value
    current: Value  # what the body reads
    following: Value  # what it gives for the next turn


def new_turn() -> Value:
    return Value((), INT32)


def add_loop(
    b: Builder,
    nodes: Sequence[Node],
    turn: Value,
    turns: int,
    carried: Sequence[Carried],
    rows: Sequence[Value] = (),
    has_condition: bool = False,
) -> list[Value]:
    """Gives the last carried values, and the stacked rows. Steps that no turn changes come before the loop."""
    own = turn, *(x.current for x in carried)
    results = *(x.following for x in carried), *rows
    varying, body = set(own), []
    for node in Graph(own, tuple(nodes), results).pruned().nodes:
        if varying.isdisjoint(node.inputs):
            b.context.nodes.append(node)
        else:
            varying.update(node.outputs)
            body.append(node)
    read = dict.fromkeys([*(x for node in body for x in node.inputs), *results])
    others = [x for x in read if x not in varying and not x.operand.shared]
    loop = Loop(
        b.operator.name.lower(), Graph((*own, *others), tuple(body), results), len(carried), turns, has_condition
    )
    shapes = [(x.current.shape, x.current.dtype) for x in carried] + [((turns, *y.shape), y.dtype) for y in rows]
    return b.add_all(loop, [*(x.initial for x in carried), *others], shapes)
