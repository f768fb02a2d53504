"""Winograd's F(4x4, 3x3): spread patches into 36 cells, multiply each cell's channels, and gather the results."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tflite_gpu_ops.backends import winograd
from tflite_gpu_ops.backends.packing import pack_epilogue
from tflite_gpu_ops.backends.spec import (
    Argument,
    Call,
    Input,
    KernelSpec,
    LaunchSpec,
    Scratch,
    Target,
    ceil_div,
    round_up,
)
from tflite_gpu_ops.ir.epilogue import Epilogue
from tflite_gpu_ops.ir.operations import Convolution, Layouts, Problem, Window
from tflite_gpu_ops.selectors import ConvolutionKernel

from . import tiling as tilings
from .epilogue import epilogue_launch
from .matrix import CHANNELS_LAST, Matrix, geometry, matrix_launch, product_of
from .weights import AnyConvolution, bias_of, float_filters

_FLOAT32 = np.dtype(np.float32)
_BLOCK = 128
_NCHW_RUN = 4  # tiles of a warp, which so touches whole sectors of both the image and the channels-last cells


def winograd_wins(op: AnyConvolution, problem: Problem, batch: int, target: Target) -> bool:
    """On deep layers, and on small batches whose filters are already transformed."""
    if winograd.suits_deep_layer(op, problem, batch, target):
        return True
    has_filters = isinstance(op, Convolution) or op.has_winograd_filters
    is_small = has_filters and batch * winograd.tile_count(op.window) <= 4 * target.processors
    is_recommended = target.rules.convolution(op, problem, batch) == ConvolutionKernel.WINOGRAD
    return is_small and is_recommended and winograd.may_win(op, problem, target)


def winograd_spec(
    op: AnyConvolution, problem: Problem, batch: int, target: Target, layouts: Layouts = CHANNELS_LAST
) -> KernelSpec:
    window, (weights, conversion, is_oihw) = op.window, float_filters(op, problem, layouts.input_is_nchw)
    filters, filter_launches = _filters(op, weights, is_oihw)
    in_run, out_run = (_NCHW_RUN if is_nchw else 1 for is_nchw in (layouts.input_is_nchw, layouts.output_is_nchw))
    tiles, channels, out_channels = winograd.tile_count(window), window.channels, window.out_channels
    cells, products = Scratch(tiles * 36 * channels, _FLOAT32), Scratch(tiles * 36 * out_channels, _FLOAT32)

    middle = Window(tiles, 1, 1, 36 * channels, 1, 1, 36 * out_channels)  # a 1x1 convolution with a group for each cell
    tiling = tilings.choose_tiling(product_of(middle, 36, batch, _FLOAT32.itemsize), target)
    matrix = Matrix(filters, out_channels, channels, column_stride=channels)
    directly = {"depth": 9 * channels, "unrolled": 1, "has_taps_inside": is_oihw}
    gather = epilogue_launch(
        problem,
        "winograd.gather",
        geometry(window, layouts) | _transform(window, winograd.OUTPUT, out_run) | directly,
        pack_epilogue(op.epilogue, out_channels),
        _blocks(window, out_channels, out_run),
        more=(weights, bias_of(op), products),
    )
    launches = [
        *conversion,
        *filter_launches,
        _spread(window, layouts, winograd.INPUT, Input(0), cells, 36 * channels, channels, in_run),
        matrix_launch(
            problem, middle, 36, matrix, pack_epilogue(Epilogue(_FLOAT32)), tiling, True, x=cells, y=products
        ),
        gather,
    ]
    return KernelSpec("convolution_winograd", f"36 matrix products in {tiling}, between two transforms", launches)


def _filters(op: AnyConvolution, weights: Argument, is_oihw: bool) -> tuple[Argument, list[LaunchSpec]]:
    """[36, out_channels, channels]."""
    if isinstance(op, Convolution):
        return winograd.transformed_filters(op.weights), []
    if op.has_winograd_filters:
        return Input(2 + op.has_bias), []
    channels, count = op.window.channels, op.window.out_channels
    filters, as_images = Scratch(36 * count * channels, _FLOAT32, shared=True), Window(count, 3, 3, channels, 1, 1, 1)
    spread = _spread(as_images, Layouts(is_oihw), winograd.FILTER, weights, filters, channels, count * channels)
    return filters, [spread.for_samples(1)]


def _spread(
    window: Window,
    layouts: Layouts,
    matrix: np.ndarray,
    x: Argument,
    y: Scratch,
    tile_stride: int,
    cell_stride: int,
    run: int = 1,
) -> LaunchSpec:
    constants = geometry(window, layouts) | _transform(window, matrix, run)
    constants |= {"tile_stride": tile_stride, "cell_stride": cell_stride}
    return LaunchSpec("winograd.spread", (x, y, Call.SAMPLES), constants, _blocks(window, window.channels, run))


def _transform(window: Window, matrix: np.ndarray, run: int) -> dict[str, Any]:
    down, across = ceil_div(window.out_height, 4), ceil_div(window.out_width, 4)
    rows = tuple(map(tuple, matrix.tolist()))
    return {"matrix": rows, "tiles_down": down, "tiles_across": across, "block": _BLOCK, "run": run}


def _blocks(window: Window, channels: int, run: int) -> Callable[[int], int]:
    return lambda samples: ceil_div(round_up(samples * winograd.tile_count(window), run) * channels, _BLOCK)
