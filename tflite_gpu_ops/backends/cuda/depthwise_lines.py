"""Tiles the depthwise layers that depthwise.cu lacks the registers or the alignment for, for depthwise_lines.cu."""

import math
from dataclasses import asdict, dataclass

import numpy as np

from ...ir.operations import Window
from ..spec import KernelSpec, LaunchSpec, Target, ceil_div, slot_constants
from .depthwise import packed_filters
from .layer import Layer
from .tuning import Choice
from .weights import in_nibbles

_MAX_KERNEL_WIDTH = 64  # a row is unrolled


@dataclass(frozen=True)
class Tiling:
    columns: int
    warps: int = 4


def supports(layer: Layer) -> bool:
    window = layer.op.window
    is_plain = layer.op.is_depthwise and window.out_channels == window.channels >= 4
    return is_plain and window.kernel_width <= _MAX_KERNEL_WIDTH


def spec(layer: Layer, tiling: Tiling) -> KernelSpec:
    window = layer.op.window
    order = (np.minimum(np.arange(0, window.channels, 4), window.channels - 4)[:, None] + np.arange(4)).ravel()
    form, words = layer.packed(order, has_spare_registers=True)
    filters = packed_filters(
        layer.op.weights[order, ..., 0] - layer.offset, len(order), ceil_div(window.kernel_width, 4)
    )
    if layer.weight_bits < 8:
        filters = in_nibbles(filters.ravel())
    constants = asdict(window) | asdict(tiling) | slot_constants(layer.slot) | {"Layer": form}
    constants |= {"in_piece": math.gcd(window.channels, 4), "out_piece": min(layer.alignment(window.channels), 4)}
    only = LaunchSpec(
        "depthwise_lines",
        layer.arguments(words, filters),
        constants,
        lambda samples: ceil_div(samples * _threads(window, tiling), 32 * tiling.warps),
        tiling.warps,
    )
    why = f"8-bit dot products in a loop over filter rows, {tiling.columns} pixels of 4 channels a thread"
    return KernelSpec("depthwise_lines", why, [only])


def choice(layer: Layer, batch: int, target: Target) -> Choice[Tiling]:
    """By rule, as many columns as the GPU can be filled with, since they share their pixels and their weights."""
    window = layer.op.window
    filling = batch * _threads(window, Tiling(1)) // (256 * target.processors)
    most = min(max(filling, 1), 8) if window.dilation_x == 1 and window.stride_x <= 2 else 1
    tiling = Tiling(ceil_div(window.out_width, ceil_div(window.out_width, most)))
    family = f"depthwise lines {window.kernel_height}x{window.kernel_width}/{window.stride_x}"
    return Choice(family, (window.channels, window.out_width, batch * window.places), [tiling])


def _threads(window: Window, tiling: Tiling) -> int:
    return window.images * window.out_height * ceil_div(window.out_width, tiling.columns) * ceil_div(window.channels, 4)
