"""Triton kernels for every operation, on NVIDIA and AMD GPUs."""

from tflite_gpu_ops.arithmetic.sums import StagedSum
from tflite_gpu_ops.operations import Concat, Problem
from tflite_gpu_ops.pipeline import Pipeline
from tflite_gpu_ops.recipe import Target, fits_32_bits

from .compiler import CubinFunction, JitFunction
from .recipes import RECIPES


def select(target: Target, problem: Problem, batch: int) -> Pipeline | None:
    if type(problem.operation) not in RECIPES or not (target.has_wide_indices or fits_32_bits(problem)):
        return None
    if not _has_served_types(problem):
        return None
    recipe = RECIPES[type(problem.operation)](problem.operation, problem, batch, target)
    make_function = CubinFunction if target.vendor == "nvidia" else JitFunction
    return Pipeline("triton", problem, recipe, target, make_function) if recipe else None


def _has_served_types(problem: Problem) -> bool:
    """Kernels compute in 32 bits, and the tables of a sum are for bytes."""
    dtypes = [operand.dtype for operand in (*problem.inputs, problem.output)]
    if isinstance(problem.operation, Concat):
        return dtypes[0].kind in "fiu"
    total = getattr(getattr(problem.operation, "epilogue", None), "residual", None)
    if isinstance(total, StagedSum) and total.first.size > 256:
        return False
    return all((dtype.kind in "fi" and dtype.itemsize <= 4) or dtype == "uint8" for dtype in dtypes)
