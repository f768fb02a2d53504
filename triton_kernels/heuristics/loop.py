"""Tiles the stages of a loop for the one block that runs a sample."""

import functools

from tflite_gpu_ops.backends.loops import schedule_of
from tflite_gpu_ops.backends.printer import Grid
from tflite_gpu_ops.backends.spec import KernelSpec, LaunchSpec, Target, power_of_two
from tflite_gpu_ops.ir.operations import Loop, Problem
from tflite_gpu_ops.ir.regions import bytes_of_a_cell, cost_of

from ..loop_printer import LoopPrinter
from ..printer import Tile

_MOST_ARGUMENTS = 480  # of 8 bytes, in the 4 KB that a launch can pass
_BYTES_FOR_A_LANE = 256
_MOST_CELLS_FOR_A_LANE = 128
_MOST_WARPS = 8


def loop_spec(op: Loop, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    if (schedule := schedule_of(op, problem)) is None:
        return None
    cells = max(power_of_two(stage.grid.rows) * power_of_two(stage.grid.columns) for stage in schedule.body)
    warps = _warps(cells, batch, target)
    printer = LoopPrinter(functools.partial(_tile, warps))
    source = printer.kernel(schedule, op.turns)
    if len(printer.arguments) > _MOST_ARGUMENTS:
        return None
    # With one stage in flight, Triton moves no load into an earlier turn.
    launch = LaunchSpec(source, (tuple(printer.arguments),), {}, lambda samples: samples, warps, stages=1)
    turns = "until its condition fails" if op.has_condition else f"{op.turns} times"
    why = f"a generated kernel, in which a block takes a sample through {len(schedule.body)} stages {turns}"
    return KernelSpec(op.name, why, [launch])


def _warps(cells: int, batch: int, target: Target) -> int:
    """A few samples want short turns. Many want few idle lanes, which the small stages leave."""
    warps = min(max(cells // 1024, 1), _MOST_WARPS)
    return warps if batch <= target.processors else min(warps, max(cells // 8192, 4))


def _tile(warps: int, grid: Grid) -> Tile:
    """A stage's tiles wait for their loads one after the other, so they are as large as the registers allow."""
    is_cheap = cost_of(grid.roots) <= 48
    if grid.columns == 1:
        for_a_lane = 4 if is_cheap else 1
    else:
        for_a_lane = min(_BYTES_FOR_A_LANE // bytes_of_a_cell(grid.roots), _MOST_CELLS_FOR_A_LANE if is_cheap else 32)
    cells = 32 * warps * for_a_lane
    columns = min(power_of_two(grid.columns), cells)
    return Tile(min(power_of_two(grid.rows), cells // columns), columns, warps=warps)
