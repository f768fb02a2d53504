"""Convolutions over volumes, by way of those over images."""

import math

import numpy as np

from ...ir.epilogue import Epilogue
from ...ir.expr import FLOAT32, INT32, TRUE, minimum, param, select
from ...ir.graph import Value
from ...ir.indexing import Shape, affine, clipped, index, indices, load, offset_in, within
from ...ir.operations import Window
from ...ir.stages import clamped
from ..builder import Builder, literal, loaded, loaded_at
from ..checks import require
from ..table import FLOAT, lowers, same
from .operands import require_type
from .products import Filters, _product, convolved
from .window import check_window, sliding_axis, sliding_window

_SHARE_AXES = -8, -7, -6  # before those of the result, so that plain torch gathers whole rows of channels


@lowers("CONV_3D", "Conv3DOptions", same(FLOAT, 2))
def conv_3d(b: Builder) -> None:
    """The frames under each position of the kernel become the channels of one image."""
    x, weights = b.input(0), b.input(1)
    _check_operands(b, x, weights, 3)
    (videos, depth, height, width, channels), (taps, *kernel, _, out_channels) = x.shape, weights.shape
    frames, stride, dilation, before = _sliding(b, "D", depth, taps)
    video, frame, pixel, tap, channel = indices(shape := (videos, frames, height * width, taps, channels))
    if frames != depth or taps > 1:
        source = affine([(frame, stride), (tap, dilation)], -before)
        place = offset_in((videos, depth, height * width, channels), (video, source, pixel, channel))
        inside = within(source, depth)
        x = b.fused(select(inside, load(x, x.dtype, x.operand.size, place, inside), 0.0), shape)
    x = b.reshaped(x, (videos * frames, height, width, taps * channels))
    weights = b.reshaped(b.permuted(weights, (4, 1, 2, 0, 3)), (out_channels, *kernel, taps * channels))
    window = sliding_window(b, tuple(kernel), out_channels, (_dilation(b, "H"), _dilation(b, "W")), x)
    filters = Filters(weights, b.tensor(1), 0, _bias(b, 2, out_channels))
    y = convolved(b, x, b.tensor(0), filters, window, (videos, frames, *window.output_shape[1:]), window.images)
    if b.profile.floats.convolves_nan_to_high:
        y = b.fused(minimum(loaded(y), param(b.clamp()[1], FLOAT32)), y.shape)
    b.define(y)


@lowers("CONV_3D_TRANSPOSE", "Conv3DOptions", same(FLOAT, 2), at=[2, 1])
def conv_3d_transpose(b: Builder) -> None:
    """One matrix product gives each input's share for every tap. Each result then sums the shares that land on it."""
    shape, weights, x = tuple(b.integers(0)), b.input(1), b.input(2)
    _check_operands(b, x, weights, 4)
    *kernel, out_channels, _ = weights.shape
    fits = len(shape) == 5 and min(shape) >= 0 and (shape[0], shape[4]) == (x.shape[0], out_channels)
    require(fits, f"with weights {list(weights.shape)}, {list(x.shape)} cannot become {list(shape)}")
    b.limits.check_tensor("the result", shape, FLOAT32.itemsize)
    video, *at, channel = indices(shape)
    inside, cells, taps = TRUE, [], []
    for axis, name in enumerate("DHW"):
        size = x.shape[axis + 1]
        sources, own_taps = _contributions(b, name, size, shape[axis + 1], kernel[axis])
        place = offset_in(sources.shape, (at[axis], index((_SHARE_AXES[axis],), sources.shape[1])))
        source = loaded_at(sources, place)
        inside &= source >= 0
        cells.append(clipped(source, size))
        taps.append(clipped(loaded_at(own_taps, place), kernel[axis]))
    place = offset_in((*x.shape[:4], *kernel, out_channels), (video, *cells, *taps, channel))
    total = select(inside, loaded_at(_shares(b, x, weights), place), 0.0).sum(*_SHARE_AXES)
    if bias := _bias(b, 3, out_channels):
        total = total + loaded(bias, [out_channels])
    b.compute(clamped(total, b.clamp(), FLOAT32), shape)


def _contributions(b: Builder, name: str, size: int, out_size: int, kernel: int) -> tuple[Value, Value]:
    """For each result along an axis, the inputs that reach it, filled up with -1, and the taps by which they do."""
    back, stride, dilation, before = _sliding(b, name, out_size, kernel)
    require(back == size, f"with its strides and padding, an axis of {size} cannot become {out_size}")
    b.limits.check_tensor("the taps of an axis", (out_size, kernel), INT32.itemsize)
    sources, rests = np.divmod(np.arange(out_size)[:, None] + before - np.arange(kernel) * dilation, stride)
    reaches = (rests == 0) & (sources >= 0) & (sources < size)
    taps = (~reaches).argsort(1, kind="stable")[:, : reaches.sum(1).max(initial=1)]
    sources = np.take_along_axis(np.where(reaches, sources, -1), taps, 1)
    return literal(sources.astype(INT32)), literal(taps.astype(INT32))


def _shares(b: Builder, x: Value, weights: Value) -> Value:
    cells, channels, columns = math.prod(x.shape[:4]), x.shape[4], math.prod(weights.shape[:4])
    window, bias = Window(cells, 1, 1, channels, 1, 1, columns), literal(np.zeros(columns, FLOAT32))
    weights = b.reshaped(weights, (columns, 1, 1, channels))
    return _product(b, x, weights, bias, (0, 0), window, Epilogue(FLOAT32), (cells, columns))


def _check_operands(b: Builder, x: Value, weights: Value, channel_axis: int) -> None:
    fits = len(x.shape) == len(weights.shape) == 5 and x.shape[4] == weights.shape[channel_axis]
    require(fits, f"weights {list(weights.shape)} do not fit the input {list(x.shape)}")
    require(0 not in (*x.shape[1:], *weights.shape), "its volumes and weights must not be empty")


def _bias(b: Builder, position: int, channels: int) -> Value | None:
    if not b.has(position):
        return None
    require_type(b, FLOAT, position)
    require(b.input(position).operand.size == channels, f"the bias must be {channels} values")
    return b.input(position)


def _dilation(b: Builder, axis: str) -> int:
    return b.options[f"Dilation{axis}Factor"]


def _sliding(b: Builder, axis: str, size: int, kernel: int) -> Shape:
    stride, dilation, padding = b.options[f"Stride{axis}"], _dilation(b, axis), b.options["Padding"]
    check_window([kernel, stride, dilation], padding)
    b.limits.check_tensor("the dilated kernel", ((kernel - 1) * dilation + 1,), FLOAT32.itemsize)
    return sliding_axis(size, kernel, stride, dilation, padding)
