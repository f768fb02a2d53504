"""The epilogue in plain torch: its stages and its tail, through the evaluator."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import astuple

import numpy as np
import torch

from ...ir.epilogue import ACCUMULATOR, Epilogue, accumulator
from ...ir.indexing import indices, load_all
from ...ir.operations import Problem, accumulator_dtype
from ...ir.stages import apply_epilogue
from ...tensors import torch_dtype, upload
from .evaluator import Evaluator

Finish = Callable[[torch.Tensor, Sequence[torch.Tensor]], torch.Tensor]


def finisher(epilogue: Epilogue, problem: Problem, device: torch.device) -> Finish:
    """It takes the accumulators, whose channels are last and which it overwrites, and the step's inputs."""
    arrays = epilogue.bias, epilogue.zero_point, *(astuple(epilogue.rounding) if epilogue.rounding else ())
    channels = max(np.size(array) for array in arrays if array is not None)
    shape, last = (problem.output.size // channels, channels), len(problem.inputs) - 1
    residual = load_all(last, problem.inputs[last].dtype, shape) if epilogue.residual else None
    value = apply_epilogue(accumulator(accumulator_dtype(problem), shape), epilogue, indices(shape)[1], residual)
    constant = functools.partial(upload, device=device)
    stages = [Evaluator([each], constant, spare=[ACCUMULATOR]) for each in (value, epilogue.tail) if each is not None]

    dtype = torch_dtype(accumulator_dtype(problem))

    def finish(total: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        total = total.to(dtype)
        for stage in stages:
            (total,) = stage({**dict(enumerate(inputs)), ACCUMULATOR: total.contiguous()})
        return total.reshape(-1, problem.output.size)

    return finish
