"""Tiles attention, and prints the functions that its kernels call."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tflite_gpu_ops.backends.printer import tile_grid
from tflite_gpu_ops.backends.spec import (
    Argument,
    Call,
    KernelSpec,
    LaunchSpec,
    Scratch,
    Target,
    ceil_div,
    power_of_two,
    round_up,
)
from tflite_gpu_ops.ir.expr import FLOAT32, Expr, walk
from tflite_gpu_ops.ir.operations import Attention, Problem

from ..printer import Extremes, TilePrinter

_MOST_DEPTH = 256  # so that a float32 sum of products of bytes is exact, and a block of keys fits shared memory
_MOST_KEYS = 2**14  # of integers, for the same exactness
_MOST_PARTS = 16
_MOST_HELD_KEYS = 288  # whose logits fit the registers
_TERM_OFFSET = 2**11 - 2**31  # of a fixed-point exponential: the half that rounds it for the sum, kept within int32


@dataclass(frozen=True)
class AttentionTiling:
    block_rows: int
    block_keys: int
    holds: bool = False  # all keys and values stay on the chip, and so do a block's logits
    turns: int = 1  # blocks of rows that such a program takes
    warps: int = 4
    stages: int = 2
    registers: int | None = None
    splits_floats: bool = False  # into bfloat16 planes
    parts: int = 1  # programs that share the keys


def attention_spec(
    op: Attention, problem: Problem, batch: int, target: Target, extremes: Extremes | None = None
) -> KernelSpec | None:
    if not (target.has_matrix_cores and _is_served(op)):
        return None
    matrices, rows, depth, keys, columns = op.axes.sizes
    tiling, softmax = choose_tiling(op, batch, target), op.softmax
    strips = ceil_div(rows, tiling.block_rows * tiling.turns)
    functions, arguments = _functions(op, problem)
    sums_in_order = softmax.sums_in_order
    padded_rows = round_up(rows, tiling.block_rows)
    constants = asdict(tiling) | functions
    constants |= {"matrices": matrices, "rows": rows, "depth": depth, "keys": keys, "columns": columns}
    constants |= {"block_depth": _block(depth), "block_columns": _block(columns), "strips": strips}
    constants |= {"pieces": _pieces(keys, tiling), "padded_rows": padded_rows, "sums_in_order": sums_in_order}
    constants |= {
        "is_float": op.dtype.kind == "f",
        "is_single": op.dtype == np.float32,
        "is_wide": op.dtype == np.int16,
    }
    constants["term_offset"] = _TERM_OFFSET if op.dtype == np.int8 and not sums_in_order else 0
    constants["last_term"] = 0 if softmax.exponentials is None else softmax.exponentials.size - 1
    constants["tail_multiplies"] = any(x.op == "multiply" and x.is_float for x in walk([op.logits]))
    places = Scratch(matrices * keys * padded_rows, np.dtype(np.uint8)) if sums_in_order else None
    if tiling.parts > 1:
        return None if extremes else _in_parts(op, tiling, arguments, constants, matrices * strips)
    more: tuple[Argument, ...]
    source, more = "attention.online", (_exponent_factor(op), extremes.scratch if extremes else None)
    constants |= extremes.constants(matrices) if extremes else {}
    if op.dtype.kind != "f":
        source, more = f"quantized_attention.{'held' if tiling.holds else 'in_passes'}", (*_tables(op), places)
    only = LaunchSpec(
        source,
        (arguments, Call.OUTPUT, *more),
        constants,
        lambda samples: samples * matrices * strips,
        tiling.warps,
        tiling.stages,
        tiling.registers,
    )
    how = "all keys at once" if tiling.holds else f"{tiling.block_keys} keys at a time"
    return KernelSpec("attention", f"both products and the softmax, for {tiling.block_rows} rows and {how}", [only])


def _in_parts(
    op: Attention, tiling: AttentionTiling, arguments: tuple[Argument, ...], constants: dict[str, Any], strips: int
) -> KernelSpec:
    _, _, _, keys, columns = op.axes.sizes
    parts, factor = tiling.parts, _exponent_factor(op)
    constants = constants | {"part_keys": round_up(ceil_div(keys, parts), tiling.block_keys)}
    scratch = Scratch(strips * parts * tiling.block_rows * (2 + _block(columns)), FLOAT32)
    launches = [
        LaunchSpec(
            "attention.of_part",
            (arguments, factor, scratch),
            constants,
            lambda n: n * strips * parts,
            tiling.warps,
            tiling.stages,
        ),
        LaunchSpec(
            "attention.of_all_parts", (arguments, Call.OUTPUT, factor, scratch), constants, lambda n: n * strips
        ),
    ]
    return KernelSpec("attention", f"both products and the softmax, with the keys in {parts} parts", launches)


def choose_tiling(op: Attention, batch: int, target: Target) -> AttentionTiling:
    """Measured on an H200."""
    matrices, rows, depth, keys, columns = op.axes.sizes
    block_rows = min(max(power_of_two(rows), 16), 64)
    planes = 1 if op.dtype in (np.int8, np.float16) else 2
    key_bytes = 2 * planes * (_block(depth) + _block(columns))
    if op.dtype.kind != "f" and keys <= _MOST_HELD_KEYS and round_up(keys, 16) * key_bytes <= target.shared_bytes // 2:
        blocks = ceil_div(rows, block_rows)
        turns = min(max(batch * matrices * blocks // (4 * target.processors), 1), blocks)
        is_near_three = planes == 1 and 128 < keys <= 208 and key_bytes <= 256  # programs for each processor
        turns, registers = ceil_div(blocks, ceil_div(blocks, turns)), 168 if is_near_three else None
        return AttentionTiling(block_rows, 128, True, turns, block_rows // 16, 1, registers)
    block_rows = min(block_rows, 16) if key_bytes > target.shared_bytes // 128 else block_rows
    block_keys, stages = min(max(2**14 // power_of_two(key_bytes), 16), 64), 1 + (key_bytes <= 512)
    splits_floats = (
        op.dtype == np.float32 and block_rows == 64 and (target.architecture == "90" or target.vendor == "interpreter")
    )
    if splits_floats and keys <= 64 and key_bytes <= 512:
        block_keys, stages = 64, 1
    idle = 4 * target.processors // (batch * matrices * ceil_div(rows, block_rows))
    parts = min(idle, keys // 64, _MOST_PARTS) if op.dtype.kind == "f" and keys >= 256 and idle >= 4 else 1
    return AttentionTiling(block_rows, block_keys, stages=stages, splits_floats=splits_floats, parts=parts)


def _is_served(op: Attention) -> bool:
    """Integers are multiplied as float16 and summed in float32, which is exact below 2**24.

    The second product stays below that because a row's weights add up to about one.
    """
    _, _, depth, keys, columns = op.axes.sizes
    if max(depth, columns) > _MOST_DEPTH:
        return False
    if op.dtype.kind == "f":
        return op.softmax.beta > 0
    has_zero_points = any(x.op == "subtract" and x.args[1].op == "param" for x in (op.query, op.key, op.value))
    return keys <= _MOST_KEYS and (op.softmax.out_scale >= 2**-15 if op.dtype == np.int8 else not has_zero_points)


def _block(size: int) -> int:
    return max(power_of_two(size), 16)


def _pieces(keys: int, tiling: AttentionTiling) -> tuple[tuple[int, int], ...]:
    """The start and the width of each piece that no loop takes. Halving widths leave few spare keys."""
    pieces, end = [], round_up(keys, 16)
    start = 0 if tiling.holds else keys - keys % tiling.block_keys
    while start < end:
        width = min(1 << ((end - start).bit_length() - 1), tiling.block_keys)
        pieces.append((start, width))
        start += width
    return tuple(pieces)


def _functions(op: Attention, problem: Problem) -> tuple[dict[str, Any], tuple[Argument, ...]]:
    axes = op.axes
    tiles = {
        "query": (axes.row, axes.depth),
        "key": (axes.depth, axes.key),
        "value": (axes.key, axes.column),
        "logits": (axes.row, axes.key),
        "result": (axes.row, axes.column),
    }
    functions, arguments = dict[str, Any](), list[Argument]()
    for name, root in op.expressions.items():
        printer = TilePrinter(tile_grid(root, problem, *tiles[name]), axes.matrix, arguments)
        functions[f"{name}_at"] = printer.function(f"{name}_at")
        functions[f"is_{name}_bare"] = _is_bare(root, *tiles[name])
        functions[f"is_{name}_finite"] = _is_clamped(root)
        arguments = printer.arguments
    return functions, tuple(arguments)


def _is_bare(root: Expr, row: Expr, column: Expr) -> bool:
    """A bare load gives zero outside its matrix, and can go straight to shared memory."""
    return root.op == "load" and root.args[0].op == "affine" and {row, column} <= root.args[0].free


def _is_clamped(root: Expr) -> bool:
    return root.op == "clip" and all(end.op == "param" and np.isfinite(end.number) for end in root.args[1:])


def _exponent_factor(op: Attention) -> float:
    return op.softmax.beta / math.log(2)


def _tables(op: Attention) -> tuple[Argument, ...]:
    """With the weights' scale and the largest weight."""
    softmax = op.softmax
    assert softmax.exponentials is not None
    table = softmax.exponentials[::-1].copy()
    if softmax.inverses is not None:
        return table.astype(np.int16), softmax.inverses.astype(np.int16), None, 32767
    table = table if table.dtype.kind == "f" else (table.astype(np.int64) + _TERM_OFFSET).astype(np.int32)
    return table, None, softmax.out_scale, 127 - int(softmax.epilogue.zero_point)
