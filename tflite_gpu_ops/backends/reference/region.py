"""A region in plain torch."""

import functools

import torch

from ...ir.indexing import axes_in
from ...ir.operations import Fused, Problem
from ...tensors import upload
from ..kernel import Launch, Tensors
from .evaluator import Evaluator


class Region:
    def __init__(self, op: Fused, problem: Problem, device: torch.device) -> None:
        values = [x.args[1] for x in op.stores]
        self._evaluator = Evaluator(values, functools.partial(upload, device=device), axes_in(op.stores))
        self._views = [(x.value, self._evaluator.view(problem.outputs[x.value].size, x.args[0])) for x in op.stores]

    def __call__(self, inputs: Tensors, outputs: Tensors) -> None:
        for (position, view), result in zip(self._views, self._evaluator(dict(enumerate(inputs))), strict=True):
            view(outputs[position]).copy_(result)

    def bound(self, inputs: Tensors, outputs: Tensors) -> list[Launch]:
        """They cost more memory than a call, and less time when they run often."""
        launches, results = self._evaluator.bound(dict(enumerate(inputs)))
        pairs = zip(self._views, results, strict=True)
        return [*launches, *(functools.partial(view(outputs[position]).copy_, y) for (position, view), y in pairs)]
