"""Steps that only move bytes, whatever their type."""

import numpy as np

from tflite_gpu_ops.backends.moves import NAMES, move_of
from tflite_gpu_ops.backends.spec import Call, Input, KernelSpec, LaunchSpec, Target, ceil_div, slot_constants
from tflite_gpu_ops.ir.operations import Move, Problem


def move_spec(op: Move, problem: Problem, batch: int, target: Target) -> KernelSpec:
    move, axes, lists = move_of(op, problem), [], [np.zeros(0)]
    for size, stride, before, extent, places in move.axes:
        axes.append((size, stride // move.unit, before, extent, -1 if places is None else sum(map(len, lists))))
        lists += [] if places is None else [places]
    units, block = problem.output.nbytes // move.unit, 256 if move.unit >= 8 else 1024
    constants = {"axes": tuple(axes), "unit": move.unit, "units": units, "fill": tuple(move.fill[:2].tolist())}
    constants |= {"start": move.start // move.unit, "sample_step": move.sample_step // move.unit, "block": block}
    slot = {name: n * problem.output.dtype.itemsize // move.unit for name, n in slot_constants(problem.slot).items()}
    table = np.concatenate(lists).astype(np.int32) if lists[1:] else None
    arguments = Input(0), Call.OUTPUT, table, Call.SAMPLES
    only = LaunchSpec("move", arguments, constants | slot, lambda samples: ceil_div(samples * units, block))
    return KernelSpec(NAMES[type(op)], f"copies in units of {move.unit} bytes", [only])
