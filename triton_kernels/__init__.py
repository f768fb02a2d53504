"""Triton kernels for every operation, on NVIDIA and AMD GPUs."""

from tflite_gpu_ops.operations import Problem
from tflite_gpu_ops.pipeline import Pipeline
from tflite_gpu_ops.recipe import Target, fits_32_bits

from .compiler import CubinFunction, JitFunction
from .recipes import recipe_for


def select(target: Target, problem: Problem, batch: int) -> Pipeline | None:
    recipe = recipe_for(problem, batch, target) if target.has_wide_indices or fits_32_bits(problem) else None
    make_function = CubinFunction if target.vendor == "nvidia" else JitFunction
    return Pipeline("triton", problem, recipe, target, make_function) if recipe else None
