"""A loop whose condition depends on the data. Each sample stops by itself, and also at its first fault."""

import numpy as np

from ....errors import ModelError
from ....ir.expr import INT32
from ....ir.graph import Value
from ...builder import Builder, loaded
from ...checks import NeedsValueError
from ...context import Fault
from ...scopes import Carried, add_loop, apart, like, new_turn
from .faults import carried_flag
from .known import KnownPart
from .slices import Check
from .turn import Key, Turn


def masked_loop(b: Builder, turn: Turn, starts: Value) -> dict[Key, Value]:
    """Gives the last carried values."""
    context, faults = b.context, turn.scope.faults
    # Inside another loop, nothing would hold the turns of both together to the limit.
    if context.is_unrolling or turn.most < 1 or not all(_always_fits(b, turn, check) for check in turn.lists.checks):
        raise NeedsValueError
    with apart(context, is_loop=True) as scope:
        flags = [carried_flag(b, fault) for fault in faults]
        goes_on = loaded(turn.goes_on)
        for fault in faults:
            goes_on &= loaded(fault.flag) == 0
        following = b.fused(goes_on, (), INT32)
    condition = Carried(b.fused(loaded(starts), (), INT32), like(following), following)
    carried = [condition, *flags, *turn.carried.values()]
    results = iter(add_loop(b, [*turn.scope.nodes, *scope.nodes], new_turn(), turn.most, carried, has_condition=True))
    is_unfinished = b.fused(loaded(next(results)), (1,), np.uint8)
    context.faults += [fault._replace(flag=next(results)) for fault in faults]
    message = f"WHILE: the number of loop turns is past the limit of {b.limits.loop_turns:,}; "
    context.faults.append(Fault(is_unfinished, message + "pass limits=Limits(loop_turns=...) to allow it", ModelError))
    return dict(zip(turn.carried, results, strict=True))


def _always_fits(b: Builder, turn: Turn, check: Check) -> bool:
    """Up to the turn that reaches outside, which no sample gets past."""
    known = KnownPart(b, turn)
    if not all(flag in known for flag in check):
        return False
    if check.misfit.constant is not None:
        return not check.misfit.constant.any()
    turns = known.count(check.is_outside, True, turn.most) or turn.most
    return not known.history([check.misfit], turns)[1][check.misfit].any()
