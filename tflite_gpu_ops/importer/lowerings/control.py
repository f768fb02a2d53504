"""Control flow, composites and resource variables. A subgraph is lowered in place, once for each time that it runs."""

import numpy as np

from ...ir.graph import Value
from ..builder import Builder, literal
from ..checks import known, require
from ..file import resource_name
from ..table import lowers


def _is_true(condition: Value) -> bool:
    require(condition.dtype == bool and condition.operand.size == 1, "the condition must be one bool")
    return known(condition).item()


@lowers("IF", "IfOptions", None)
def if_(b: Builder) -> None:
    branch = b.options["ThenSubgraphIndex" if _is_true(b.input(0)) else "ElseSubgraphIndex"]
    b.define(*b.context.call(b.context, branch, b.inputs[1:]))


@lowers("WHILE", "WhileOptions", None)
def while_(b: Builder) -> None:
    context, values = b.context, b.inputs
    while _is_true(*context.call(context, b.options["CondSubgraphIndex"], values)):
        context.turns += 1
        b.limits.check("loop_turns", context.turns, "the number of loop turns")
        values = context.call(context, b.options["BodySubgraphIndex"], values)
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
