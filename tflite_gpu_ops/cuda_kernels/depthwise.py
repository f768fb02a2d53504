"""Tiles a depthwise convolution and packs its weights for depthwise.cu."""

from dataclasses import asdict, dataclass

import numpy as np

from ..operations import Convolution, Window
from ..recipe import Recipe, Target, ceil_div, finishing_pass, pack_convolution_epilogue
from .weights import weight_offset

_MAX_FILTER_WORDS = 16  # for one channel; a thread keeps four channels' in registers


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    warps: int = 4


def depthwise_recipe(op: Convolution, batch: int, target: Target, tiling: Tiling | None = None) -> Recipe | None:
    window, offset = op.window, weight_offset(op) or 0
    if not op.is_depthwise or window.channels % 4 or window.out_channels != window.channels:
        return None
    if window.kernel_height * ceil_div(window.kernel_width, 4) > _MAX_FILTER_WORDS:
        return None
    tiling = tiling or choose_tiling(window, batch, target)
    spans = ceil_div(window.kernel_width + tiling.columns - 1, 4)
    filters = np.zeros((window.channels, window.kernel_height, 4 * spans), np.int8)
    filters[:, :, : window.kernel_width] = op.weights[..., 0] - offset
    threads = _threads(window, tiling.rows, tiling.columns)
    only = finishing_pass(
        "depthwise",
        asdict(window)
        | asdict(tiling)
        | {"offsets_weights": offset != 0, "value_signed": op.epilogue.dtype.kind == "i"},
        pack_convolution_epilogue(op, window.channels, op.zero_point, offset),
        lambda samples: ceil_div(samples * threads, 32 * tiling.warps),
        tiling.warps,
        more=(filters.reshape(window.channels, -1, 4).transpose(1, 0, 2),),
    )
    why = f"8-bit dot products along filter rows, {tiling.rows}x{tiling.columns} pixels of 4 channels a thread"
    return Recipe("depthwise", why, [only])


def choose_tiling(window: Window, batch: int, target: Target) -> Tiling:
    """As many rows as registers allow and the GPU can be filled with, since they share their input lines."""
    columns = 2 if window.stride_x == window.dilation_x == 1 and window.kernel_width % 4 and window.out_width > 1 else 1
    most_lines = 18 // ceil_div(window.kernel_width, 4)
    most = (most_lines - window.kernel_height) // window.stride_y + 1 if window.dilation_y == 1 else 1
    most = min(most, 7, batch * _threads(window, 1, columns) // (1024 * target.processors))
    return Tiling(ceil_div(window.out_height, ceil_div(window.out_height, max(most, 1))), columns)


def _threads(window: Window, rows: int, columns: int) -> int:
    return (
        window.images * ceil_div(window.out_height, rows) * ceil_div(window.out_width, columns) * window.channels // 4
    )
