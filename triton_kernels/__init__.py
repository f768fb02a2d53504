"""Triton kernels for every operation, on NVIDIA and AMD GPUs."""

from collections.abc import Callable
from typing import Any

from tflite_gpu_ops.backend import Kernel
from tflite_gpu_ops.operations import Convolution, Elementwise, Pool, Problem, Reduce, Softmax
from tflite_gpu_ops.recipe import Recipe, Target, fits_32_bits

from .compiler import CubinKernel, JitKernel
from .convolutions import convolution_recipe
from .recipes import elementwise_recipe, pool_recipe, reduce_recipe, softmax_recipe

_RECIPES: dict[type, Callable[[Any, Problem, int, Target], Recipe | None]] = {
    Convolution: convolution_recipe,
    Pool: pool_recipe,
    Reduce: reduce_recipe,
    Softmax: softmax_recipe,
    Elementwise: elementwise_recipe,
}


def select(target: Target, problem: Problem, batch: int) -> Kernel | None:
    recipe_for = _RECIPES.get(type(problem.operation))
    if not recipe_for or not fits_32_bits(problem):
        return None
    recipe = recipe_for(problem.operation, problem, batch, target)
    return (CubinKernel if target.vendor == "nvidia" else JitKernel)(problem, recipe, target) if recipe else None
