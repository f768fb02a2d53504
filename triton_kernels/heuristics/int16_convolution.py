"""Convolutions of 16x8 files, each as one generated kernel."""

from dataclasses import asdict, replace

import numpy as np

from tflite_gpu_ops.backends.printer import grid_of
from tflite_gpu_ops.backends.spec import (
    Argument,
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
from tflite_gpu_ops.ir.expansion import finished
from tflite_gpu_ops.ir.expr import INT32, INT64, Expr
from tflite_gpu_ops.ir.indexing import index, load, offset_in, pick, store
from tflite_gpu_ops.ir.operations import Convolution, Problem, Window, accumulator_dtype
from tflite_gpu_ops.ir.regions import renamed
from tflite_gpu_ops.ir.rounding import FixedPoint, with_common_shift
from tflite_gpu_ops.ir.stages import rounded

from ..printer import LayerPrinter, Tile
from .matrix import geometry, with_joined_taps
from .tiling import MAX_EXACT_DEPTH, MatrixTiling
from .weights import HWIO, float_weights, unpacked_bytes

_MOST_TAPS = 49  # of a depthwise layer, which unrolls them


def int16_convolution_spec(op: Convolution, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    window, x = op.window, problem.inputs[0]
    if x.dtype != np.int16 or op.stored.dtype != np.int16 or x.shared or op.zero_point or window.out_channels == 1:
        return None
    weights = op.weights.reshape(window.out_channels, -1)
    if not -128 <= weights.min() <= weights.max() <= 127 or weights.size >= 2**30:
        return None
    bias = np.zeros(len(weights), INT64) + (0 if op.epilogue.bias is None else op.epilogue.bias)
    bound = 2.0**15 * np.abs(weights).sum(1, INT64) + np.abs(bias.astype(float))
    is_long = accumulator_dtype(problem) == INT64 and bound.max() >= 2**31
    window = with_joined_taps(window, op.groups)
    constants = geometry(window) | {"is_long": bool(is_long)}
    stored: Argument
    unpacking: list[LaunchSpec] = []
    if op.groups == 1 and weights.shape[1] <= MAX_EXACT_DEPTH:
        tiling, depth = _dense_tiling(window, batch, target), weights.shape[1]
        function, why = "dense_int16_sums", f"products of the high and the low bytes in {tiling}"
        bias += 128 * weights.sum(1, INT64)
        columns, stored_depth = round_up(len(weights), tiling.block_columns), round_up(depth, tiling.block_depth)
        if op.weight_bits < 8:
            stored, unpacking = unpacked_bytes(op, problem, (1, columns, stored_depth))
        else:
            stored = np.pad(weights.astype(np.int8), ((0, columns - len(weights)), (0, stored_depth - depth)))
        steps = ceil_div(depth, tiling.block_depth)
        constants |= {"depth": depth, "stored_depth": stored_depth, "group_depth": window.channels}
        constants |= {
            "is_pointwise": window.is_pointwise,
            "unrolled": steps if window.channels % 2 and steps <= 8 else 1,
        }
    elif op.groups == window.channels == window.out_channels and window.taps <= _MOST_TAPS and not is_long:
        tiling = _depthwise_tiling(window)
        function, why = "depthwise_int16_sums", f"unrolled taps, {tiling.block_rows} pixels a program"
        if op.weight_bits < 8:
            stored, unpacking = float_weights(op, problem, HWIO)
        else:
            stored = np.ascontiguousarray(weights.T, INT32)
    else:
        return None
    sums = Scratch(window.places * window.out_channels, INT64 if is_long else INT32)
    stores = renamed([_store(op, problem, sums.dtype, bias, bound)], {ACCUMULATOR: sums})
    chunks = ceil_div(window.out_channels, tiling.block_columns)
    grid = grid_of(stores, problem, [_axes(window)[1]])
    printer = LayerPrinter(grid, Tile(tiling.block_rows, tiling.block_columns), sums, chunks, function)
    last = LaunchSpec(
        printer.kernel(),
        (tuple(printer.arguments), Call.SAMPLES, Input(0), stored),
        constants | asdict(tiling),
        lambda samples: ceil_div(samples * window.places, tiling.block_rows) * chunks,
        tiling.warps,
        tiling.stages,
    )
    return KernelSpec("int16_convolution", why, [*unpacking, last])


def _axes(window: Window) -> tuple[Expr, Expr]:
    return index((-2,), window.places), index((-1,), window.out_channels)


def _store(op: Convolution, problem: Problem, dtype: np.dtype, bias: np.ndarray, bound: np.ndarray) -> Expr:
    """`bound` is that of each channel's sum. It shows which steps of a 64-bit epilogue fit 32 bits."""
    shape, (row, channel) = (op.window.places, op.window.out_channels), _axes(op.window)
    place, epilogue = offset_in(shape, (row, channel)), replace(op.epilogue, bias=None)
    total = load(ACCUMULATOR, dtype, shape[0] * shape[1], place) + pick(bias.astype(dtype), channel)
    rounding = epilogue.rounding
    if isinstance(rounding, FixedPoint):
        total = total.cast(accumulator_dtype(problem))
    if total.dtype == INT64 and isinstance(rounding, FixedPoint) and not (rounding.left.any() or rounding.away.any()):
        largest = (bound * np.abs(rounding.multiplier) + np.abs(rounding.addend)) / 2.0**rounding.shift
        if largest.max() < 2**30:
            total = rounded(total, with_common_shift(rounding) if dtype == INT32 else rounding, channel).cast(INT32)
            epilogue = replace(epilogue, rounding=None)
    return store(0, place, finished(total, epilogue, problem, place, channel))


def _dense_tiling(window: Window, batch: int, target: Target) -> MatrixTiling:
    """A tile has two sums for each result, so it is half as large as one of an 8-bit layer."""
    rows, depth = batch * window.places, window.taps * window.channels
    if not target.has_matrix_cores:
        return MatrixTiling(32, 32, 32, stages=2)
    is_tall = window.out_channels <= 32 or (window.channels % 2 == 1 and depth > 64)  # so that fewer lanes gather
    for height, width in [(128, 64)] * is_tall + [(64, 64), (64, 32), (16, 32)]:
        width = min(width, max(power_of_two(window.out_channels), 16))
        if ceil_div(rows, height) * ceil_div(window.out_channels, width) >= target.processors:
            break
    step = 64 if window.channels % 64 == 0 else 32
    return MatrixTiling(height, width, step, 4, min(ceil_div(depth, step), 3))


def _depthwise_tiling(window: Window) -> MatrixTiling:
    width = min(power_of_two(window.channels), 64)
    return MatrixTiling(2048 // max(width, 8), width, 1, 4, 1)
