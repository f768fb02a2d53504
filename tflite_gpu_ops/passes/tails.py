"""Makes a pointwise region the tail of the library kernel whose result it alone reads."""

from collections.abc import Callable
from dataclasses import replace

from ..ir.epilogue import ACCUMULATOR
from ..ir.graph import Node
from ..ir.indexing import axes_in, flat
from ..ir.operations import FcFcAdd, Library, Problem
from ..ir.regions import cost_of, loads_in, reduced_axes, renamed
from .steps import Step, StepGraph

_MOST_COST = 96  # it is printed for each value that a thread holds, and a matrix tile has many


def into_tail(steps: StepGraph, step: Step, supports: Callable[[Problem], str | None]) -> None:
    if len(step.stores) != 1 or reduced_axes(step.stores) or cost_of(step.stores) > _MOST_COST:
        return
    for host in sorted(steps.producers_of(step), key=lambda host: host.rank, reverse=True):
        if not (host.node and steps.is_private(host, step) and (merged := _with_tail(host.node, step))):
            continue
        before, after = host.node.problem, merged.problem
        if before and after and supports(after) == supports(before):  # a tail must not cost the host its best kernel
            return steps.absorb(host, step, merged)


def _with_tail(host: Node, step: Step) -> Node | None:
    op, (place, value) = host.operation, step.stores[0].args
    if not isinstance(op, Library) or op.epilogue.tail is not None or place is not flat(axes_in(step.stores)):
        return None
    reads = [node for node in loads_in([value]) if node.value[0] is host.output]
    if len(reads) != 1 or reads[0].args[0] is not place or reads[0].value[1] != step.outputs[0].operand.size:
        return None
    others = [x for x in step.inputs if x is not host.output]
    if others and isinstance(op, FcFcAdd):  # it tells its biases by the number of its inputs
        return None
    first = len(host.inputs) - bool(op.epilogue.residual)  # the residual stays last
    (tail,) = renamed([value], {host.output: ACCUMULATOR} | {x: first + n for n, x in enumerate(others)})
    inputs = *host.inputs[:first], *others, *host.inputs[first:]
    return Node(replace(op, epilogue=replace(op.epilogue, tail=tail)), inputs, tuple(step.outputs), ())
