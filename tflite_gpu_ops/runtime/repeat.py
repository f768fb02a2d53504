"""Checking and batching a call takes longer than launching its graph. A call like an earlier one skips both."""

import operator
from collections.abc import Sequence

import torch

from ..tensors import guard_of, needs_gradient
from .plan import Plan
from .stream_order import StreamOrder


class Repeat:
    """A plan whose graph read a call's own tensors and wrote its results, for others of the same layouts."""

    def __init__(
        self, plan: Plan, inputs: Sequence[torch.Tensor], ends: Sequence[int], results: Sequence[torch.Tensor]
    ) -> None:
        """`ends` has each input's position among the plan's."""
        self.plan = plan
        self._guards = [guard_of(x) for x in inputs]
        self._results = [(y.shape, y.dtype) for y in results]
        self._rebinders = [plan.rebinders[end] for end in (*ends, *range(len(ends), len(ends) + len(results)))]

    def run(self, inputs: Sequence[torch.Tensor], order: StreamOrder) -> list[torch.Tensor] | None:
        """The results, or None if these inputs are not alike."""
        if not all(map(operator.call, self._guards, inputs)) or any(map(needs_gradient, inputs)):
            return None
        results = [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in self._results]
        for rebind, x in zip(self._rebinders, (*inputs, *results), strict=True):
            address = x.data_ptr()
            if address % 16:
                return None
            rebind(address)
        order.begin_turn()
        try:
            self.plan.launch()
        finally:
            order.end_turn()
        return results
