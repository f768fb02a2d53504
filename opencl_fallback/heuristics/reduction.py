"""Pooling and softmax."""

from dataclasses import astuple
from typing import Any

import numpy as np

from tflite_gpu_ops.backends.spec import Input
from tflite_gpu_ops.ir.dtypes import is_floating
from tflite_gpu_ops.ir.operations import Pool, Problem, Softmax
from tflite_gpu_ops.quantization.softmax import NEWTON_INTERCEPT, NEWTON_SLOPE
from tflite_gpu_ops.selectors import softmax_work_group
from tflite_gpu_ops.selectors.weights import slices

from ..spec import ClKernelSpec, ClLaunchSpec, ClTarget, Local, PerSample, epilogue_code, reading, threads


def pool_spec(op: Pool, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec | None:
    window, dtype = op.window, problem.inputs[0].dtype
    if op.average and not is_floating(dtype) and window.taps * 256**dtype.itemsize >= 2**31:
        return None
    code = epilogue_code(problem, op.epilogue, is_aligned=window.channels % 4 == 0)
    only = ClLaunchSpec(
        (*code.sources, "pool"),
        reading(dtype) | code.macros | {"averages": op.average, "drops_nan": op.drops_nan},
        (Input(0), *code.arguments, *astuple(window)[1:], PerSample(window.images)),
        threads(window.places * slices(window.channels)),
    )
    return ClKernelSpec("pool", "a thread for each slice of the result", [only])


def softmax_spec(op: Softmax, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec:
    rows, code = problem.output.size // op.width, epilogue_code(problem, op.epilogue)
    is_cooperative, exponentials = target.rules.softmax_is_cooperative(op, problem), op.exponentials
    macros: dict[str, Any] = {
        "cooperative": is_cooperative,
        "newton_intercept": NEWTON_INTERCEPT,
        "newton_slope": NEWTON_SLOPE,
    }
    if op.sums_in_order:
        macros |= {"in_float32": True, "adds_half": op.epilogue.dtype.kind == "u"}
    elif exponentials is not None:
        macros |= {"in_fixed_point": True, "output_bits": 8 * op.epilogue.dtype.itemsize}
        exponentials = exponentials.astype(np.int32)
    sources, macros = (*code.sources, "softmax"), reading(problem.inputs[0].dtype) | code.macros | macros
    numbers = PerSample(rows), op.width, op.inner, float(op.beta), float(op.out_scale)
    arguments = Input(0), exponentials, *code.arguments, *numbers, Local(8)
    if not is_cooperative:
        return ClKernelSpec(
            "softmax_per_pixel", "a thread for each row", [ClLaunchSpec(sources, macros, arguments, threads(rows))]
        )
    work_group = softmax_work_group(target.rules.gpu, channels=op.width)
    only = ClLaunchSpec(sources, macros, arguments, lambda samples, _: samples * rows, work_group)
    return ClKernelSpec("softmax_cooperative", f"a work group of {work_group[0]} for each row", [only])
