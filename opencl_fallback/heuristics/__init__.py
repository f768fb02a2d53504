"""For each operation: which kernels run, in what work groups, and where their weights live."""

from collections.abc import Callable
from typing import Any

from tflite_gpu_ops.backends.spec import has_served_types
from tflite_gpu_ops.ir import operations
from tflite_gpu_ops.ir.expansion import expanded, few_row_product

from ..rounding_mode import can_compute
from ..spec import ClKernelSpec, ClTarget
from . import block, convolution, fully_connected, fused, loop, matmul, movement, reduction

_MakeSpec = Callable[[Any, operations.Problem, int, ClTarget], ClKernelSpec | None]

_LIBRARY: dict[type, _MakeSpec] = {
    operations.Convolution: convolution.convolution_spec,
    operations.DynamicConvolution: convolution.convolution_spec,
    operations.InvertedResidual: block.block_spec,
    operations.MatMul: matmul.matmul_spec,
    operations.FcFcAdd: fully_connected.fc_fc_add_spec,
    operations.QuantizedGemm: fully_connected.quantized_gemm_spec,
    operations.Pool: reduction.pool_spec,
    operations.Softmax: reduction.softmax_spec,
}


def kernel_spec(problem: operations.Problem, batch: int, target: ClTarget) -> ClKernelSpec | None:
    op = problem.operation
    if problem.slots:
        return None
    if isinstance(op, operations.Concat):
        return movement.concat_spec(op, problem, batch, target)
    if isinstance(op, operations.Loop):
        return loop.loop_spec(op, problem, batch, target)
    if isinstance(op, operations.Move):
        return movement.move_spec(op, problem, batch, target)
    tail = op.epilogue.tail if isinstance(op, operations.Library) else None
    if tail is not None and not can_compute(target.capacity, [tail]):
        return None
    if (product := few_row_product(problem, batch)) and can_compute(target.capacity, product.stores):
        return fused.fused_spec(product, problem, batch, target)
    make = _LIBRARY.get(type(op)) if has_served_types(problem) else None
    if make and (spec := make(op, problem, batch, target)):
        return spec
    expression = expanded(problem)
    return (
        fused.fused_spec(expression, problem, batch, target)
        if expression and can_compute(target.capacity, expression.stores)
        else None
    )
