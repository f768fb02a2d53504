"""Triton kernels for every operation, on NVIDIA and AMD GPUs."""

from tflite_gpu_ops.operations import Problem
from tflite_gpu_ops.pipeline import Pipeline
from tflite_gpu_ops.recipe import Target, fits_32_bits, has_served_types

from .compiler import CubinFunction, JitFunction
from .recipes import RECIPES


def select(target: Target, problem: Problem, batch: int) -> Pipeline | None:
    if type(problem.operation) not in RECIPES or not (target.has_wide_indices or fits_32_bits(problem)):
        return None
    if not has_served_types(problem):
        return None
    recipe = RECIPES[type(problem.operation)](problem.operation, problem, batch, target)
    make_function = CubinFunction if target.vendor == "nvidia" else JitFunction
    return Pipeline("triton", problem, recipe, target, make_function) if recipe else None
