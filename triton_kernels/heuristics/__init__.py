"""For each operation: which kernels run, with what tiles, and how constants are packed. These import no Triton."""

from collections.abc import Callable
from typing import Any

from tflite_gpu_ops.backends.spec import KernelSpec, Target, has_served_types
from tflite_gpu_ops.ir import meanings, operations

from . import (
    arithmetic,
    concat,
    convolution,
    elementwise,
    fully_connected,
    gather,
    move,
    pool,
    reduce,
    resize,
    search,
    softmax,
)

_MakeRecipe = Callable[[Any, operations.Problem, int, Target], KernelSpec | None]

# These see to their own dtypes.
_FOR_ANY_TYPE: dict[type, _MakeRecipe] = {
    meanings.Padding: move.move_recipe,
    meanings.Selection: move.move_recipe,
    meanings.Bilinear: resize.bilinear_recipe,
    meanings.Gather: gather.gather_recipe,
    meanings.AnyOutside: gather.any_outside_recipe,
    meanings.ArgExtreme: search.arg_extreme_recipe,
}
_FOR_32_BITS: dict[type, _MakeRecipe] = {
    operations.Convolution: convolution.convolution_recipe,
    operations.DynamicConvolution: convolution.convolution_recipe,
    operations.FcFcAdd: fully_connected.fc_fc_add_recipe,
    operations.QuantizedGemm: fully_connected.quantized_gemm_recipe,
    operations.Pool: pool.pool_recipe,
    operations.Reduce: reduce.reduce_recipe,
    operations.Softmax: softmax.softmax_recipe,
    operations.Elementwise: elementwise.elementwise_recipe,
    operations.Copy: elementwise.copy_recipe,
    operations.Concat: concat.concat_recipe,
    meanings.Arithmetic: arithmetic.arithmetic_recipe,
    meanings.Cast: arithmetic.cast_recipe,
    meanings.Lookup: arithmetic.lookup_recipe,
    meanings.Detection: search.detection_recipe,
}
_WRITE_SLOTS = "arithmetic", "convolution.matrix", "depthwise", "elementwise", "move", "pool", "resize"


def recipe_for(problem: operations.Problem, batch: int, target: Target) -> KernelSpec | None:
    op = problem.operation.meaning if isinstance(problem.operation, operations.Formula) else problem.operation
    make = _FOR_32_BITS.get(type(op)) if has_served_types(problem) else None
    if isinstance(op, operations.Copy) and not op.epilogue.has_stages and (problem.slot or not make):
        make = move.move_recipe
    if problem.output.dtype.kind == "c" or (problem.slot and isinstance(op, operations.DynamicConvolution)):
        return None
    make = make or _FOR_ANY_TYPE.get(type(op))
    spec = make(op, problem, batch, target) if make else None
    return None if spec and problem.slot and any(x.source not in _WRITE_SLOTS for x in spec.passes) else spec
