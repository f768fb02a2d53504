"""Steps that take indices."""

import math

from tflite_gpu_ops.backends.spec import Call, Input, KernelSpec, LaunchSpec, Target, ceil_div, power_of_two
from tflite_gpu_ops.ir.meanings import AnyOutside, Gather
from tflite_gpu_ops.ir.operations import Problem

_BLOCK = 256


def gather_recipe(op: Gather, problem: Problem, batch: int, target: Target) -> KernelSpec:
    (x, indices), count = problem.inputs, math.prod(op.sizes)
    picks, row_bytes = indices.size // len(op.sizes), x.nbytes // (op.outer * count)
    unit = 1 if row_bytes % 4 else 4
    constants = {"sizes": op.sizes, "count": count, "picks": picks, "outer": op.outer, "block": _BLOCK, "unit": unit}
    constants |= {"width": row_bytes // unit, "index_step": picks * (not indices.shared)}
    constants |= {"outer_step": op.outer * (not x.shared)}
    arguments, units = (Input(0), Input(1), Call.OUTPUT, Call.SAMPLES), problem.output.nbytes // unit
    only = LaunchSpec("gather", arguments, constants, lambda samples: ceil_div(samples * units, _BLOCK))
    return KernelSpec("gather", f"copies in units of {unit} bytes", [only])


def any_outside_recipe(op: AnyOutside, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    if problem.inputs[0].shared or not (picks := problem.inputs[0].size // len(op.sizes)):
        return None
    block = min(power_of_two(picks), 1024)
    constants = {"sizes": op.sizes, "count": math.prod(op.sizes), "picks": picks, "block": block}
    only = LaunchSpec(
        "gather.any_outside", (Input(0), Call.OUTPUT), constants, lambda samples: samples, ceil_div(block, 256)
    )
    return KernelSpec("check_indices", "a program for each sample", [only])
