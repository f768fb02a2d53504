"""Places the run-time values of a graph in one arena, reusing the space of those that are dead."""

import itertools
from dataclasses import dataclass

import numpy as np

from ..backends.spec import round_up
from ..ir.graph import Graph, Value
from ..ir.operations import View

ALIGNMENT = 128


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes for one sample. A batch of N multiplies every figure by N."""

    offsets: dict[Value, int]
    size: int
    owners: dict[Value, Value]  # whose bytes each value uses


def plan_memory(graph: Graph, packs_ends: bool = False) -> MemoryPlan:
    """With `packs_ends` the inputs come first and the outputs next, so that one transfer moves each side."""
    owners, births, deaths = _lifetimes(graph)
    ends = dict.fromkeys(owners[value] for value in (*graph.inputs, *graph.outputs) if packs_ends and value in owners)
    # Largest first, each in the lowest gap among those that are alive at the same time.
    values = [*ends, *sorted((x for x in births if x not in ends), key=lambda value: -value.operand.nbytes)]
    born, dies = (np.array([times[value] for value in values], np.int64) for times in (births, deaths))
    sizes = np.array(list(map(padded_bytes, values)), np.int64)
    starts = sizes.cumsum() - sizes
    for index, size in enumerate(sizes[len(ends) :], len(ends)):
        alive = np.flatnonzero((born[:index] <= dies[index]) & (dies[:index] >= born[index]))
        alive = alive[starts[alive].argsort()]
        gaps = np.maximum.accumulate(np.append(0, starts[alive] + sizes[alive]))
        starts[index] = gaps[np.append(gaps[:-1] + size <= starts[alive], True).argmax()]
    offsets = dict(zip(values, starts.tolist(), strict=True))
    size = int((starts + sizes).max(initial=0))
    return MemoryPlan({value: offsets[owner] for value, owner in owners.items()}, size, owners)


def plan_without_reuse(graph: Graph) -> MemoryPlan:
    """Then a step waits only for those whose results it reads."""
    owners, births, _ = _lifetimes(graph)
    *starts, size = itertools.accumulate(map(padded_bytes, births), initial=0)
    offsets = dict(zip(births, starts, strict=True))
    return MemoryPlan({value: offsets[owner] for value, owner in owners.items()}, size, owners)


def padded_bytes(value: Value) -> int:
    return round_up(value.operand.nbytes, ALIGNMENT)


def _lifetimes(graph: Graph) -> tuple[dict[Value, Value], dict[Value, int], dict[Value, int]]:
    """Whose bytes each value uses, and the first and last node that need each of those owners."""
    owners = {value: value for value in graph.inputs}
    births = dict.fromkeys(graph.inputs, 0)
    deaths = dict(births)
    for time, node in enumerate(graph.nodes):
        if isinstance(node.operation, View):
            owners[node.output] = owners[node.inputs[0]]
        else:
            owners.update(zip(node.outputs, node.targets, strict=True))
            for target in node.targets:
                births.setdefault(target, time)
        deaths.update((owners[value], time) for value in (*node.inputs, *node.outputs) if value in owners)
    deaths.update((owners[value], len(graph.nodes)) for value in graph.outputs if value in owners)
    return owners, births, deaths
