"""Winograd's F(4x4, 3x3): a tile of the result is OUTPUT [(FILTER f FILTERᵀ) * (INPUT d INPUTᵀ)] OUTPUTᵀ."""

import numpy as np

from ..ir.operations import Convolution, DynamicConvolution, Problem, Window
from ..selectors import ConvolutionKernel
from .spec import Target, ceil_div

_DEEP = 128  # channels, in and out
# These costs are in multiply-adds of the direct product, and were fitted on an H200.
_CELL = 96  # to write and read one cell of a tile
_FILTER = 4000  # to do so with the 36 cells of a 3x3 filter
_LAUNCHES = 3e6  # for each processor

# TFLite's points. They lose less precision than the textbook 0, ±1 and ±2.
_POINTS = np.array([0, 0.5, -0.5, 1, -1]) * np.sqrt(2)


def _powers(rows: int) -> np.ndarray:
    """The last column is the point at infinity."""
    return np.column_stack([np.vander(_POINTS, rows, increasing=True).T, np.arange(rows) == rows - 1])


INPUT = np.linalg.inv(_powers(6)).round(14)  # rounded so that its zeros are exact
FILTER = _powers(3).T
OUTPUT = _powers(4)


def transformed_filters(weights: np.ndarray) -> np.ndarray:
    """From [out, 3, 3, in] to float32 [36, out, in]."""
    with np.errstate(all="ignore"):
        filters = np.einsum("ay,oyxi,bx->aboi", FILTER, weights, FILTER, optimize=True)
        return filters.reshape(36, *filters.shape[2:]).astype(np.float32, order="C")


def tile_count(window: Window) -> int:
    return window.images * ceil_div(window.out_height, 4) * ceil_div(window.out_width, 4)


def may_win(op: Convolution | DynamicConvolution, problem: Problem, target: Target) -> bool:
    """It computes in float32, so it cannot keep up with tensor cores where either factor is in half precision."""
    weights = op.stored if isinstance(op, Convolution) else problem.inputs[1]
    return problem.inputs[0].dtype == weights.dtype == np.float32 and target.rules.allows_winograd(op)


def suits_deep_layer(op: Convolution | DynamicConvolution, problem: Problem, batch: int, target: Target) -> bool:
    """TFLite's rule counts the tiles of one image, but a batch of smaller images can repay the transforms too."""
    window, inputs, outputs = op.window, op.window.channels, op.window.out_channels
    if min(inputs, outputs) < _DEEP or not may_win(op, problem, target):
        return False
    cells = 36 * tile_count(window)
    saved = inputs * outputs * (9 * window.places - cells) - _CELL * cells * (inputs + outputs)
    repays = batch * saved > _FILTER * inputs * outputs + _LAUNCHES * target.processors
    return repays or target.rules.convolution(op, problem, batch) == ConvolutionKernel.WINOGRAD
