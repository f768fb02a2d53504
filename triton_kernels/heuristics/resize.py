"""Bilinear resizing."""

import math
from typing import Any

import numpy as np

from tflite_gpu_ops.backends.spec import Call, Input, KernelSpec, LaunchSpec, Target, ceil_div
from tflite_gpu_ops.ir.meanings import Bilinear
from tflite_gpu_ops.ir.operations import Problem


def bilinear_recipe(op: Bilinear, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    x = problem.inputs[0]
    group = math.gcd(x.shape[3], 8, 16 // x.dtype.itemsize)
    only = resize_pass("resize", op, problem, problem.output.size // group, {"group": group})
    return KernelSpec("resize_bilinear", f"four neighbours of {group} channels a lane", [only]) if only else None


def resize_pass(source: str, op: Bilinear, problem: Problem, lanes: int, more: dict[str, Any]) -> LaunchSpec | None:
    """`lanes` is for one sample. There is no kernel for sums of 64 bits."""
    (rows, downs, columns, acrosses), x = op.tables, problem.inputs[0]
    if downs.dtype == np.int64:
        return None
    kind, block = np.int32 if op.fraction_bits else np.float32, 256
    sides = (rows, downs), (columns, acrosses)
    tables = np.hstack([np.vstack([at.astype(np.int32), weights.astype(kind).view(np.int32)]) for at, weights in sides])
    (images, height, width, channels), out_height, out_width = x.shape, rows.shape[1], columns.shape[1]
    constants = {"height": height, "width": width, "channels": channels, "pixels": images * out_height * out_width}
    constants |= {"out_height": out_height, "out_width": out_width, "is_float": x.dtype.kind == "f", "block": block}
    constants |= {"fraction_bits": op.fraction_bits, "half": 2**op.fraction_bits // 2, "ties_away": op.ties_away}
    constants |= {"lerps": op.lerps}
    arguments = Input(0), Call.OUTPUT, tables.T, Call.SAMPLES
    return LaunchSpec(source, arguments, constants | more, lambda samples: ceil_div(samples * lanes, block))
