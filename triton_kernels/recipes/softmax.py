"""Chooses a softmax kernel by the length and the number of the rows."""

import math
from dataclasses import asdict, dataclass

import numpy as np

from tflite_gpu_ops.arithmetic.packing import pack_epilogue
from tflite_gpu_ops.operations import Problem, Softmax
from tflite_gpu_ops.recipe import Call, Input, Pass, Recipe, Scratch, Target, ceil_div, finishing_pass, power_of_two

_MAX_SHORT_WIDTH = 256


@dataclass(frozen=True)
class SoftmaxTiling:
    block_rows: int
    block: int
    warps: int
    pieces: int = 1  # blocks of a row that a program holds
    parts: int = 0  # programs that share a row, in two passes


def softmax_recipe(op: Softmax, problem: Problem, batch: int, target: Target) -> Recipe:
    if op.exponentials is not None:
        return _quantized_recipe(op, op.exponentials, problem, batch)
    outer = problem.output.size // (op.width * op.inner)
    tiling = _tiling(op, problem, batch * outer, target)
    width_unit, inner_unit = math.gcd(op.width, 16), math.gcd(op.inner, 16)
    shared = (outer, op.width // width_unit, op.inner // inner_unit), abs(op.beta) / math.log(2)
    constants = asdict(tiling) | {"width_unit": width_unit, "inner_unit": inner_unit}
    constants |= {"is_strided": op.inner > 1, "negates": op.beta < 0, "parts": None}

    def blocks(samples: int) -> int:
        rows = samples * outer
        strips = rows * ceil_div(op.inner, tiling.block_rows) if op.inner > 1 else ceil_div(rows, tiling.block_rows)
        return strips * (tiling.parts or 1)

    epilogue = pack_epilogue(op.epilogue)
    if not tiling.parts:
        name = "strided" if op.inner > 1 else "cooperative" if tiling.block_rows == 1 else "short_rows"
        only = finishing_pass("softmax.whole", constants, epilogue, blocks, tiling.warps, more=shared)
        return Recipe(f"softmax_{name}", f"whole rows in registers, {tiling.block_rows} a program", [only])
    summaries = Scratch(2 * outer * op.inner * tiling.parts, np.dtype(np.float32))
    first = Pass(
        "softmax.summarize", (Input(0), summaries, Call.SAMPLES, *shared, tiling.parts), constants, blocks, tiling.warps
    )
    constants = constants | {"block_parts": power_of_two(tiling.parts)}
    more = *shared, tiling.parts, summaries
    second = finishing_pass("softmax.normalize", constants, epilogue, blocks, tiling.warps, more=more)
    return Recipe("softmax_split", f"two passes, with {tiling.parts} programs a row", [first, second])


def _tiling(op: Softmax, problem: Problem, outer: int, target: Target) -> SoftmaxTiling:
    width = power_of_two(op.width)
    if op.inner > 1:
        rows = min(power_of_two(op.inner), max(16, 4096 // width), 256)
        if rows * width <= 16384:
            return SoftmaxTiling(rows, width, min(max(rows * width // 1024, 1), 16))
        return SoftmaxTiling(rows, 4096 // rows, 4, parts=min(ceil_div(op.width * rows, 4096), 64))
    is_cooperative = target.rules.are_binding and target.rules.softmax_is_cooperative(op, problem)
    if width <= _MAX_SHORT_WIDTH and not is_cooperative:
        block = min(width, 8 if width <= 32 else 32)
        pieces = ceil_div(op.width, block)
        return SoftmaxTiling(1024 // width, block, 4, pieces)
    if width > 32768 or (width > 8192 and outer < target.processors // 4):
        return SoftmaxTiling(1, 4096, 4, parts=min(ceil_div(op.width, 4096), 256))
    return SoftmaxTiling(1, width, min(max(width // 512, 1), 16))


def _quantized_recipe(op: Softmax, exponentials: np.ndarray, problem: Problem, batch: int) -> Recipe:
    rows, block = problem.output.size // op.width, min(power_of_two(op.width), 1024)
    block_rows = min(1024 // block, power_of_two(batch * rows))
    constants = {"rows": rows, "width": op.width, "output_bits": 8 * op.epilogue.dtype.itemsize}
    only = finishing_pass(
        "quantized_softmax",
        constants | {"block": block, "block_rows": block_rows},
        pack_epilogue(op.epilogue),
        lambda samples: ceil_div(samples * rows, block_rows),
        more=(exponentials.astype(np.int32),),
    )
    return Recipe("quantized_softmax", f"whole rows, {block_rows} a program", [only])
