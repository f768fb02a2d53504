"""For each operation: which kernels run, with what tiles, and how constants are packed. These import no Triton."""

from collections.abc import Callable
from typing import Any

from tflite_gpu_ops import operations
from tflite_gpu_ops.recipe import Recipe, Target

from . import concat, convolution, fully_connected, simple, softmax

RECIPES: dict[type, Callable[[Any, operations.Problem, int, Target], Recipe | None]] = {
    operations.Convolution: convolution.convolution_recipe,
    operations.DynamicConvolution: convolution.convolution_recipe,
    operations.FcFcAdd: fully_connected.fc_fc_add_recipe,
    operations.QuantizedGemm: fully_connected.quantized_gemm_recipe,
    operations.Pool: simple.pool_recipe,
    operations.Reduce: simple.reduce_recipe,
    operations.Softmax: softmax.softmax_recipe,
    operations.Elementwise: simple.elementwise_recipe,
    operations.Copy: simple.copy_recipe,
    operations.Concat: concat.concat_recipe,
}
