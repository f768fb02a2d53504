"""Winograd's F(4x4, 3x3): spread patches into 36 cells, multiply each cell's channels, and gather the results."""

from dataclasses import asdict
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
)
from tflite_gpu_ops.ir.epilogue import Epilogue
from tflite_gpu_ops.ir.operations import OHWI, Convolution, Problem, Window

from . import tiling as tilings
from .epilogue import epilogue_launch
from .matrix import Matrix, geometry, matrix_launch, product_of
from .weights import AnyConvolution, bias_of, float_weights

_FLOAT32 = np.dtype(np.float32)
_BLOCK = 128


def winograd_wins(op: AnyConvolution, problem: Problem, batch: int, target: Target) -> bool:
    """Where TFLite recommends it. It computes in float32, so it cannot keep up with tensor cores in half precision."""
    window, has_filters = op.window, isinstance(op, Convolution) or op.has_winograd_filters
    is_small = has_filters and batch * _tiles(window) <= 4 * target.processors
    return problem.inputs[0].dtype == _FLOAT32 and (is_small or min(window.channels, window.out_channels) >= 128)


def winograd_spec(op: AnyConvolution, problem: Problem, batch: int, target: Target) -> KernelSpec:
    window, (weights, conversion) = op.window, float_weights(op, problem, OHWI)
    filters, filter_launches = _filters(op, weights)
    tiles, channels, out_channels = _tiles(window), window.channels, window.out_channels
    cells, products = Scratch(tiles * 36 * channels, _FLOAT32), Scratch(tiles * 36 * out_channels, _FLOAT32)

    middle = Window(tiles, 1, 1, 36 * channels, 1, 1, 36 * out_channels)  # a 1x1 convolution with a group for each cell
    tiling = tilings.choose_tiling(product_of(middle, 36, batch, _FLOAT32.itemsize), target)
    matrix = Matrix(filters, out_channels, channels, column_stride=channels)
    gather = epilogue_launch(
        problem,
        "winograd.gather",
        geometry(window) | _transform(window, winograd.OUTPUT) | {"depth": 9 * channels, "unrolled": 1},
        pack_epilogue(op.epilogue, out_channels),
        lambda samples: ceil_div(samples * tiles * out_channels, _BLOCK),
        more=(weights, bias_of(op), products),
    )
    launches = [
        *conversion,
        *filter_launches,
        _spread(window, winograd.INPUT, Input(0), cells, tile_stride=36 * channels, cell_stride=channels),
        matrix_launch(
            problem, middle, 36, matrix, pack_epilogue(Epilogue(_FLOAT32)), tiling, True, x=cells, y=products
        ),
        gather,
    ]
    return KernelSpec("convolution_winograd", f"36 matrix products in {tiling}, between two transforms", launches)


def _filters(op: AnyConvolution, weights: Argument) -> tuple[Argument, list[LaunchSpec]]:
    """[36, out_channels, channels]."""
    if isinstance(op, Convolution):
        return winograd.transformed_filters(op.weights), []
    if op.has_winograd_filters:
        return Input(2 + op.has_bias), []
    channels, count = op.window.channels, op.window.out_channels
    filters, as_images = Scratch(36 * count * channels, _FLOAT32, shared=True), Window(count, 3, 3, channels, 1, 1, 1)
    return filters, [_spread(as_images, winograd.FILTER, weights, filters, channels, count * channels).for_samples(1)]


def _spread(
    window: Window, matrix: np.ndarray, x: Argument, y: Scratch, tile_stride: int, cell_stride: int
) -> LaunchSpec:
    return LaunchSpec(
        "winograd.spread",
        (x, y, Call.SAMPLES),
        asdict(window) | _transform(window, matrix) | {"tile_stride": tile_stride, "cell_stride": cell_stride},
        lambda samples: ceil_div(samples * _tiles(window) * window.channels, _BLOCK),
    )


def _transform(window: Window, matrix: np.ndarray) -> dict[str, Any]:
    down, across = ceil_div(window.out_height, 4), ceil_div(window.out_width, 4)
    return {"matrix": tuple(map(tuple, matrix.tolist())), "tiles_down": down, "tiles_across": across, "block": _BLOCK}


def _tiles(window: Window) -> int:
    return window.images * ceil_div(window.out_height, 4) * ceil_div(window.out_width, 4)
