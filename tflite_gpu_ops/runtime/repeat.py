"""Checking and batching a call takes longer than launching its graph. A call like an earlier one skips both."""

import operator
from collections.abc import Sequence

import torch

from ..tensors import guard_of, needs_gradient
from .entry import Entry
from .plan import Plan
from .state import State
from .stream_order import StreamOrder

Tensors = Sequence[torch.Tensor]


class Repeat:
    """One call's plan, for other inputs of the same layouts and the very same tensors of state."""

    def __init__(
        self, plan: Plan, entry: Entry, state: State, inputs: Tensors, ends: Sequence[int], results: Tensors
    ) -> None:
        """`ends` has each input's position among the plan's."""
        self.plan = plan
        self._guards = [guard_of(x) for x in inputs]
        self._results = [(y.shape, y.dtype) for y in results]
        self._names = [*entry.reads, *entry.writes]
        self._held = [state.tensors[name] for name in self._names]
        self._read, self._written = self._held[: len(entry.reads)], self._held[len(entry.reads) :]
        # The new state lands in the arena, since kernels may still be reading the old.
        self._new_state = plan.outputs[len(results) :]
        self._own = [*plan.inputs, *plan.outputs]
        self._ends = [*ends, *range(len(ends), len(self._own))]

    def run(self, inputs: Tensors, state: State, order: StreamOrder) -> list[torch.Tensor] | None:
        """The results, or None if this call is not alike."""
        if not all(map(operator.call, self._guards, inputs)) or any(map(needs_gradient, inputs)):
            return None
        if not all(map(operator.is_, self._held, map(state.tensors.get, self._names))):
            return None
        results = [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in self._results]
        order.begin_turn()
        try:
            self._launch((*inputs, *self._read, *results, *self._new_state))
        finally:
            order.end_turn()
        return results

    def _launch(self, tensors: Tensors) -> None:
        plan, targets, sources = self.plan, [], []
        for end, x in zip(self._ends, tensors, strict=True):
            rebind, address, own = plan.rebinders.get(end), x.data_ptr(), self._own[end]
            if rebind and not address % 16:
                rebind(address)
                continue
            if rebind:
                rebind(own.data_ptr())
            if end < len(plan.inputs):
                own.copy_(x.view_as(own))
            elif x is not own:
                targets.append(x.view_as(own))
                sources.append(own)
        plan.launch()
        if targets or self._written:
            torch._foreach_copy_([*targets, *self._written], [*sources, *self._new_state])
