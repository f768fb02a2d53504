"""Fully connected layers as generated kernels: a tile of sums, and then the expression of the epilogue."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tflite_gpu_ops.backends.printer import grid_of
from tflite_gpu_ops.backends.spec import (
    Call,
    Input,
    KernelSpec,
    LaunchSpec,
    Scratch,
    Target,
    ceil_div,
    power_of_two,
    round_up,
)
from tflite_gpu_ops.ir.epilogue import ACCUMULATOR
from tflite_gpu_ops.ir.expansion import layer_store
from tflite_gpu_ops.ir.expr import FLOAT32, INT32, Expr
from tflite_gpu_ops.ir.indexing import axes_in
from tflite_gpu_ops.ir.operations import Convolution, Problem, accumulator_dtype
from tflite_gpu_ops.ir.packed import PackedArray
from tflite_gpu_ops.ir.regions import renamed

from ..printer import Extremes, LayerPrinter, Tile
from .tiling import MAX_EXACT_DEPTH, MatrixTiling

_HALF = np.dtype(np.float16)
_LEAST_PREFETCHED = 2**18  # weights; a network of smaller layers stays in the cache
_SHALLOW = 256  # up to this depth, a layer's time goes into its epilogue


@dataclass(frozen=True)
class LayerTiling(MatrixTiling):
    splits: int = 1  # parts of a step's depth, so that each warp has its own
    swaps: bool = False  # the weights are the left factor, which Hopper takes from the registers that unpacked it
    prefetches: bool = False


def linear_spec(
    op: Convolution, problem: Problem, batch: int, target: Target, extremes: Extremes | None = None
) -> KernelSpec | None:
    """For dynamic-range layers and packed weights. The other layers have kernels with packed epilogues."""
    weights = served_weights(op, problem)
    if weights is None or not (_is_read_in_words(weights) or op.epilogue.dtype == INT32):
        return None
    tiling = choose_tiling(op, weights, batch, target)
    product = f"a matrix product in {tiling}" if tiling.block_rows > 1 else f"{tiling.block_columns} sums a program"
    why = product + f", of packed {weights.bits}-bit weights" * (weights.bits < 8)
    return KernelSpec("linear", why, [layer_launch(op, weights, problem, tiling, extremes)])


def served_weights(op: Convolution, problem: Problem) -> PackedArray | None:
    x, window = problem.inputs[0], op.window
    if not window.is_pointwise or op.groups > 1 or window.out_channels == 1 or x.shared:
        return None
    weights = op.stored if isinstance(op.stored, PackedArray) else PackedArray.of(op.stored)
    has_ragged_rows = _is_read_in_words(weights) and window.channels * weights.bits % 32
    if weights.size >= 2**31 or weights.codes.dtype != np.int8 or has_ragged_rows:
        return None
    if x.dtype.kind == "f":
        runs = {weights.size // each.size for each in _factors(weights) if each is not None}
        return weights if len(runs) <= 1 and all(window.channels % run == 0 for run in runs) else None
    are_bytes = x.dtype == np.int8 and weights.zero_points is None
    return weights if are_bytes and accumulator_dtype(problem) == INT32 and window.channels <= MAX_EXACT_DEPTH else None


def _is_read_in_words(weights: PackedArray) -> bool:
    return weights.bits < 8 or _is_weight_only(weights)


def _is_weight_only(weights: PackedArray) -> bool:
    return weights.dtype.kind == "f" and weights.codes.dtype.kind != "f"


def _factors(weights: PackedArray) -> list[np.ndarray | None]:
    """The zero points and the scales, with at least one for each channel."""
    both = weights.zero_points, weights.scales
    return [each if each is None or each.size > 1 else np.resize(each, weights.shape[0]) for each in both]


def choose_tiling(op: Convolution, weights: PackedArray, batch: int, target: Target) -> LayerTiling:
    """Measured on an H200."""
    rows, columns, depth = batch * op.window.places, op.window.out_channels, op.window.channels
    prefetches = target.overlaps_launches and weights.size >= _LEAST_PREFETCHED
    if rows == 1 and depth * weights.bits % 32 == 0:
        step = _step(depth, 4096 if weights.bits < 8 else 2048) if depth > 1024 else max(power_of_two(depth), 32)
        is_wide = step * weights.bits <= 2**13 and columns >= 8 * target.processors
        return LayerTiling(1, 8 if is_wide else 4, step, 4, 1, prefetches=prefetches)
    if not target.has_matrix_cores:
        return LayerTiling(32, 32, 32, stages=2)
    itemsize = weights.dtype.itemsize if weights.dtype.kind == "f" else 1  # of the factors that tensor cores get
    height, width = _sides(rows, columns, itemsize < 4 and depth > _SHALLOW, target)
    if height > 16:
        swaps = itemsize == 2 and width == 64 and depth > _SHALLOW and target.architecture == "90"
        step = _step(depth, (256 if swaps and height == 64 else 128) // itemsize)
        is_tall = swaps and _fills(rows, columns, 256, width, target)
        return LayerTiling(256 if is_tall else height, width, step, 4, min(ceil_div(depth, step), 3), swaps=swaps)
    step = _step(depth, (1024 if target.vendor == "nvidia" else 256) // itemsize)
    stages, splits = min(ceil_div(depth, step), 3 if width == 16 else 2), 4 if step * itemsize >= 512 else 1
    return LayerTiling(height, width, step, 4, stages, splits, prefetches=prefetches)


def _sides(rows: int, columns: int, may_be_tall: bool, target: Target) -> tuple[int, int]:
    for height, width in [(128, 64)] * may_be_tall + [(64, 64), (64, 32), (16, 32)]:
        width = min(width, max(power_of_two(columns), 16))
        if _fills(rows, columns, height, width, target):
            return height, width
    return 16, 16


def _fills(rows: int, columns: int, height: int, width: int, target: Target) -> bool:
    """Whether such tiles have few spare rows, and give nearly every processor work."""
    is_full = round_up(rows, height) <= 1.34 * round_up(rows, 16)
    return is_full and ceil_div(rows, height) * ceil_div(columns, width) >= 0.95 * target.processors


def _step(depth: int, most: int) -> int:
    """The longest that pads the depth by little."""
    steps = (most >> halvings for halvings in range(most.bit_length() - 6))
    return next((step for step in steps if round_up(depth, step) <= 1.15 * round_up(depth, 32)), 32)


def layer_launch(
    op: Convolution,
    weights: PackedArray,
    problem: Problem,
    tiling: LayerTiling,
    extremes: Extremes | None = None,
    ranged_store: Expr | None = None,
) -> LaunchSpec:
    """With a store in terms of the rows' ends, it quantizes as it loads. See row_ranges.py."""
    quantizes = ranged_store is not None
    window, stores = op.window, [layer_store(op, problem) if ranged_store is None else ranged_store]
    sums = Scratch(window.places * window.out_channels, FLOAT32 if problem.inputs[0].dtype.kind == "f" else INT32)
    grid = grid_of(renamed(stores, {ACCUMULATOR: sums}), problem, axes_in(stores)[-1:])
    chunks = ceil_div(window.out_channels, tiling.block_columns)
    printer = LayerPrinter(grid, Tile(tiling.block_rows, tiling.block_columns), sums, chunks)
    source = printer.kernel(tiling.prefetches, extremes, quantizes)
    stored, constants = operands(op, weights, problem, tiling)
    constants |= {"quantizes": quantizes} | (extremes.constants(chunks) if extremes else {})

    def blocks(samples: int) -> int:
        return ceil_div(samples * window.places, tiling.block_rows) * chunks

    arguments = tuple(printer.arguments), Call.SAMPLES, Input(0), stored
    return LaunchSpec(source, arguments, constants, blocks, tiling.warps, tiling.stages)


def operands(
    op: Convolution, weights: PackedArray, problem: Problem, tiling: LayerTiling
) -> tuple[tuple[np.ndarray, ...], dict[str, Any]]:
    """The weights and the constants that `layer_sums` takes."""
    window, factors = op.window, _factors(weights)
    run = next((weights.size // each.size for each in factors if each is not None), window.channels)
    constants = asdict(tiling) | {
        "depth": window.channels,
        "columns": window.out_channels,
        "bits": weights.bits,
        "has_zero_points": weights.zero_points is not None,
        "has_scales": weights.scales is not None,
        "run": run,
        "group": math.gcd(128 // weights.bits, tiling.block_depth, 0 if run == window.channels else run),
        "is_float": problem.inputs[0].dtype.kind == "f",
        "multiplies_halves": weights.dtype == _HALF,
    }
    return tuple(weights.codes if each is None else each for each in (weights.codes, *factors)), constants
