"""The state of one lowering, across its subgraphs."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..ir.graph import Node, Value
from ..ir.indexing import Shape
from ..ir.packed import PackedArray
from ..limits import Limits
from ..passes.rewriting import Evaluate
from ..quantization.profiles import Caveat, Profile
from .checks import BadValueError
from .file import ModelFile, Operator, Subgraph, Tensor
from .packed_values import PackedValue, Unpacker


def stored_value(tensor: Tensor, unpacker: Unpacker) -> Value:
    if isinstance(tensor.stored, PackedArray):
        return PackedValue(tensor.stored, unpacker)
    return Value(tensor.shape, tensor.dtype, tensor.stored)


class Visit(NamedTuple):
    """An operator that was lowered, and its tensors. An input is None if it is absent, stored or a variable."""

    operator: Operator
    subgraph: Subgraph
    inputs: list[Value | None]
    outputs: list[Value]
    merged: Sequence[Value] = ()  # what a loop carries or a branch gives, for which other values then stand

    def input(self, position: int) -> Value:
        tensor = self.subgraph.tensors[self.operator.inputs[position]]
        return self.inputs[position] or stored_value(tensor, Unpacker(Limits()))


class Fault(NamedTuple):
    flag: Value  # one uint8
    message: str  # what it means if the flag is set
    error: type[ValueError] = BadValueError


@dataclass
class Context:
    """What the subgraphs of one lowering share. When `is_run`, every input is a constant, so lowering computes."""

    file: ModelFile
    profile: Profile
    limits: Limits
    evaluate: Evaluate
    call: Callable[..., list[Value]]  # lowers a subgraph in place: see walk.py
    initial_state: dict[str, np.ndarray]
    is_run: bool = False
    keeps_loops: bool = False  # a WHILE may become a Loop, and is otherwise unrolled
    state_shapes: dict[str, Shape] = field(default_factory=dict)  # where they are not the initial ones
    nodes: list[Node] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)  # in order, with those of called subgraphs
    state: dict[str, Value] = field(default_factory=dict)
    state_inputs: dict[str, tuple[Value, np.ndarray]] = field(default_factory=dict)  # with their values before any call
    faults: list[Fault] = field(default_factory=list)
    index_limits: dict[Value, int] = field(default_factory=dict)  # of tensors that hold only indices below that
    approximated: set[str] = field(default_factory=set)  # operators that the profile has no promise for
    caveats: dict[str, Caveat] = field(default_factory=dict)  # and those that have its arithmetic, but no promise
    remembered: dict[Hashable, Any] = field(default_factory=dict)  # so that the turns of a loop share their constants
    depth: int = 0
    turns: int = 0
    is_in_loop: bool = False
    operators: int = 0
    folded_bytes: int = 0

    @functools.cached_property
    def unpacker(self) -> Unpacker:
        return Unpacker(self.limits)

    @property
    def is_unrolling(self) -> bool:
        """Whether the steps that are lowered now may be repeated for each turn of a loop."""
        return self.is_in_loop or (self.depth > 0 and self.turns > 0 and not self.is_run)

    def take_state(self, name: str, initial: np.ndarray) -> None:
        """Makes a variable an input of the graph."""
        self.state[name] = Value(self.state_shapes.get(name, initial.shape), initial.dtype)
        self.state_inputs[name] = self.state[name], initial

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if not self.is_unrolling:
            return make()
        if key not in self.remembered:
            self.remembered[key] = make()
        return self.remembered[key]
