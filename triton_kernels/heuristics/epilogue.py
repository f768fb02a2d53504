"""The launch of a library kernel, which ends in an epilogue."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from tflite_gpu_ops.backends.packing import PackedEpilogue
from tflite_gpu_ops.backends.printer import grid_of
from tflite_gpu_ops.backends.spec import Argument, Call, Input, LaunchSpec
from tflite_gpu_ops.ir.expr import walk
from tflite_gpu_ops.ir.operations import Problem

from ..printer import Tile, TritonPrinter


def epilogue_launch(
    problem: Problem,
    source: str,
    constants: dict[str, Any],
    epilogue: PackedEpilogue,
    blocks: Callable[[int], int],
    warps: int = 4,
    stages: int = 3,
    *,
    x: Argument = Input(0),
    y: Argument = Call.OUTPUT,
    more: tuple[Argument, ...] = (),
) -> LaunchSpec:
    """The kernel takes (x, other, y, words, samples, *more). `other` is the residual, and what the tail needs."""
    other: list[Argument] = [Input(-1)]
    constants = asdict(epilogue.form) | epilogue.float_bounds | constants | {"has_tail": epilogue.tail is not None}
    if epilogue.tail is not None:
        printer = TritonPrinter(grid_of([epilogue.tail], problem), Tile(1), other)
        constants["tail"] = printer.tail()
        constants["tail_multiplies"] = any(x.op == "multiply" and x.is_float for x in walk([epilogue.tail]))
        other = printer.arguments
    arguments = x, tuple(other), y, epilogue.words if epilogue.reads_words else None, Call.SAMPLES, *more
    return LaunchSpec(source, arguments, constants, blocks, warps, stages)
