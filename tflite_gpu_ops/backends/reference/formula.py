"""Runs a function of one sample over a batch."""

from collections.abc import Callable

import torch

from ...errors import ModelError
from ...ir.meanings import Arithmetic
from ...ir.operations import Formula, Operand, Problem
from ...tensors import torch_dtype


def batched(op: Formula, problem: Problem) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Shared inputs come with no sample axis."""
    return torch.vmap(_of_one_sample(op, problem), tuple(None if operand.shared else 0 for operand in problem.inputs))


def formula(op: Formula, problem: Problem, device: torch.device) -> Callable[..., torch.Tensor]:
    one, many = _of_one_sample(op, problem), batched(op, problem)

    def each(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        samples = [one(*(x[index % len(x)] for x in inputs)) for index in range(max(map(len, inputs)))]
        return tuple(torch.stack(results) for results in zip(*samples, strict=True))

    def together(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        try:
            if all(len(x) == 1 for x in inputs):
                return tuple(result[None] for result in one(*(x[0] for x in inputs)))
            return many(*(x[0] if operand.shared else x for x, operand in zip(inputs, problem.inputs, strict=True)))
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (IndexError, RuntimeError, ValueError) as error:
            raise ModelError(f"{op.name.upper()} cannot run on its tensors: {error}") from error

    def accumulate(*inputs: torch.Tensor) -> torch.Tensor:
        results = (each if op.is_foreign else together)(*inputs)
        return torch.cat(list(map(_as_bytes, results)), 1) if op.parts else results[0]

    return accumulate


def _of_one_sample(op: Formula, problem: Problem) -> Callable[..., tuple[torch.Tensor, ...]]:
    def one(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if isinstance(op.meaning, Arithmetic):  # stored as float16, a tensor is still computed on in float32
            inputs = tuple(x.float() if x.dtype == torch.float16 else x for x in inputs)
        results = op.function(*inputs) if op.parts else [op.function(*inputs)]
        return tuple(_fitted(result, part) for result, part in zip(results, op.parts or [problem.output], strict=True))

    return one


def _fitted(result: torch.Tensor, part: Operand) -> torch.Tensor:
    result = result.to(torch_dtype(part.dtype))
    return result.reshape(part.shape) if result.numel() == part.size else result.expand(part.shape)


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(len(x), x[0].numel()).copy_(x.reshape(len(x), x[0].numel())).view(torch.uint8)
