"""Chooses a softmax kernel by the length and the number of the rows."""

import math
from dataclasses import asdict, dataclass

import numpy as np

from tflite_gpu_ops.backends.packing import pack_epilogue
from tflite_gpu_ops.backends.spec import (
    Call,
    Input,
    KernelSpec,
    LaunchSpec,
    Scratch,
    Target,
    ceil_div,
    power_of_two,
)
from tflite_gpu_ops.ir.operations import Problem, Softmax

from .epilogue import epilogue_launch
from .flat import flat_tiling

_MAX_SHORT_WIDTH = 256


@dataclass(frozen=True)
class SoftmaxTiling:
    block_rows: int
    block: int
    warps: int
    pieces: int = 1  # blocks of a row that a program holds
    parts: int = 0  # programs that share a row, in two launches


def softmax_spec(op: Softmax, problem: Problem, batch: int, target: Target) -> KernelSpec:
    if op.exponentials is not None:
        return (_float32_spec if op.sums_in_order else _quantized_spec)(op, op.exponentials, problem, batch, target)
    outer = problem.output.size // (op.width * op.inner)
    tiling = _tiling(op, problem, batch * outer, target)
    width_unit, inner_unit = math.gcd(op.width, 16), math.gcd(op.inner, 16)
    shared = (outer, op.width // width_unit, op.inner // inner_unit), abs(op.beta) / math.log(2)
    constants = asdict(tiling) | {"width_unit": width_unit, "inner_unit": inner_unit}
    constants |= {"is_strided": op.inner > 1, "negates": op.beta < 0, "parts": None}
    constants["has_ends"] = _has_ends(op, tiling)

    def blocks(samples: int) -> int:
        rows = samples * outer
        strips = rows * ceil_div(op.inner, tiling.block_rows) if op.inner > 1 else ceil_div(rows, tiling.block_rows)
        return strips * (tiling.parts or 1)

    epilogue = pack_epilogue(op.epilogue)
    if not tiling.parts:
        name = "strided" if op.inner > 1 else "cooperative" if tiling.block_rows == 1 else "short_rows"
        only = epilogue_launch(problem, "softmax.whole", constants, epilogue, blocks, tiling.warps, more=shared)
        return KernelSpec(f"softmax_{name}", f"whole rows in registers, {tiling.block_rows} a program", [only])
    summaries = Scratch(2 * outer * op.inner * tiling.parts, np.dtype(np.float32))
    first = LaunchSpec(
        "softmax.summarize", (Input(0), summaries, Call.SAMPLES, *shared, tiling.parts), constants, blocks, tiling.warps
    )
    constants = constants | {"block_parts": power_of_two(tiling.parts)}
    more = *shared, tiling.parts, summaries
    second = epilogue_launch(problem, "softmax.normalize", constants, epilogue, blocks, tiling.warps, more=more)
    return KernelSpec("softmax_split", f"two launches, with {tiling.parts} programs a row", [first, second])


def _tiling(op: Softmax, problem: Problem, outer: int, target: Target) -> SoftmaxTiling:
    width = power_of_two(op.width)
    if op.inner > 1:
        return _strided_tiling(op, width)
    is_cooperative = target.rules.are_binding and target.rules.softmax_is_cooperative(op, problem)
    if width <= _MAX_SHORT_WIDTH and not is_cooperative:  # few lanes share a row, so its sums take few shuffles
        block = min(width, 4 if width <= 32 else 16 if width == 64 else 32)
        rows = 1024 // width if width <= 4 else 32 if width <= 32 or op.width % 8 == 0 else 256 // block
        return SoftmaxTiling(rows, block, 4, ceil_div(op.width, block))
    if width > 32768 or (width > 8192 and outer < target.processors // 4):
        block = 1024 if outer * op.width < 4096 * target.processors else 4096
        return SoftmaxTiling(1, block, 4, parts=min(ceil_div(op.width, block), 256))
    warps = max(width // 1024, min(width // 128, 8) if outer <= target.processors else min(width // 512, 2), 1)
    return SoftmaxTiling(1, width, min(warps, 16) if target.vendor == "amd" else warps)


def _has_ends(op: Softmax, tiling: SoftmaxTiling) -> bool:
    """Whether rows start off a vector's boundary, and are long enough to be worth splitting into a body and ends."""
    return op.inner == 1 and op.width % 8 != 0 and tiling.block >= 512 and op.width >= 16


def _strided_tiling(op: Softmax, width: int) -> SoftmaxTiling:
    if width <= 32 and op.inner >= 64:
        return SoftmaxTiling(128, 1, 2, pieces=op.width)
    rows = min(power_of_two(op.inner), max(16, 4096 // width), 256)
    if rows * width <= 16384:
        return SoftmaxTiling(rows, width, max(min(rows * width // 1024, 8), 1))
    return SoftmaxTiling(rows, 4096 // rows, 4, parts=min(ceil_div(op.width * rows, 4096), 64))


def _quantized_spec(op: Softmax, exponentials: np.ndarray, problem: Problem, batch: int, target: Target) -> KernelSpec:
    rows, block = problem.output.size // op.width, min(power_of_two(op.width), 1024)
    cells, warps = flat_tiling(batch * rows * block, 1, 1024, target, 4096)
    block_rows = min(cells // block, power_of_two(batch * rows))
    constants = {"rows": rows, "width": op.width, "output_bits": 8 * op.epilogue.dtype.itemsize}
    only = epilogue_launch(
        problem,
        "quantized_softmax.in_fixed_point",
        constants | {"block": block, "block_rows": block_rows},
        pack_epilogue(op.epilogue),
        lambda samples: ceil_div(samples * rows, block_rows),
        warps,
        more=(exponentials.astype(np.int32),),
    )
    return KernelSpec("quantized_softmax", f"whole rows, {block_rows} a program", [only])


def _float32_spec(op: Softmax, exponentials: np.ndarray, problem: Problem, batch: int, target: Target) -> KernelSpec:
    rows, block = problem.output.size // op.width, min(power_of_two(op.width), 256)
    block_rows = max(min(1024 // block, power_of_two(batch * rows // 128 + 1)), 1)
    constants = {"rows": rows, "width": op.width, "adds_half": op.epilogue.dtype.kind == "u"}
    only = epilogue_launch(
        problem,
        "quantized_softmax.in_float32",
        constants | {"block": block, "block_rows": block_rows},
        pack_epilogue(op.epilogue),
        lambda samples: ceil_div(samples * rows, block_rows),
        more=(exponentials, op.out_scale),
    )
    return KernelSpec("quantized_softmax", f"sums in float32 from left to right, {block_rows} rows a program", [only])
