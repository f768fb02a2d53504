"""Tiles a convolution and packs its weights for convolution.cu."""

import math
from dataclasses import asdict, dataclass

import numpy as np

from ..operations import Convolution, Window
from ..recipe import Recipe, Target, ceil_div, finishing_pass, pack_convolution_epilogue
from .weights import weight_offset


@dataclass(frozen=True)
class Tiling:
    row_tiles: int
    column_tiles: int
    run: int = 8  # bytes of a row that a lane reads at each step
    repeats: int = 1  # blocks of rows that a warp takes in turn
    holds: bool = False  # all weights stay in registers
    reads_ahead: bool = False  # needs `holds`
    warps: int = 4


def convolution_recipe(op: Convolution, batch: int, target: Target, tiling: Tiling | None = None) -> Recipe:
    window, offset = op.window, weight_offset(op) or 0
    gathers = not (window.is_pointwise and window.channels % 8 == 0)
    unit = math.gcd(8, window.width * window.channels, window.stride_x * window.channels)
    matrix, units = _gathered(op, unit) if gathers else (op.weights[:, 0, 0], np.zeros((1, 2), np.int32))
    tiling = tiling or choose_tiling(op, matrix.shape[1], gathers, batch, target)
    chunks, steps = ceil_div(len(matrix), 8 * tiling.column_tiles), ceil_div(matrix.shape[1], 4 * tiling.run)
    # The padding of the last step reads the first unit again, under weights of zero.
    units = np.concatenate([units, np.repeat(units[:1], -len(units) % (4 * tiling.run // unit), 0)])
    constants = asdict(window) | asdict(tiling)
    constants |= {
        "places": window.places,
        "gathers": gathers,
        "unit": unit,
        "pads_y": window.pad_top + window.pad_bottom > 0,
        "pads_x": window.pad_left + window.pad_right > 0,
        "chunks": chunks,
        "steps": steps,
        "unrolled_steps": steps if tiling.holds or steps <= 8 else 4,
        "piece": math.gcd(window.out_channels, 2 * tiling.column_tiles),
        "offsets_weights": offset != 0,
        "value_signed": op.epilogue.dtype.kind == "i",
    }
    rows = 16 * tiling.row_tiles * tiling.repeats
    only = finishing_pass(
        "convolution",
        constants,
        pack_convolution_epilogue(op, chunks * 8 * tiling.column_tiles, op.zero_point, offset),
        lambda samples: ceil_div(ceil_div(samples * window.places, rows) * chunks, tiling.warps),
        tiling.warps,
        more=(np.concatenate([_permuted(matrix, offset, chunks, steps, tiling), units.view(np.int8).ravel()]),),
    )
    why = f"an 8-bit matrix product on tensor cores, {rows}x{8 * tiling.column_tiles} outputs a warp"
    return Recipe("convolution", why, [only])


def choose_tiling(op: Convolution, depth: int, gathers: bool, batch: int, target: Target) -> Tiling:
    rows, columns = batch * op.window.places, op.window.out_channels
    run = 16 if not gathers and depth % 16 == 0 and depth >= 64 else 8
    tiles_per_processor = ceil_div(rows, 16) * ceil_div(columns, 32) / target.processors
    if tiles_per_processor < 16:  # latency decides: many small warps, which fetch their weights before they wait
        return Tiling(1, 2, run, holds=depth <= 1280 and not (gathers and depth > 320))
    column_tiles = 2 if columns <= 16 else 4
    repeats = 2 if tiles_per_processor < 64 else 8
    if depth <= 32 or (depth <= 96 and columns <= 32 and not gathers):
        return Tiling(2, column_tiles, run, repeats, holds=True, reads_ahead=True)
    if depth <= 192 and not (gathers and depth > 64):
        return Tiling(1, column_tiles, run, repeats, holds=True, reads_ahead=True)
    if columns >= 256 and columns % 64 == 0:  # deep layers are bound by loads, which larger tiles share
        return Tiling(2, 8, run)
    return Tiling(2, column_tiles, run)


def _gathered(op: Convolution, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """The weights with a column for every byte of every unit that the window touches, and those units' places."""
    window = op.window
    across, columns = _touched_units(window, unit)
    matrix = np.zeros((window.out_channels, window.kernel_height, len(across) * unit), np.int16)
    matrix[:, :, columns] = op.weights.reshape(window.out_channels, window.kernel_height, -1)
    down = np.arange(window.kernel_height) * window.dilation_y - window.pad_top
    units = np.stack(np.meshgrid(down, across, indexing="ij"), -1).reshape(-1, 2)
    return matrix.reshape(window.out_channels, -1), units.astype(np.int32)


def _touched_units(window: Window, unit: int) -> tuple[np.ndarray, np.ndarray]:
    pixels = np.arange(window.kernel_width) * window.dilation_x - window.pad_left
    offsets = (pixels[:, None] * window.channels + np.arange(window.channels)).ravel()
    units, index = np.unique(offsets // unit, return_inverse=True)
    return units * unit, index * unit + offsets % unit


def _permuted(matrix: np.ndarray, offset: int, chunks: int, steps: int, tiling: Tiling) -> np.ndarray:
    """In the order of the loads. Channel 2j + e of lane quarter q goes to column 2q + e of tile j."""
    padded = np.zeros((chunks * 8 * tiling.column_tiles, steps * 4 * tiling.run), np.int16)
    padded[: len(matrix), : matrix.shape[1]] = matrix
    axes = chunks, 4, tiling.column_tiles // 2, 2, 2, steps, 4, tiling.run // 8, 8
    # chunk, q, pair of tiles, tile, e, step, quarter of the depth, half, byte
    return (padded - offset).astype(np.int8).reshape(axes).transpose(0, 5, 7, 2, 1, 4, 6, 3, 8).ravel()
