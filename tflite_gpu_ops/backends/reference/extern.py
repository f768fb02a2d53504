"""Runs a function of one sample over a batch."""

from collections.abc import Callable, Sequence

import torch

from ...errors import ModelError
from ...ir.operations import Extern, Operand, Problem
from ...tensors import torch_dtype

Function = Callable[..., Sequence[torch.Tensor]]


def batched(op: Extern, problem: Problem) -> Function:
    """Shared inputs come with no sample axis."""
    return torch.vmap(_of_one_sample(op, problem), tuple(None if operand.shared else 0 for operand in problem.inputs))


def extern(op: Extern, problem: Problem) -> Function:
    one, many = _of_one_sample(op, problem), batched(op, problem)

    def each(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        samples = [one(*(x[index % len(x)] for x in inputs)) for index in range(max(map(len, inputs)))]
        return [torch.stack(results) for results in zip(*samples, strict=True)]

    def together(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        try:
            if all(len(x) == 1 for x in inputs):
                return [result[None] for result in one(*(x[0] for x in inputs))]
            return many(*(x[0] if operand.shared else x for x, operand in zip(inputs, problem.inputs, strict=True)))
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (IndexError, RuntimeError, ValueError) as error:
            raise ModelError(f"{op.name.upper()} cannot run on its tensors: {error}") from error

    return each if op.is_foreign else together


def _of_one_sample(op: Extern, problem: Problem) -> Function:
    return lambda *inputs: [_fitted(*pair) for pair in zip(op.function(*inputs), problem.outputs, strict=True)]


def _fitted(result: torch.Tensor, output: Operand) -> torch.Tensor:
    result = result.to(torch_dtype(output.dtype))
    return result.reshape(output.shape) if result.numel() == output.size else result.expand(output.shape)
