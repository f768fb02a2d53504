"""Work groups for the kernels that are printed from expressions."""

import math
from typing import Any

import numpy as np

from tflite_gpu_ops.backends.printer import grid_of, has_rows_inside
from tflite_gpu_ops.backends.spec import Scratch, power_of_two
from tflite_gpu_ops.backends.staging import staged
from tflite_gpu_ops.ir.indexing import axes_in, size_of
from tflite_gpu_ops.ir.operations import Fused, Problem
from tflite_gpu_ops.ir.regions import Stores, reduced_axes

from ..printer import CPrinter
from ..spec import ClKernelSpec, ClLaunchSpec, ClTarget, Local, Memory, PerSample, threads

_LONG_ROW = 2048


def fused_spec(op: Fused, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec:
    columns = size_of(reduced_axes(op.stores))
    rows = batch * size_of(axes_in(op.stores)) // columns
    is_scarce = columns >= _LONG_ROW and rows < 64 * target.rules.gpu.compute_units
    stages = staged(op.stores, math.isqrt(columns), has_rows_inside(op.stores)) if is_scarce else [op.stores]
    scratches: dict[Scratch, Memory] = {}
    why = (
        "a generated kernel, with a thread for each value"
        if columns == 1
        else f"generated, for rows of {columns} values"
    )
    return ClKernelSpec(op.name, why, [_launch(stores, problem, scratches) for stores in stages])


def _launch(stores: Stores, problem: Problem, scratches: dict[Scratch, Memory]) -> ClLaunchSpec:
    grid = grid_of(stores, problem, reduced_axes(stores))
    printer = CPrinter(grid)
    source = printer.kernel()
    tensors: list[Any] = []
    for memory in printer.memories:
        if isinstance(part := memory.source, Scratch):
            tensors.append(scratches.setdefault(part, Memory(part.size * part.dtype.itemsize, per_sample=True)))
        else:
            tensors.append(memory.argument)
    # The work group is long on the side that is contiguous.
    is_across = has_rows_inside(stores)
    sharers = min(power_of_two(grid.columns // 8 + 1), 8 if is_across else 64)
    work_group = 32 if is_across else 64 // sharers, sharers, 1
    arguments = *tensors, np.array([*printer.words, 0], np.int32), PerSample(grid.rows), Local(8)
    return ClLaunchSpec(("exact", source), {}, arguments, threads(grid.rows), work_group)
