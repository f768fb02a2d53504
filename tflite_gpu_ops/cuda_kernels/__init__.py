"""Hand-written kernels for 8-bit convolutions on NVIDIA GPUs, sm_80 and later. CuPy compiles them."""

from ..operations import Convolution, Problem
from ..pipeline import Pipeline
from ..recipe import Target, fits_32_bits
from .compiler import CudaFunction
from .convolution import convolution_recipe
from .depthwise import depthwise_recipe
from .weights import weight_offset


def select(target: Target, problem: Problem, batch: int) -> Pipeline | None:
    op = problem.operation
    if not isinstance(op, Convolution) or not fits_32_bits(problem):
        return None
    dtypes = problem.inputs[0].dtype, op.epilogue.dtype, problem.output.dtype
    if any(dtype.itemsize != 1 for dtype in dtypes) or weight_offset(op) is None:
        return None
    recipe = convolution_recipe(op, batch, target) if op.groups == 1 else depthwise_recipe(op, batch, target)
    return Pipeline("cuda", problem, recipe, target, CudaFunction) if recipe else None
