"""How a recurrent layer walks through time, in one direction or in both."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ....ir.expr import Expr
from ....ir.graph import Value
from ....ir.indexing import affine, clipped, divided, indices
from ....ir.operations import Concat
from ...builder import Builder, loaded, loaded_at
from ...checks import require
from ...scopes import Carried, add_loop, apart, like, new_turn
from ..slicing import sliced


class Cell(NamedTuple):
    starts: Value  # what each row of the input adds to the gates; no state goes into it
    step: Callable[..., list[Value]]  # from a turn's starts, and the variables as [rows, size], to their next values


@dataclass(frozen=True)
class Steps:
    turns: int
    rows: int
    is_time_major: bool
    is_backward: bool
    rounds: int = 1  # how often it goes over the sequence; the last round gives the result

    def rows_of(self, turn: Value, x: Value) -> Expr:
        """Those that belong to a turn, of a matrix with a row for each of the input's."""
        time = clipped(loaded(turn), self.rounds * self.turns)
        time = divided(time, self.turns)[1]
        time = affine([(time, -1)], self.turns - 1) if self.is_backward else time
        row, column = indices((self.rows, x.shape[1]))
        place = affine([(time, self.rows), (row, 1)] if self.is_time_major else [(row, self.turns), (time, 1)])
        return loaded_at(x, affine([(place, x.shape[1]), (column, 1)]))


def scanned(b: Builder, steps: Steps, positions: Sequence[int], cell: Cell) -> Value:
    """Carries the variables at `positions` through time. Gives the first one's values, in the input's layout."""
    initial = [b.reshaped(x, (steps.rows, x.operand.size // steps.rows)) for x in map(b.input, positions)]
    turn, current = new_turn(), list(map(like, initial))
    with apart(b.context, is_loop=True) as scope:
        following = cell.step(steps.rows_of(turn, cell.starts), *current)
    carried = list(map(Carried, initial, current, following))
    *last, stacked = add_loop(b, scope.nodes, turn, steps.rounds * steps.turns, carried, following[:1])
    for position, x in zip(positions, last, strict=True):
        b.write_variable(position, b.reshaped(x, b.input(position).shape))
    turns, rows, units = map(range, stacked.shape)
    turns = turns[-steps.turns :]
    result = sliced(b, stacked, [turns[::-1] if steps.is_backward else turns, rows, units])
    result = result if steps.is_time_major else b.permuted(result, (1, 0, 2))
    return b.reshaped(result, (*b.input(0).shape[:-1], len(units)))


def steps_of(b: Builder, is_backward: bool) -> Steps:
    """LSTM and RNN take one step."""
    shape = b.input(0).shape
    require(len(shape) == (3 if "SEQUENCE" in b.operator.name else 2), f"the input has the shape {list(shape)}")
    is_time_major = len(shape) == 2 or bool(b.options["TimeMajor"])
    turns, rows = (1, *shape[:-1])[-2:][:: 1 if is_time_major else -1]
    b.limits.check("loop_turns", turns, "the length of the sequence")
    require(turns > 0, "the sequence is empty")
    return Steps(turns, rows, is_time_major, is_backward)


def both_ways(
    b: Builder, layer: Callable[[Builder, bool], Value], forward: Sequence[int | None], backward: Sequence[int | None]
) -> None:
    """For each direction, `forward` and `backward` say where the inputs of a one-way `layer` are, or None."""
    results = [layer(_with_inputs(b, forward), False), layer(_with_inputs(b, backward), True)]
    require(results[0].shape[:2] == results[1].shape[:2], "its two inputs must have the same steps and rows")
    if b.options["MergeOutputs"]:
        results = [b.add(Concat(2), results, (*results[0].shape[:2], sum(y.shape[2] for y in results)))]
    b.define(*results)


def _with_inputs(b: Builder, positions: Sequence[int | None]) -> Builder:
    view = copy.copy(b)
    inputs = tuple(b.operator.inputs[at] if at is not None and b.has(at) else -1 for at in positions)
    view.operator = replace(b.operator, inputs=inputs)
    return view
