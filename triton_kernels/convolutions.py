"""Tiles convolutions and packs their weights."""

from dataclasses import asdict, dataclass

import numpy as np

from tflite_gpu_ops.arithmetic.packing import Word
from tflite_gpu_ops.operations import Convolution, Problem, Window
from tflite_gpu_ops.recipe import Recipe, Target, ceil_div, pack_convolution_epilogue, round_up

from .recipes import power_of_two

_MAX_UNROLLED_TAPS = 49


@dataclass(frozen=True)
class MatrixTiling:
    block_rows: int
    block_columns: int
    block_depth: int
    warps: int = 4


@dataclass(frozen=True)
class DepthwiseTiling:
    block: int
    rows: int
    warps: int = 4


def convolution_recipe(op: Convolution, problem: Problem, batch: int, target: Target) -> Recipe | None:
    if op.is_depthwise and op.window.taps <= _MAX_UNROLLED_TAPS:
        return depthwise_recipe(op, _depthwise_tiling(op.window, batch, target))
    return matrix_recipe(op, problem, _matrix_tiling(op, batch, target))


def matrix_recipe(op: Convolution, problem: Problem, tiling: MatrixTiling) -> Recipe | None:
    window, groups = op.window, op.groups
    matrix = op.weights.reshape(groups, window.out_channels // groups, -1)
    _, columns, depth = matrix.shape
    chunks, padded_depth = ceil_div(columns, tiling.block_columns), round_up(depth, tiling.block_depth)
    padded = np.pad(matrix, ((0, 0), (0, chunks * tiling.block_columns - columns), (0, padded_depth - depth)))
    planes = padded[None] if padded.dtype.kind == "f" else _int8_planes(padded)
    if planes.nbytes >= 2**31 or (padded.dtype.kind != "f" and 128 * np.abs(matrix).sum(2).max() >= 2**31):
        return None  # tl.dot saturates, where LiteRT wraps
    row_length = round_up(window.out_channels - columns + chunks * tiling.block_columns, 4)
    epilogue = pack_convolution_epilogue(op, row_length, op.zero_point - 128 * (problem.inputs[0].dtype.kind == "u"))
    epilogue.words[Word.PADDING] = op.zero_point  # padding is read before 128 is taken off
    constants = asdict(window) | asdict(tiling)
    constants |= {
        "places": window.places,
        "is_pointwise": window.is_pointwise,
        "pads": any((window.pad_top, window.pad_bottom, window.pad_left, window.pad_right)),
        "groups": groups,
        "group_columns": columns,
        "group_depth": window.channels // groups,
        "chunks": chunks,
        "depth": depth,
        "padded_depth": padded_depth,
        "planes": len(planes),
        "plane_size": padded.size,
    }
    return Recipe(
        "convolution",
        f"a matrix product in tiles of {tiling.block_rows}x{tiling.block_columns}x{tiling.block_depth}",
        constants,
        epilogue,
        lambda samples: ceil_div(samples * window.places, tiling.block_rows) * groups * chunks,
        tiling.warps,
        planes,
    )


def depthwise_recipe(op: Convolution, tiling: DepthwiseTiling) -> Recipe:
    window = op.window
    runs, strips = (
        ceil_div(window.out_width * window.out_channels, tiling.block),
        ceil_div(window.out_height, tiling.rows),
    )
    filters = op.weights.reshape(window.out_channels, window.taps).T
    return Recipe(
        "depthwise",
        f"unrolled taps, {tiling.rows} rows of {tiling.block} values a program",
        asdict(window) | asdict(tiling) | {"runs": runs, "strips": strips},
        pack_convolution_epilogue(op, window.out_channels, op.zero_point),
        lambda samples: samples * window.images * strips * runs,
        tiling.warps,
        filters.astype(np.float32 if filters.dtype.kind == "f" else np.int32),
    )


def _int8_planes(weights: np.ndarray) -> np.ndarray:
    """int8 arrays that add up to the weights. One serves int8 files, and two most uint8 ones."""
    planes = [weights.clip(-128, 127)]
    while (weights := weights - planes[-1]).any():
        planes.append(weights.clip(-128, 127))
    return np.array(planes, np.int8)


def _matrix_tiling(op: Convolution, batch: int, target: Target) -> MatrixTiling:
    rows, columns, depth = batch * op.window.places, op.window.out_channels // op.groups, op.weights[0].size
    widths = (64, 32, 16) if rows * columns > 64 * 64 * target.processors else (32, 16)
    width = min(widths, key=lambda width: round_up(columns, width) * (1 + 12 / width))
    rows_per_processor = rows * ceil_div(columns, width) / target.processors
    height = 128 if rows_per_processor > 256 else 64 if widths[0] == 64 else 16
    if op.weights.dtype.kind == "f":
        return MatrixTiling(min(height, 64), width, 16)
    if depth <= 32 and width <= 32 and rows_per_processor > 4096:
        return MatrixTiling(256, width, 32)
    if (depth < 128 and depth % 64) or not op.window.is_pointwise:
        return MatrixTiling(height, width, 32)
    return MatrixTiling(height, width, 128 if depth >= 384 else 64)


def _depthwise_tiling(window: Window, batch: int, target: Target) -> DepthwiseTiling:
    run = window.out_width * window.out_channels
    block = min(max(power_of_two(run), 128), 512)
    most_lines = 48 // window.kernel_width
    most = (most_lines - window.kernel_height) // window.stride_y + 1 if window.dilation_y == 1 else 1
    most = min(most, 7, batch * window.images * window.out_height * ceil_div(run, block) // (8 * target.processors))
    rows = ceil_div(window.out_height, ceil_div(window.out_height, max(most, 1)))
    return DepthwiseTiling(block, rows, block // 128)
