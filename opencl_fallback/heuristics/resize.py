"""Bilinear resizing."""

import numpy as np

from tflite_gpu_ops.backends.spec import Call, Input
from tflite_gpu_ops.ir.meanings import Bilinear
from tflite_gpu_ops.ir.operations import Problem
from tflite_gpu_ops.selectors.weights import slices

from ..spec import ClKernelSpec, ClLaunchSpec, ClTarget, PerSample, reading, threads


def bilinear_recipe(op: Bilinear, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec:
    (images, height, width, channels), (out_height, out_width) = problem.inputs[0].shape, problem.output.shape[1:3]
    macros = {"blends_floats": op.fraction_bits == 0, "fraction_bits": op.fraction_bits, "ties_away": op.ties_away}
    tables = [table.astype(np.float32 if table.dtype.kind == "f" else np.int32) for table in op.tables]
    only = ClLaunchSpec(
        ("resize",),
        reading(problem.inputs[0].dtype) | macros | {"lerps": op.lerps, "x_aligned": channels % 4 == 0},
        (Input(0), Call.OUTPUT, *tables, PerSample(images), height, width, channels, out_height, out_width),
        threads(images * out_height * out_width * slices(channels)),
    )
    return ClKernelSpec("resize_bilinear", "a thread for each slice of the result", [only])
