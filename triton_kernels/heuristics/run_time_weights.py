"""8-bit convolutions whose weights are tensors of the run, and the same for all samples."""

import math
from dataclasses import replace

from tflite_gpu_ops.backends.packing import pack_epilogue
from tflite_gpu_ops.backends.spec import Input, KernelSpec, Target, ceil_div, power_of_two
from tflite_gpu_ops.ir.operations import HWIO, OHWI, DynamicConvolution, Problem

from .epilogue import epilogue_launch
from .tiling import MAX_EXACT_DEPTH
from .weights import float_weights

_KERNEL_FIELDS = "kernel_height", "kernel_width", "stride_y", "stride_x", "dilation_y", "dilation_x"
_SIZE_FIELDS = "images", "height", "width", "out_height", "out_width", "pad_top", "pad_left"
_LEAST_ROW_LENGTH = 2048  # of the epilogue. It is part of the code, so most layers get this one


def takes_run_time_weights(op: DynamicConvolution, problem: Problem) -> bool:
    x, weights, *rest = problem.inputs
    are_bytes = all(each.dtype.kind in "iu" and each.dtype.itemsize == 1 for each in (x, weights))
    are_shared = weights.shared and op.has_bias and rest[0].shared
    return are_bytes and are_shared and not x.shared and math.prod(op.weight_shape[1:]) <= MAX_EXACT_DEPTH


def run_time_weights_spec(op: DynamicConvolution, problem: Problem, target: Target) -> KernelSpec:
    window, groups = op.window, op.groups
    depth, columns = window.channels // groups, window.out_channels // groups
    constants = {name: getattr(window, name) for name in _KERNEL_FIELDS}
    counts: tuple[int, ...] | int
    if op.is_depthwise:
        name, layout, unit = "depthwise", HWIO, _unit(groups)
        block_rows, block_columns = 64, 32
        constants |= {"multiplier": columns, "column_unit": unit}
        counts, chunks = groups // unit, ceil_div(window.out_channels, block_columns)
    else:
        name, layout = "matrix", OHWI
        block_rows, block_columns = (128, 64) if target.has_matrix_cores else (32, 32)
        constants |= {
            "depth_unit": _unit(depth),
            "column_unit": _unit(columns),
            "block_depth": 32,
            "is_pointwise": window.is_pointwise,
            "has_weight_zero_point": op.weight_zero_point != 128 * (problem.inputs[1].dtype.kind == "u"),
        }
        counts = groups, depth // _unit(depth), columns // _unit(columns)
        chunks = groups * ceil_div(columns, block_columns)
    weights, conversion = float_weights(op, problem, layout)
    row_length = max(power_of_two(window.out_channels + block_columns), _LEAST_ROW_LENGTH)
    sizes = tuple(getattr(window, name) for name in _SIZE_FIELDS)
    last = epilogue_launch(
        problem,
        f"run_time_weights.{name}",
        constants | {"block_rows": block_rows, "block_columns": block_columns},
        replace(pack_epilogue(op.epilogue, row_length), reads_words=True),
        lambda samples: ceil_div(samples * window.places, block_rows) * chunks,
        stages=2,
        more=(weights, Input(2), (op.zero_point, op.weight_zero_point), sizes, counts),
    )
    return KernelSpec(f"run_time_{name}", "weights are read as they lie, with no packing", [*conversion, last])


def _unit(channels: int) -> int:
    return 8 if channels % 8 == 0 else 1
