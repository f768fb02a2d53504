"""Triton kernels for every operation, on NVIDIA and AMD GPUs."""

from tflite_gpu_ops.backends.compiled import CompiledKernel
from tflite_gpu_ops.backends.spec import Target, fits_32_bits
from tflite_gpu_ops.ir.operations import Problem

from .compiler import CubinFunction, JitFunction
from .heuristics import recipe_for


def select(target: Target, problem: Problem, batch: int) -> CompiledKernel | None:
    spec = recipe_for(problem, batch, target) if target.has_wide_indices or fits_32_bits(problem) else None
    make_function = CubinFunction if target.vendor == "nvidia" else JitFunction
    return CompiledKernel("triton", problem, spec, target, make_function) if spec else None
