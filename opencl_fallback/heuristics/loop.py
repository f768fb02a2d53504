"""The work group that takes a sample through a loop."""

from typing import Any

import numpy as np

from tflite_gpu_ops.backends.loops import schedule_of
from tflite_gpu_ops.backends.spec import Scratch, power_of_two
from tflite_gpu_ops.ir.operations import Loop, Problem

from ..loop_printer import CLoopPrinter
from ..rounding_mode import can_compute
from ..spec import ClKernelSpec, ClLaunchSpec, ClTarget, Memory

_MOST_TENSORS = 60  # of 16 bytes, in the 1 KB of arguments that every device takes
_MOST_THREADS = 256


def loop_spec(op: Loop, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec | None:
    schedule = schedule_of(op, problem)
    if schedule is None or not all(can_compute(target.capacity, stage.grid.roots) for stage in schedule.stages):
        return None
    printer = CLoopPrinter(schedule)
    source = printer.loop(op.turns)
    if len(printer.memories) > _MOST_TENSORS:
        return None
    tensors: list[Any] = [
        Memory(x.source.size * x.dtype.itemsize, per_sample=True) if isinstance(x.source, Scratch) else x.argument
        for x in printer.memories
    ]
    threads = min(power_of_two(max(stage.grid.rows for stage in schedule.body)), _MOST_THREADS)
    arguments = *tensors, np.array(printer.words, np.int32)
    launch = ClLaunchSpec(("exact", source), {}, arguments, lambda samples, _: samples, (threads, 1, 1))
    return ClKernelSpec(
        op.name, f"generated, with a work group for each sample and {len(schedule.body)} stages", [launch]
    )
