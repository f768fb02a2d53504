"""Steps that only move bytes, whatever their type: concatenation, strided copies, padding and takes."""

import math

import numpy as np

from tflite_gpu_ops.backends.moves import MAX_UNIT, NAMES, move_of
from tflite_gpu_ops.backends.spec import Call, Input
from tflite_gpu_ops.ir.operations import Concat, Move, Problem
from tflite_gpu_ops.selectors import ConcatVariant

from ..spec import Argument, ClKernelSpec, ClLaunchSpec, ClTarget, PerSample, threads

_INPUTS_PER_PASS = 8
_MAX_WALKED_BYTES = 4096


def concat_spec(op: Concat, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec:
    variant, rows = target.rules.concat(op, problem), math.prod(problem.output.shape[: op.axis])
    widths, out_width = [operand.nbytes // rows for operand in problem.inputs], problem.output.nbytes // rows
    # One thread is too few for a very long row.
    walks = variant == ConcatVariant.ANY_CHANNELS and out_width <= _MAX_WALKED_BYTES
    macros = {variant.value: True} if walks or variant == ConcatVariant.ALIGNED_CHANNELS else {}
    unit, launches = MAX_UNIT if walks else math.gcd(MAX_UNIT, *widths), []
    start = 0
    for first in range(0, len(widths), _INPUTS_PER_PASS):
        parts: list[Argument] = []
        for position in range(first, first + _INPUTS_PER_PASS):
            operand = problem.inputs[position] if position < len(widths) else None
            parts += (
                (Input(position), widths[position], operand.nbytes * (not operand.shared)) if operand else (None, 0, 0)
            )
        span = sum(widths[first : first + _INPUTS_PER_PASS])
        arguments = *parts, Call.OUTPUT, PerSample(1), rows, out_width, start, span, unit
        launches.append(ClLaunchSpec(("concat",), macros, arguments, threads(rows if walks else rows * span // unit)))
        start += span
    name = "concat_any_axis" if variant == ConcatVariant.UNSUPPORTED else f"concat_{variant}"
    return ClKernelSpec(name, "a thread for each pixel" if walks else f"a thread for every {unit} bytes", launches)


def move_spec(op: Move, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec:
    axes, unit, start, sample_step, fill = move_of(op, problem)
    lists: list[np.ndarray] = []
    numbers: list[int] = []
    for axis in axes:
        numbers += [*axis[:4], 0 if axis.places is None else len(fill) + 5 * len(axes) + sum(map(len, lists))]
        lists += [] if axis.places is None else [axis.places]
    table, units = np.concatenate([fill, numbers, *lists]).astype(np.int32), problem.output.nbytes // unit
    arguments = Input(0), Call.OUTPUT, table, len(axes), PerSample(units), unit, start, sample_step
    return ClKernelSpec(
        NAMES[type(op)], f"a thread for every {unit} bytes", [ClLaunchSpec(("copy",), {}, arguments, threads(units))]
    )
