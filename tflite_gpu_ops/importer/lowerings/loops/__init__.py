"""A WHILE as a `Loop`: its subgraphs are lowered once, with values that stand for those of any turn."""

from ....ir.graph import Value
from ...builder import Builder
from ...scopes import on_trial
from .counted import counted_loop
from .masked import masked_loop
from .turn import lowered_turn


def kept_loop(b: Builder, goes_on: Value) -> list[Value]:
    """`goes_on` is the condition before the first turn. It raises NeedsValueError if the turns are not all alike."""
    with on_trial(b.context):
        turn = lowered_turn(b)
        last = counted_loop(b, turn) if goes_on.operand.shared else None
        if last is None:
            last = masked_loop(b, turn, goes_on)
    b.merged = [x for each in turn.carried.values() for x in (each.initial, each.following)]
    b.context.state |= {name: x for name, x in last.items() if isinstance(name, str)}
    return [last.get(position, x) for position, x in enumerate(b.inputs)]
