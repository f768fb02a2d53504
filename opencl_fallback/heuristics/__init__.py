"""For each operation: which kernels run, in what work groups, and where their weights live."""

from collections.abc import Callable
from typing import Any

from tflite_gpu_ops.backends.spec import has_served_types
from tflite_gpu_ops.ir import operations
from tflite_gpu_ops.ir.expansion import expanded

from ..rounding_mode import can_compute
from ..spec import ClKernelSpec, ClTarget
from . import convolution, fully_connected, fused, matmul, movement, reduction

_MakeRecipe = Callable[[Any, operations.Problem, int, ClTarget], ClKernelSpec | None]

_LIBRARY: dict[type, _MakeRecipe] = {
    operations.Convolution: convolution.convolution_recipe,
    operations.DynamicConvolution: convolution.convolution_recipe,
    operations.MatMul: matmul.matmul_recipe,
    operations.FcFcAdd: fully_connected.fc_fc_add_recipe,
    operations.QuantizedGemm: fully_connected.quantized_gemm_recipe,
    operations.Pool: reduction.pool_recipe,
    operations.Softmax: reduction.softmax_recipe,
}


def recipe_for(problem: operations.Problem, batch: int, target: ClTarget) -> ClKernelSpec | None:
    op = problem.operation
    if problem.slots:
        return None
    if isinstance(op, operations.Concat):
        return movement.concat_recipe(op, problem, batch, target)
    if isinstance(op, operations.Move):
        return movement.move_recipe(op, problem, batch, target)
    tail = op.epilogue.tail if isinstance(op, operations.Library) else None
    if tail is not None and not can_compute(target.capacity, [tail]):
        return None
    make = _LIBRARY.get(type(op)) if has_served_types(problem) else None
    if make and (spec := make(op, problem, batch, target)):
        return spec
    expression = expanded(problem)
    return (
        fused.fused_recipe(expression, problem, batch, target)
        if expression and can_compute(target.capacity, expression.stores)
        else None
    )
