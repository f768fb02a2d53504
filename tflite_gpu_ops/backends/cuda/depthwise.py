"""Tiles a depthwise convolution and packs its weights for depthwise.cu."""

from dataclasses import asdict, dataclass

import numpy as np

from ...ir.operations import Window
from ..spec import KernelSpec, LaunchSpec, Target, ceil_div, slot_constants
from .layer import Layer
from .tuning import Choice
from .weights import in_nibbles

_MAX_FILTER_WORDS = 16  # for one channel; a thread keeps four channels' in registers


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    warps: int = 4


def supports(layer: Layer) -> bool:
    window = layer.op.window
    is_plain = layer.op.is_depthwise and window.out_channels == window.channels
    fits = window.kernel_height * ceil_div(window.kernel_width, 4) <= _MAX_FILTER_WORDS
    return is_plain and fits and layer.alignment(window.channels) >= 4


def spec(layer: Layer, tiling: Tiling) -> KernelSpec:
    window = layer.op.window
    (down, across), (form, words) = (
        _grid(window, tiling),
        layer.packed(np.arange(window.channels), has_spare_registers=True),
    )
    spans = ceil_div(window.kernel_width + tiling.columns - 1, 4)
    filters = packed_filters(layer.op.weights[..., 0] - layer.offset, window.channels, spans)
    if layer.weight_bits < 8:
        filters = in_nibbles(filters.ravel())
    only = LaunchSpec(
        "depthwise",
        layer.arguments(words, filters),
        asdict(window) | asdict(tiling) | slot_constants(layer.slot) | {"Layer": form, "down": down, "across": across},
        lambda samples: ceil_div(samples * _threads(window, tiling), 32 * tiling.warps),
        tiling.warps,
    )
    why = f"8-bit dot products along filter rows, {tiling.rows}x{tiling.columns} pixels of 4 channels a thread"
    return KernelSpec("depthwise", why, [only])


def packed_filters(weights: np.ndarray, channels: int, spans: int) -> np.ndarray:
    """[filter rows and their spans, channels, 4 taps]."""
    filters = np.zeros((channels, weights.shape[1], 4 * spans), np.int8)
    filters[: len(weights), :, : weights.shape[2]] = weights
    return filters.reshape(channels, -1, 4).transpose(1, 0, 2)


def choice(layer: Layer, batch: int, target: Target) -> Choice[Tiling]:
    """By rule, as many rows as registers allow and the GPU can be filled with, since they share their input lines."""
    window = layer.op.window
    columns = 2 if window.stride_x == 1 and window.kernel_width % 4 and window.out_width > window.dilation_x else 1
    most_lines = 18 // ceil_div(window.kernel_width, 4)
    most = (most_lines - window.kernel_height) // window.stride_y + 1
    most = most if window.dilation_y == 1 or window.stride_y == 1 else 1
    filling = batch * _threads(window, Tiling(1, columns)) // (1024 * target.processors)
    height = ceil_div(window.out_height, window.dilation_y)
    counts = [min(filling, 7), *(count for count in (2, 3, 4, 6, 8) if count <= 4 * filling)]
    tilings = [Tiling(ceil_div(height, ceil_div(height, max(min(count, most), 1))), columns) for count in counts]
    family = f"depthwise {window.kernel_height}x{window.kernel_width}/{window.stride_x} dilated {window.dilation_x}"
    return Choice(family, (window.channels, window.out_height, batch * window.places), tilings)


def _grid(window: Window, tiling: Tiling) -> list[int]:
    """Threads down and across. With dilation d, each run of d * count outputs has d of them."""
    axes = (window.out_height, tiling.rows, window.dilation_y), (window.out_width, tiling.columns, window.dilation_x)
    return [size // (count * step) * step + min(size % (count * step), step) for size, count, step in axes]


def _threads(window: Window, tiling: Tiling) -> int:
    down, across = _grid(window, tiling)
    return window.images * down * across * window.channels // 4
