"""Chooses the tiling of convolution.cu, and whether it beats Triton. Times are in cycles, fitted on an H200."""

import itertools
import math
from collections.abc import Iterator

from ...spec import Target, ceil_div
from .layout import Layer, Layout, Tiling

_CHOICES = (64, 128, 256), (1, 2, 4, 8), (1, 2), (1, 2), (1, 2, 4, 8)  # for each field of a tiling
_IN_LARGE_CLUSTERS = 0.91  # the share of the processors that clusters of four or more can use
_POSITION, _PRODUCT = 0.35, 8  # of one wgmma
_LOAD, _ROUND, _LOW_PARTS = 12, 265, 53
_FILTER_BYTE = 0.023
_RESULTS, _REMOTE_RESULTS = 12, 9  # for 64
_BLOCK, _LAUNCH = 3600, 1800

_SHALLOW = 64  # inputs to a window, which Triton gathers in one step
_LEAST_CHANNELS = 128  # of a float32 image that Triton reads well; with fewer, its product or its Winograd is faster
_LEAST_FLOAT32_OUTPUTS = 16  # of a group, where the products bound us; they fill a quarter of a tile
_LEAST_REUSE = 4  # taps that read a cell of the patch
_SMALL = 17_000  # up to here, the launch that transposes an image costs Triton more than we lose
_MOST_PRODUCTS = 2**34  # beyond them, Triton's larger tiles make up for that launch


def best_layout(layer: Layer, batch: int, target: Target) -> Layout | None:
    return min(layouts_of(layer, target), key=lambda layout: cycles(layout, batch, target), default=None)


def layouts_of(layer: Layer, target: Target) -> Iterator[Layout]:
    """All that fit a processor, and leave no warpgroup and at most half of a slice idle."""
    needed = ceil_div(layer.group_inputs * layer.element, 16)
    for tiling in itertools.starmap(Tiling, itertools.product(*_CHOICES)):
        if tiling.units >= 2 * needed or (tiling.units == 1 < needed) or layer.group_outputs <= 64 * (tiling.rows - 1):
            continue
        if tiling.sharers <= ceil_div(needed, tiling.units) and (layout := Layout(layer, tiling, target)).resident:
            yield layout


def cycles(layout: Layout, batch: int, target: Target) -> float:
    """A processor is bound by the work of all its blocks, or by the waits of one warpgroup."""
    layer, tiling = layout.layer, layout.tiling
    load = layout.blocks(batch) / (target.processors * (1 if tiling.cluster <= 2 else _IN_LARGE_CLUSTERS))
    blocks, slices, steps = math.ceil(load), ceil_div(layout.slices, tiling.cluster), layout.steps * tiling.rows
    work = steps * (2 * layer.parts - 1) * (tiling.tile * _POSITION + _PRODUCT)
    work += layout.passes * max(layout.loads, 4) * _LOAD
    waits = ceil_div(layout.steps, layout.round) * _ROUND + steps * (layer.parts - 1) * _LOW_PARTS
    ending = tiling.tile * tiling.rows * (_RESULTS + _REMOTE_RESULTS * tiling.splits * (tiling.cluster > 1))
    busy = blocks * (slices * work + 0.7 * ending)
    alone = ceil_div(blocks, layout.resident) * (ceil_div(slices, tiling.splits) * (work + waits) + ending + _BLOCK)
    return _LAUNCH + (busy**4 + alone**4) ** 0.25 + load * slices * _filter_bytes(layout) * _FILTER_BYTE


def pays(layout: Layout, batch: int, target: Target) -> bool:
    """In 16 bits Triton's products are faster, so the gain is the transpose that many NCHW images need there."""
    layer, window, is_float32 = layout.layer, layout.layer.window, layout.layer.parts == 2
    depth, outputs = window.taps * layer.group_inputs, layer.group_outputs
    if not layer.layouts.input_is_nchw:
        return is_float32 and outputs >= 32 and layer.group_inputs >= _LEAST_CHANNELS
    if depth <= _SHALLOW or (window.embeds_patches and layer.is_oihw):
        return False
    if window.is_pointwise and window.places % 2 == 0:  # Triton's loads are aligned
        return is_float32 and outputs >= _LEAST_FLOAT32_OUTPUTS and depth >= _LEAST_CHANNELS
    is_reused = window.taps * layout.tiling.tile >= _LEAST_REUSE * layout.read_cells
    if is_float32:
        return outputs >= _LEAST_FLOAT32_OUTPUTS or not is_reused
    # A transpose serves all filters, and we gather the image again for each tile of them.
    few_outputs = 256 * window.stride_x if window.taps == 1 else 32 if is_reused else 64
    is_moderate = batch * window.places * window.out_channels * depth <= _MOST_PRODUCTS
    is_light = depth < 2 * _SHALLOW or outputs <= few_outputs or cycles(layout, batch, target) <= _SMALL
    return is_light or (is_reused and is_moderate)


def _filter_bytes(layout: Layout) -> float:
    """Those of a slice. A request to the L2 cache costs as much as 32 more."""
    layer, tiling = layout.layer, layout.tiling
    of_filter = 16 * tiling.units * layer.window.taps
    request = min(of_filter if layer.is_oihw else 16 * tiling.units, 128)
    return min(64 * tiling.rows, layer.group_outputs) * of_filter * (1 + 32 / request)
