"""A loop whose turns are known at load. Its counters become tables, and its lists become the rows of the loop."""

from collections.abc import Mapping

import numpy as np

from ....ir.expr import INT32
from ....ir.graph import Graph, Node, Value
from ....ir.indexing import clipped, indices, offset_in
from ....ir.operations import View
from ...builder import Builder, literal, loaded, loaded_at
from ...checks import NeedsValueError
from ...scopes import Carried, add_loop, apart, new_turn
from ..slicing import sliced
from .faults import carried_flag
from .known import KnownPart
from .turn import Key, Turn


def counted_loop(b: Builder, turn: Turn) -> dict[Key, Value] | None:
    """Gives the last carried values, or None if the condition needs data."""
    context, known = b.context, KnownPart(b, turn)
    if turn.goes_on not in known:
        return None
    turns = known.count(turn.goes_on, False, turn.most)
    misfits = [check.misfit for check in turn.lists.checks]
    if turns is None or not all(flag in known for flag in misfits):
        raise NeedsValueError
    known_nodes = set(known.nodes)
    nodes = [node for node in turn.scope.nodes if node not in known_nodes]
    carried = {key: x for key, x in turn.carried.items() if key not in known.carried}
    faults = [fault for fault in turn.scope.faults if fault.flag not in known]
    checked = [*misfits, *(fault.flag for fault in turn.scope.faults if fault.flag in known)]
    read = [*(x for node in nodes for x in node.inputs), *(x.following for x in carried.values())]
    tabled = [x for x in dict.fromkeys(read) if x in known and not x.operand.shared]
    starts = [update.start for update in turn.lists.updates.values() if update.start in known]
    last, history = known.history(list(dict.fromkeys([*tabled, *checked, *starts])), turns)
    if any(history[flag].any() for flag in checked):
        raise NeedsValueError
    number = new_turn()
    with apart(context, is_loop=True) as scope:
        for x in tabled:
            scope.nodes.append(Node(View(), (_at_turn(b, history[x], number),), (x,), ()))
        scope.nodes += nodes
        flags = [carried_flag(b, fault) for fault in faults]
    stacked = _stacked_lists(turn, Graph((), tuple(nodes), _results(carried, flags)), carried, history)
    kept = {key: x for key, x in carried.items() if key not in stacked}
    rows = [turn.lists.updates[carried[key].following].item for key in stacked]
    results = iter(add_loop(b, scope.nodes, number, turns, [*kept.values(), *flags], rows))
    last |= {key: next(results) for key in kept}
    context.faults += [fault._replace(flag=next(results)) for fault in faults]
    for (key, order), stack in zip(stacked.items(), results, strict=True):
        stack = b.reshaped(stack, (turns, stack.operand.size // turns))
        last[key] = b.reshaped(sliced(b, stack, [order, range(stack.shape[1])]), carried[key].initial.shape)
    context.turns += turns * (1 + turn.inner_turns)
    return last


def _results(carried: Mapping[Key, Carried], flags: list[Carried]) -> tuple[Value, ...]:
    return tuple(x.following for x in (*carried.values(), *flags))


def _at_turn(b: Builder, history: np.ndarray, turn: Value) -> Value:
    turns, *shape = history.shape
    if history.dtype == INT32 and np.array_equal(history.ravel(), np.arange(turns)):
        return turn
    place = offset_in(history.shape, [clipped(loaded(turn), turns), *indices(shape)])
    return b.fused(loaded_at(literal(history), place), shape, history.dtype)


def _stacked_lists(
    turn: Turn, body: Graph, carried: Mapping[Key, Carried], history: Mapping[Value, np.ndarray]
) -> dict[Key, range]:
    """The lists that no turn reads, and that the turns fill from one end to the other. Gives their rows' order."""
    readers, stacked = body.readers(), {}
    for key, x in carried.items():
        update = turn.lists.updates.get(x.following)
        if not (update and update.whole is x.current and readers[x.current] == readers[x.following] == 1):
            continue
        starts, size = history.get(update.start, np.zeros(0)), update.item.operand.size
        for order in range(len(starts)), range(len(starts))[::-1]:
            if len(starts) * size == x.current.operand.size and np.array_equal(starts, np.multiply(order, size)):
                stacked[key] = order
    return stacked
