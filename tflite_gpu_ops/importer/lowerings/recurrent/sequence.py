"""How a recurrent layer walks through time, in one direction or in both."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ....ir.graph import Value
from ....ir.operations import Concat
from ...builder import Builder
from ...checks import require


@dataclass(frozen=True)
class Steps:
    turns: int
    rows: int
    is_time_major: bool
    is_backward: bool

    def in_order(self, x: torch.Tensor) -> torch.Tensor:
        """[turns, rows, depth], as the cell meets them."""
        x = x.reshape(self.turns, self.rows, -1) if self.is_time_major else x.transpose(0, 1)
        return x.flip(0) if self.is_backward else x

    def stacked(self, results: list[torch.Tensor]) -> torch.Tensor:
        """In the input's order and layout."""
        return torch.stack(results[::-1] if self.is_backward else results, 0 if self.is_time_major else 1)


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
