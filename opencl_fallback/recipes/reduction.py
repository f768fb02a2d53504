"""Pooling, sums and softmax."""

import math
from dataclasses import astuple
from typing import Any

import numpy as np

from tflite_gpu_ops.arithmetic.softmax import NEWTON_INTERCEPT, NEWTON_SLOPE
from tflite_gpu_ops.axes import reduction_axes
from tflite_gpu_ops.operations import Pool, Problem, Reduce, Softmax
from tflite_gpu_ops.recipe import Input, power_of_two
from tflite_gpu_ops.selectors import softmax_work_group
from tflite_gpu_ops.selectors.weights import slices

from ..passes import Local, Pass, PerSample, Recipe, Target, ending_of, reading, threads
from .elementwise import axis_table


def pool_recipe(op: Pool, problem: Problem, batch: int, target: Target) -> Recipe | None:
    window, dtype = op.window, problem.inputs[0].dtype
    if op.average and dtype.kind != "f" and window.taps * 256**dtype.itemsize >= 2**31:
        return None
    ending = ending_of(problem, op.epilogue, is_aligned=window.channels % 4 == 0)
    only = Pass(
        (*ending.sources, "pool"),
        reading(dtype) | ending.macros | {"averages": op.average},
        (Input(0), *ending.arguments, *astuple(window)[1:], PerSample(window.images)),
        threads(window.places * slices(window.channels)),
    )
    return Recipe("pool", "a thread for each slice of the result", [only])


def reduce_recipe(op: Reduce, problem: Problem, batch: int, target: Target) -> Recipe:
    (kept, summed), outputs = reduction_axes(op), math.prod(op.shape) // op.count
    ending = ending_of(problem, op.epilogue, reach=2**16 * op.count)
    # The work group is long on the side that is contiguous.
    sharers = min(power_of_two(op.count // 8 + 1), 8 if kept[0][1] == 1 else 64)
    axes = axis_table(kept), len(kept), axis_table(summed), len(summed)
    only = Pass(
        (*ending.sources, "reduce"),
        reading(problem.inputs[0].dtype) | ending.macros,
        (Input(0), *ending.arguments, *axes, PerSample(outputs), op.count, Local(4)),
        threads(outputs),
        (32 if kept[0][1] == 1 else 64 // sharers, sharers, 1),
    )
    return Recipe("reduce", f"sums of {op.count} values, each shared by {sharers} threads", [only])


def softmax_recipe(op: Softmax, problem: Problem, batch: int, target: Target) -> Recipe:
    rows, ending = problem.output.size // op.width, ending_of(problem, op.epilogue)
    is_cooperative, exponentials = target.rules.softmax_is_cooperative(op, problem), op.exponentials
    macros: dict[str, Any] = {
        "cooperative": is_cooperative,
        "newton_intercept": NEWTON_INTERCEPT,
        "newton_slope": NEWTON_SLOPE,
    }
    if exponentials is not None and exponentials.dtype.kind == "f":
        macros |= {"in_float32": True, "adds_half": op.epilogue.dtype.kind == "u"}
    elif exponentials is not None:
        macros |= {"in_fixed_point": True, "output_bits": 8 * op.epilogue.dtype.itemsize}
        exponentials = exponentials.astype(np.int32)
    sources, macros = (*ending.sources, "softmax"), reading(problem.inputs[0].dtype) | ending.macros | macros
    numbers = PerSample(rows), op.width, op.inner, float(op.beta), float(op.out_scale)
    arguments = Input(0), exponentials, *ending.arguments, *numbers, Local(8)
    if not is_cooperative:
        return Recipe("softmax_per_pixel", "a thread for each row", [Pass(sources, macros, arguments, threads(rows))])
    work_group = softmax_work_group(target.rules.gpu, channels=op.width)
    only = Pass(sources, macros, arguments, lambda samples, _: samples * rows, work_group)
    return Recipe("softmax_cooperative", f"a work group of {work_group[0]} for each row", [only])
