"""Tiles a product of two stacks of strided matrices."""

import math
from dataclasses import asdict

from tflite_gpu_ops.backends.packing import pack_epilogue
from tflite_gpu_ops.backends.spec import Input, KernelSpec, Target, ceil_div
from tflite_gpu_ops.ir.dtypes import is_floating
from tflite_gpu_ops.ir.indexing import merged_axes
from tflite_gpu_ops.ir.operations import MatMul, Problem

from .epilogue import epilogue_launch
from .tiling import MAX_EXACT_DEPTH, Product, choose_tiling


def matmul_spec(op: MatMul, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    left, right = problem.inputs[:2]
    is_float = is_floating(left.dtype)
    if not is_float and not (left.dtype == right.dtype == "int8" and op.depth <= MAX_EXACT_DEPTH):
        return None
    matrices = math.prod(op.stack)
    product = Product(op.rows, op.columns, op.depth, left.dtype.itemsize, batch * matrices, converts=not is_float)
    tiling = choose_tiling(product, target)
    strips, chunks = ceil_div(op.rows, tiling.block_rows), ceil_div(op.columns, tiling.block_columns)
    layouts = {"left": op.left, "right": op.right, "result": op.result}
    samples = 2, *(0 if x.shared else x.size for x in (left, right, problem.output))
    stack = zip(op.stack, *(layout.strides[:-2] for layout in layouts.values()), strict=True)
    constants = asdict(tiling) | {name: (layout.offset, *layout.strides[-2:]) for name, layout in layouts.items()}
    constants |= {"rows": op.rows, "depth": op.depth, "columns": op.columns, "strips": strips, "chunks": chunks}
    constants |= {"stack": merged_axes([samples, *stack]), "sums_floats": is_float}
    only = epilogue_launch(
        problem,
        "matmul",
        constants,
        pack_epilogue(op.epilogue, accumulator_bound=min(255 * 255 * op.depth, 2**31)),
        lambda samples: samples * matrices * strips * chunks,
        tiling.warps,
        tiling.stages,
        more=(Input(1), op.zero_points),
    )
    return KernelSpec("matmul", f"{matrices} matrix products in {tiling}", [only])
