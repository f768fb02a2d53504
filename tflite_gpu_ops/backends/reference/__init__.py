"""Every operation in plain torch: the default on a CPU, and the last resort on a GPU."""

from collections.abc import Sequence

import numpy as np
import torch

from ...ir.operations import Copy, Formula, Problem
from ...tensors import torch_dtype, upload
from ..kernel import Launch
from .epilogue import Finisher
from .operations import ACCUMULATORS


class ReferenceKernel:
    backend = "reference"
    scratch_bytes = 0

    def __init__(self, problem: Problem, why: str) -> None:
        self.problem, self.why = problem, why
        self.name, self._make_accumulator = ACCUMULATORS[type(problem.operation)]
        if isinstance(problem.operation, Formula):
            self.name = problem.operation.name

    def compile(self) -> None:
        """Plain torch has nothing to compile."""

    def load(self, device: torch.device) -> None:
        self._accumulate = self._make_accumulator(self.problem.operation, self.problem, device)
        epilogue = getattr(self.problem.operation, "epilogue", None)
        if isinstance(self.problem.operation, Copy) and not self.problem.operation.epilogue.has_stages:
            epilogue = None  # any dtype is copied
        self._finish = Finisher(epilogue, self.problem, device) if epilogue else lambda value, residual: value

    def bind(self, inputs: Sequence[torch.Tensor], output: torch.Tensor, scratch: torch.Tensor | None) -> list[Launch]:
        pairs = zip(inputs, self.problem.inputs, strict=True)
        shaped = [x.view(1 if operand.shared else len(x), *operand.shape) for x, operand in pairs]

        def launch() -> None:
            result = self._finish(self._accumulate(*shaped), shaped[-1])
            output.view(result.shape).copy_(result)

        return [launch]


def evaluate(problem: Problem, constants: Sequence[np.ndarray]) -> np.ndarray:
    """One sample, on the CPU."""
    cpu, kernel = torch.device("cpu"), ReferenceKernel(problem, "constant")
    output = torch.empty((1, *problem.output.shape), dtype=torch_dtype(problem.output.dtype), device=cpu)
    kernel.load(cpu)
    (launch,) = kernel.bind([upload(constant[None], cpu) for constant in constants], output, None)
    launch()
    return output[0].numpy()
