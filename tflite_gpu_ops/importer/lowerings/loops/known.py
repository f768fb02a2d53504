"""The part of a loop that needs no data, such as its counters. It runs at load."""

from collections.abc import Sequence

import numpy as np

from ....ir.expr import INT32
from ....ir.graph import Node, Value
from ...builder import Builder, literal, loaded
from ...checks import known
from ...scopes import Carried, add_loop, apart, like, new_turn
from .turn import Key, Turn


class KnownPart:
    def __init__(self, b: Builder, turn: Turn) -> None:
        self._builder = b
        self.carried: dict[Key, Carried] = {key: x for key, x in turn.carried.items() if x.initial.operand.shared}
        while True:
            self._values = {x.current for x in self.carried.values()}
            self.nodes: list[Node] = []
            for node in turn.scope.nodes:
                if all(x in self for x in node.inputs):
                    self.nodes.append(node)
                    self._values.update(node.outputs)
            if all(x.following in self for x in self.carried.values()):
                break
            self.carried = {key: x for key, x in self.carried.items() if x.following in self}

    def __contains__(self, x: Value) -> bool:
        return x.operand.shared or x in self._values

    def count(self, flag: Value, stops_at: bool, most: int) -> int | None:
        """The turns up to the first in which `flag` has that value, or None if they are more than `most`."""
        b, turn = self._builder, new_turn()
        with apart(b.context) as scope:
            goes_on = b.fused((loaded(flag) != 0) ^ stops_at, (), INT32)
            count = b.fused(loaded(turn) + 1, (), INT32)
        own = [Carried(literal(np.ones((), INT32)), like(y), y) for y in (goes_on, count)]
        nodes, carried = [*self.nodes, *scope.nodes], [*own, *self._needed_for([flag])]
        goes_on, count, *_ = add_loop(b, nodes, turn, most, carried, has_condition=True)
        return None if known(goes_on) else known(count).item()

    def history(self, values: Sequence[Value], turns: int) -> tuple[dict[Key, Value], dict[Value, np.ndarray]]:
        """The last carried values, and what these values are in each turn."""
        if not (self.carried or values):
            return {}, {}
        results = add_loop(self._builder, self.nodes, new_turn(), turns, list(self.carried.values()), values)
        stacks = map(known, results[len(self.carried) :])
        return dict(zip(self.carried, results, strict=False)), dict(zip(values, stacks, strict=True))

    def _needed_for(self, values: Sequence[Value]) -> list[Carried]:
        needed = set(values)
        while True:
            size = len(needed)
            needed |= {x.following for x in self.carried.values() if x.current in needed}
            for node in reversed(self.nodes):
                if not needed.isdisjoint(node.outputs):
                    needed.update(node.inputs)
            if len(needed) == size:
                return [x for x in self.carried.values() if x.current in needed]
