"""Tiles FC+FC+add and the quantized GEMM."""

from dataclasses import asdict, replace

import numpy as np

from tflite_gpu_ops.backends.packing import pack_epilogue
from tflite_gpu_ops.backends.spec import (
    Call,
    Input,
    KernelSpec,
    LaunchSpec,
    Scratch,
    Target,
    ceil_div,
    power_of_two,
    round_up,
)
from tflite_gpu_ops.ir.operations import FcFcAdd, Problem, QuantizedGemm

from . import tiling as tilings
from .epilogue import epilogue_launch
from .fused import summing_launch
from .tiling import MatrixTiling, Product

_INT32 = np.dtype(np.int32)
_CACHE_BYTES = 40 * 2**20


def fc_fc_add_spec(op: FcFcAdd, problem: Problem, batch: int, target: Target) -> KernelSpec:
    columns, depths = problem.inputs[2].shape[0], tuple(operand.shape[1] for operand in problem.inputs[2:4])
    rows, is_quantized = problem.output.size // columns, problem.inputs[2].dtype.kind == "i"
    product = Product(batch * rows, columns, max(depths), problem.inputs[0].dtype.itemsize)
    tiling = _fc_tiling(product, is_quantized, target)
    biases = tuple(map(Input, range(4, len(problem.inputs))))
    # Recurrent cells call this again and again. If both matrices do not fit the cache, one should stay in it.
    overflows_cache = problem.inputs[2].nbytes + problem.inputs[3].nbytes > _CACHE_BYTES
    constants = {"rows": rows, "columns": columns, "depths": depths, "is_quantized": is_quantized}
    constants |= {"keeps_finite": op.keeps_finite}
    only = epilogue_launch(
        problem,
        "fc_fc_add",
        asdict(tiling) | constants | {"evictions": ("", "evict_first" * overflows_cache)},
        pack_epilogue(op.epilogue),
        lambda samples: ceil_div(samples * rows, tiling.block_rows) * ceil_div(columns, tiling.block_columns),
        tiling.warps,
        tiling.stages,
        x=(Input(0), Input(1)),
        more=((Input(2), Input(3)), biases, op.scales, op.zero_points),
    )
    if tiling.block_rows == 1:
        return KernelSpec(
            "fc_fc_add_vector", f"matrix-vector products, {tiling.block_columns} outputs a program", [only]
        )
    return KernelSpec("fc_fc_add_matrix", f"two matrix products into one sum, in {tiling}", [only])


def _fc_tiling(product: Product, is_quantized: bool, target: Target) -> MatrixTiling:
    if product.rows > (4 if product.columns * product.depth <= 2**22 else 2):
        return tilings.choose_tiling(replace(product, converts=is_quantized), target)
    if product.depth > 1024:
        return MatrixTiling(1, 4, 1024, 2 if is_quantized else 8, stages=1)
    return MatrixTiling(1, 4 if is_quantized else 2, power_of_two(product.depth), stages=1)


def quantized_gemm_spec(op: QuantizedGemm, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    """With bytes x and w as int8, and their zero points moved alike, the sum is Σxw - zw·Σx - zx·Σw + depth·zx·zw."""
    columns, depth = problem.inputs[1].shape
    if depth > tilings.MAX_EXACT_DEPTH:
        return None
    tiling = tilings.choose_tiling(Product(batch, columns, depth, 1), target)
    x_flip, weight_flip = (128 * (operand.dtype.kind == "u") for operand in problem.inputs[:2])
    x_zero, weight_zero = op.zero_point - x_flip, op.weight_zero_point - weight_flip
    # The sums are of the stored bytes. And each step past the depth multiplies two zero bytes, which uint8 moves too.
    offset = depth * (x_zero * weight_zero + x_flip * weight_zero + weight_flip * x_zero)
    offset -= (round_up(depth, tiling.block_depth) - depth) * x_flip * weight_flip

    row_sums = Scratch(1, _INT32) if weight_zero else None
    column_sums = Scratch(columns, _INT32, shared=True) if x_zero else None
    launches = []
    if row_sums:
        launches.append(summing_launch(problem, 0, row_sums, batch, target))
    if column_sums:
        launches.append(summing_launch(problem, 1, column_sums, 1, target).for_samples(1))

    vectors, chunks = map(Input, range(2, len(problem.inputs))), ceil_div(columns, tiling.block_columns)
    bias = next(vectors) if op.has_bias else None
    multiplier, shift = (next(vectors) if number is None else number for number in (op.multiplier, op.shift))
    numbers = -weight_zero, -x_zero, (offset + 2**31) % 2**32 - 2**31, op.out_zero_point, *op.clamp
    constants = {
        "columns": columns,
        "depth": depth,
        "chunks": chunks,
        "has_multipliers": op.multiplier is None,
        "has_shifts": op.shift is None,
        "tries_short_form": op.multiplier is None or op.shift is None or (op.multiplier >= 0 and -31 <= op.shift < 0),
    }
    last = LaunchSpec(
        "quantized_gemm",
        (Input(0), Input(1), Call.OUTPUT, Call.SAMPLES, bias, row_sums, column_sums, multiplier, shift, numbers),
        asdict(tiling) | constants,
        lambda samples: ceil_div(samples, tiling.block_rows) * chunks,
        tiling.warps,
        tiling.stages,
    )
    return KernelSpec("quantized_gemm", f"an 8-bit matrix product in {tiling}", [*launches, last])
