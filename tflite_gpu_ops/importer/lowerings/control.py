"""Control flow, composites and resource variables.

A subgraph is lowered in place, once for each time that it runs, unless it is a loop's body or a branch on the data.
"""

import contextlib

import numpy as np

from ..builder import Builder, literal
from ..checks import NeedsValueError, known, require
from ..file import resource_name
from ..table import lowers
from .branches import selected
from .loops import kept_loop
from .loops.turn import condition_of


@lowers("IF", "IfOptions", None)
def if_(b: Builder) -> None:
    condition, *arguments = b.inputs
    require(condition.dtype == bool and condition.operand.size == 1, "the condition must be one bool")
    then, otherwise = b.options["ThenSubgraphIndex"], b.options["ElseSubgraphIndex"]
    if condition.constant is None:
        return b.define(*selected(b, [then, otherwise], [b.load(0), ~b.load(0)], arguments))
    b.define(*b.context.call(b.context, then if condition.constant.item() else otherwise, arguments))


@lowers("WHILE", "WhileOptions", None)
def while_(b: Builder) -> None:
    context, values = b.context, b.inputs
    goes_on = condition_of(b, values)
    is_skipped = goes_on.constant is not None and not goes_on.constant.item()
    if context.keeps_loops and not (context.is_run or is_skipped):
        with contextlib.suppress(NeedsValueError):
            return b.define(*kept_loop(b, goes_on))
    while known(goes_on).item():
        context.turns += 1
        b.limits.check("loop_turns", context.turns, "the number of loop turns")
        values = context.call(context, b.options["BodySubgraphIndex"], values)
        goes_on = condition_of(b, values)
    b.define(*values)


@lowers("STABLEHLO_COMPOSITE", "StableHLOCompositeOptions", None)
def composite(b: Builder) -> None:
    b.define(*b.context.call(b.context, b.options["DecompositionSubgraphIndex"], b.inputs))


@lowers("CALL_ONCE", "CallOnceOptions", None)
def call_once(b: Builder) -> None:
    """Its subgraph ran at load, and gave the variables their first values."""
    b.define()


@lowers("VAR_HANDLE", "VarHandleOptions", None)
def var_handle(b: Builder) -> None:
    b.define(literal(np.array(b.context.file.resources[resource_name(b.operator)], np.int32)))


@lowers("READ_VARIABLE", "", None)
def read_variable(b: Builder) -> None:
    b.define(b.read_state(_variable(b), b.result))


@lowers("ASSIGN_VARIABLE", "", None)
def assign_variable(b: Builder) -> None:
    b.context.state[_variable(b)] = b.input(1)
    b.define()


def _variable(b: Builder) -> str:
    require(b.tensor(0).type == "resource", "the first input must be a resource")
    return f"resource_{b.constant(0).item()}"
