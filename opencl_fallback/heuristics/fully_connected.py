"""FC+FC+add and the quantized GEMM."""

import numpy as np

from tflite_gpu_ops import selectors
from tflite_gpu_ops.backends.spec import Call, Input, ceil_div
from tflite_gpu_ops.ir.operations import FcFcAdd, Problem, QuantizedGemm, Window
from tflite_gpu_ops.selectors.weights import slices

from ..spec import (
    ClKernelSpec,
    ClLaunchSpec,
    ClTarget,
    EpilogueCode,
    Local,
    Memory,
    Texture,
    epilogue_code,
    reading,
    type_name,
)
from . import weights as packing
from .generic import ProductOperands, generic_launches, with_run_time_bytes


def fc_fc_add_spec(op: FcFcAdd, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec:
    matrices = [packing.matrix_weights(problem, position) for position in (2, 3)]
    width, depths, is_quantized = matrices[0].outputs, [x.inputs for x in matrices], matrices[0].dtype.kind == "i"
    storage = selectors.fc_fc_add_weight_storage(target.rules.gpu, quantized=is_quantized)
    if 4 * slices(max(depths)) > target.capacity.image_size[0] or slices(width) > target.capacity.image_size[1]:
        storage = selectors.WeightStorage.BUFFER
    in_texture = storage == selectors.WeightStorage.TEXTURE
    dtype = matrices[0].dtype if is_quantized else packing.stored_floats(matrices[0].dtype)
    packed, conversions = zip(*(_packed(matrix, dtype, in_texture) for matrix in matrices), strict=True)

    biases = [Input(position) if position < len(problem.inputs) else None for position in (4, 5)]
    code, rows = epilogue_code(problem, op.epilogue, is_aligned=width % 4 == 0), problem.output.size // width
    macros = {"in_texture": in_texture, "is_quantized": is_quantized, "weight_type": type_name(dtype)}
    macros["keeps_finite"] = op.keeps_finite
    macros["x_aligned"] = depths[0] % 4 == depths[1] % 4 == 0
    numbers = len(problem.inputs) - 4, width, *depths, *map(float, op.scales), *op.zero_points
    work_group = selectors.fc_fc_add_work_group(target.rules.gpu)
    last = ClLaunchSpec(
        (*code.sources, "fc_fc_add"),
        reading(problem.inputs[0].dtype) | code.macros | macros,
        (Input(0), Input(1), *packed, *biases, *code.arguments, *numbers, Local(16 * (1 + op.keeps_finite))),
        lambda samples, granted: samples * rows * ceil_div(slices(width), granted[0]),
        work_group,
    )
    why = f"work group {work_group[0]}x{work_group[1]}, weights in {storage} storage"
    return ClKernelSpec("fc_fc_add", why, [*conversions, last])


def _packed(weights: packing.Weights, dtype: np.dtype, in_texture: bool) -> tuple[Memory | Texture, ClLaunchSpec]:
    outputs, inputs = (slices(weights.outputs), packing.OUTPUT_SLICE), (slices(weights.inputs), packing.INPUT_SLICE)
    if not in_texture:
        return packing.packed_buffer(weights, dtype, packing.NEXT_OUTPUT, ((4, packing.NEXT_INPUT), outputs, inputs))
    texture, axes = Texture(4 * inputs[0], outputs[0], dtype), ((4, packing.NEXT_INPUT), inputs, outputs)
    return texture, packing.converter_launch(weights, texture, dtype, packing.NEXT_OUTPUT, axes)


def quantized_gemm_spec(op: QuantizedGemm, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec:
    weights, vectors = packing.matrix_weights(problem, 1), map(Input, range(2, len(problem.inputs)))
    window = Window(1, 1, 1, weights.inputs, 1, 1, weights.outputs)
    bias = (next(vectors), np.dtype(np.int32)) if op.has_bias else (None, None)
    product = ProductOperands(window, Input(0), problem.inputs[0].dtype, weights, *bias)
    tensors = [next(vectors) if number is None else None for number in (op.multiplier, op.shift)]
    macros = {"has_multipliers": op.multiplier is None, "has_shifts": op.shift is None}
    code = EpilogueCode(
        ("gemmlowp",),
        macros | {"y_type": type_name(problem.output.dtype), "y_aligned": weights.outputs % 4 == 0},
        (Call.OUTPUT, *tensors, op.multiplier or 0, op.shift or 0, op.out_zero_point, *op.clamp),
    )
    product = with_run_time_bytes(product, op.zero_point, op.weight_zero_point)
    launches, why = generic_launches(product, code, batch, target)
    return ClKernelSpec("quantized_gemm", why, launches)
