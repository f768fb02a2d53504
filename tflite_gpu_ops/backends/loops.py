"""A loop as one kernel, in which a block takes one sample through all turns.

Each region of the body is a stage, which the block's threads share. Stages hand their results on through scratch, with
a barrier between a write and its readers. A carried value has two places there, which swap roles after each turn.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from ..ir.expr import INT32, Expr, Table
from ..ir.graph import Value
from ..ir.indexing import affine, divided, index, indices, load, rewritten, store
from ..ir.operations import Fused, Loop, Problem
from ..ir.regions import Stores, reduced_axes, sources_of
from .printer import Grid, grid_of_sample
from .spec import MAX_TENSOR_BYTES, Scratch

TURN = index((-(2**11),), MAX_TENSOR_BYTES)
_SIDE = divided(TURN, 2)[1]
_Place = tuple[Hashable, int, Expr]  # a tensor of the kernel, its size, and where in it a value starts


class Stage(NamedTuple):
    grid: Grid  # in terms of SAMPLE and TURN as well
    waits: bool  # a barrier comes before it


class Schedule(NamedTuple):
    """A barrier also ends `before` and each turn. TURN is 0 at first, and at last the number of turns that ran."""

    before: list[Stage]
    body: list[Stage]
    after: list[Stage]
    condition: Grid | None  # its one root must not be 0 for a turn to start

    @property
    def stages(self) -> list[Stage]:
        return [*self.before, *self.body, *self.after]


def schedule_of(op: Loop, problem: Problem) -> Schedule | None:
    """None unless the body is regions alone, and each of its results is written by one and read by none."""
    graph, readers = op.body, op.body.readers()
    written = {y for node in graph.nodes for y in node.outputs}
    if problem.slots or not all(isinstance(node.operation, Fused) for node in graph.nodes):
        return None
    if not all(y in written and readers[y] == 1 for y in graph.outputs):
        return None
    turn, *inputs = graph.inputs
    start = affine([])
    places: dict[Value, _Place] = {x: (position, x.operand.size, start) for position, x in enumerate(inputs)}
    places |= {y: (Scratch(y.operand.size, y.dtype), y.operand.size, start) for y in written}
    for x in {x for node in graph.nodes for x in node.inputs}:
        if x.constant is not None:
            places[x] = Table(x.constant.ravel()), x.operand.size, start
    before, after = [], []
    for position, (x, y) in enumerate(zip(inputs[: op.carried], graph.outputs, strict=False)):
        size, whole = x.operand.size, indices([x.operand.size])[0]
        both = Scratch(2 * size, x.dtype)
        places[x] = both, both.size, affine([(_SIDE, size)])
        places[y] = both, both.size, affine([(_SIDE, -size)], size)
        before.append((store(both, whole, load(position, x.dtype, size, whole)),))
        after.append((store(position, whole, _loaded(places[x], x, whole)),))
    for position, y in enumerate(graph.outputs[op.carried :], op.carried):
        places[y] = position, problem.outputs[position].size, affine([(TURN, y.operand.size)])
    body = [
        _placed(node.operation.stores, node.inputs, node.outputs, places, turn)
        for node in graph.nodes
        if isinstance(node.operation, Fused)
    ]
    condition = _grid([_loaded(places[inputs[0]], inputs[0], start)], problem) if op.has_condition else None
    return Schedule(_copies(before, problem), _stages(body, problem), _copies(after, problem), condition)


def _loaded(place: _Place, x: Value, at: Expr, *mask: Expr) -> Expr:
    source, size, start = place
    return load(source, x.dtype, size, affine([(start, 1), (at, 1)]), *mask)


def _placed(
    stores: Stores, inputs: tuple[Value, ...], outputs: tuple[Value, ...], places: Mapping[Value, _Place], turn: Value
) -> Stores:
    def rule(node: Expr, new: Mapping[Expr, Expr]) -> Expr | None:
        args = [new[x] for x in node.args]
        if node.op == "store":
            target, _, start = places[outputs[node.value]]
            return store(target, affine([(start, 1), (args[0], 1)]), args[1])
        if node.op != "load" or isinstance(node.value[0], Table):
            return None
        x = inputs[node.value[0]]
        return TURN.cast(INT32) if x is turn else _loaded(places[x], x, *args)

    return rewritten(stores, rule)


def _stages(regions: Iterable[Stores], problem: Problem) -> list[Stage]:
    stages, pending = [], set[Hashable]()
    for stores in regions:
        waits = not pending.isdisjoint(sources_of(stores))
        if waits:
            pending.clear()
        pending |= {x.value for x in stores if isinstance(x.value, Scratch)}
        stages.append(Stage(_grid(stores, problem), waits))
    return stages


def _copies(regions: Iterable[Stores], problem: Problem) -> list[Stage]:
    return [Stage(_grid(stores, problem), False) for stores in regions]


def _grid(roots: Iterable[Expr], problem: Problem) -> Grid:
    roots = tuple(roots)
    return grid_of_sample(roots, problem, reduced_axes(roots), {TURN})
