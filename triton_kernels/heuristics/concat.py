"""Concatenation along any axis is rows joined side by side. TFLite's variants differ in the unit and the period."""

import math
from dataclasses import asdict, dataclass

from tflite_gpu_ops.backends.spec import Call, Input, KernelSpec, LaunchSpec, Target, ceil_div
from tflite_gpu_ops.ir.operations import Concat, Problem
from tflite_gpu_ops.selectors import ConcatVariant

# Addresses travel as kernel arguments, never in a table, so a captured graph needs nothing from the host.
_INPUTS_PER_PASS = 16


@dataclass(frozen=True)
class ConcatTiling:
    block: int
    repeats: int
    warps: int = 4


def concat_spec(op: Concat, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    if any(operand.shared for operand in problem.inputs):
        return None
    rows = math.prod(problem.output.shape[: op.axis])
    unit = math.gcd(16, *(operand.nbytes // rows for operand in problem.inputs))
    widths = [operand.nbytes // rows // unit for operand in problem.inputs]
    launches, start = [], 0
    for first in range(0, len(widths), _INPUTS_PER_PASS):
        some = tuple(widths[first : first + _INPUTS_PER_PASS])
        tiling = _tiling(batch * rows, sum(some), unit, target)
        launches.append(_launch(first, some, rows, start, problem.output.nbytes // rows // unit, unit, tiling))
        start += sum(some)
    variant = target.rules.concat(op, problem)
    name = "concat_any_axis" if variant == ConcatVariant.UNSUPPORTED else f"concat_{variant}"
    return KernelSpec(name, f"copies in units of {unit} bytes", launches)


def _launch(
    first: int, widths: tuple[int, ...], rows: int, start: int, total: int, unit: int, tiling: ConcatTiling
) -> LaunchSpec:
    joined = sum(widths)
    period = 1 if joined >= 16 * tiling.block else tiling.block // math.gcd(joined, tiling.block)
    inputs = tuple(Input(first + index) for index in range(len(widths)))
    return LaunchSpec(
        "concat",
        (inputs, widths, Call.OUTPUT, Call.SAMPLES, (rows, period, joined, start, total)),
        asdict(tiling) | {"unit": unit},
        lambda samples: _blocks(samples * rows, joined, period, tiling),
        tiling.warps,
    )


def _blocks(rows: int, joined: int, period: int, tiling: ConcatTiling) -> int:
    return ceil_div(rows, period * tiling.repeats) * ceil_div(min(rows, period) * joined, tiling.block)


def _tiling(rows: int, joined: int, unit: int, target: Target) -> ConcatTiling:
    repeats = 2 if unit >= 8 else 8
    has_rows = rows >= (1 if joined >= 4096 else 256) * repeats
    if has_rows and rows * joined >= 256 * repeats * target.processors:
        return ConcatTiling(256, repeats)
    return ConcatTiling(256 if unit >= 8 else 1024, 1)
