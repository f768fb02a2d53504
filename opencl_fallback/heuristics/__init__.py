"""For each operation: which kernels run, in what work groups, and where their weights live."""

from collections.abc import Callable
from typing import Any

from tflite_gpu_ops.backends.spec import has_served_types
from tflite_gpu_ops.ir import meanings, operations

from ..spec import ClKernelSpec, ClTarget
from . import convolution, elementwise, fully_connected, movement, reduction, resize

_MakeRecipe = Callable[[Any, operations.Problem, int, ClTarget], ClKernelSpec | None]

_MOVING_BYTES: dict[type, _MakeRecipe] = {
    operations.Concat: movement.concat_recipe,
    operations.Copy: movement.move_recipe,
    meanings.Padding: movement.move_recipe,
    meanings.Selection: movement.move_recipe,
}
_COMPUTING: dict[type, _MakeRecipe] = {
    operations.Convolution: convolution.convolution_recipe,
    operations.DynamicConvolution: convolution.convolution_recipe,
    operations.FcFcAdd: fully_connected.fc_fc_add_recipe,
    operations.QuantizedGemm: fully_connected.quantized_gemm_recipe,
    operations.Pool: reduction.pool_recipe,
    operations.Reduce: reduction.reduce_recipe,
    operations.Softmax: reduction.softmax_recipe,
    operations.Elementwise: elementwise.elementwise_recipe,
    operations.Copy: elementwise.copy_recipe,
    meanings.Arithmetic: elementwise.arithmetic_recipe,
    meanings.Lookup: elementwise.lookup_recipe,
    meanings.Bilinear: resize.bilinear_recipe,
}


def recipe_for(problem: operations.Problem, batch: int, target: ClTarget) -> ClKernelSpec | None:
    op = problem.operation.meaning if isinstance(problem.operation, operations.Formula) else problem.operation
    has_stages = isinstance(op, operations.Copy) and op.epilogue.has_stages
    make = None if has_stages else _MOVING_BYTES.get(type(op))
    # A resize's other inputs are its tables, which its meaning has too.
    if make is None and (isinstance(op, meanings.Bilinear) or has_served_types(problem)):
        make = _COMPUTING.get(type(op))
    return make(op, problem, batch, target) if make and not problem.slot else None
