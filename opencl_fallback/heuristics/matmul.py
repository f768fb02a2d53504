"""A product of two stacks of strided matrices."""

import math

import numpy as np

from tflite_gpu_ops.backends.spec import Input, ceil_div
from tflite_gpu_ops.ir.dtypes import is_floating
from tflite_gpu_ops.ir.indexing import merged_axes
from tflite_gpu_ops.ir.operations import MatMul, Problem

from ..spec import ClKernelSpec, ClLaunchSpec, ClTarget, PerSample, epilogue_code, reading, threads, type_name


def matmul_spec(op: MatMul, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec | None:
    left, right = problem.inputs[:2]
    if not is_floating(left.dtype) and left.dtype.itemsize > 1:
        return None
    layouts, matrices = (op.left, op.right, op.result), math.prod(op.stack)
    samples = 2, *(0 if x.shared else x.size for x in (left, right, problem.output))
    stack = merged_axes([samples, *zip(op.stack, *(layout.strides[:-2] for layout in layouts), strict=True)])
    code = epilogue_code(problem, op.epilogue, accumulator_bound=min(255 * 255 * op.depth, 2**31))
    numbers = [number for layout in layouts for number in (layout.offset, *layout.strides[-2:])]
    sizes = len(stack), PerSample(matrices), op.rows, op.depth, op.columns
    only = ClLaunchSpec(
        (*code.sources, "matmul"),
        reading(left.dtype) | code.macros | {"right_type": type_name(right.dtype)},
        (Input(0), Input(1), *code.arguments, np.array(stack, np.int32), *sizes, *numbers, *op.zero_points),
        threads(matrices * ceil_div(op.rows, 4) * ceil_div(op.columns, 4)),
    )
    return ClKernelSpec("matmul", "a thread for each block of 4x4", [only])
