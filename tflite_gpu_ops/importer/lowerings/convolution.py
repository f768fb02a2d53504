"""CONV_2D, DEPTHWISE_CONV_2D and FULLY_CONNECTED."""

from collections.abc import Callable

import numpy as np
from tflite import FullyConnectedOptionsWeightsFormat

from ...arithmetic.epilogue import Epilogue
from ...arithmetic.profiles import Affine
from ...arithmetic.rounding import Rounding
from ...graph.graph import Value
from ...operations import Convolution, DynamicConvolution, Shape, Window, strides_of
from ..builder import Builder, affine, lowers, quantization, require
from .window import image_channels, sliding_window

_TYPES = [(name,) * 3 for name in ("float32", "int8", "uint8")]


@lowers("CONV_2D", "Conv2DOptions", _TYPES)
def conv_2d(b: Builder) -> None:
    channels, weights = image_channels(b), b.input(1)
    require(len(weights.shape) == 4, f"the weights must have rank 4, not the shape {list(weights.shape)}")
    out_channels, *kernel, depth = weights.shape
    fits = channels > 0 and depth > 0 and channels % depth == 0 and out_channels % (channels // depth) == 0
    require(fits, f"weights {list(weights.shape)} do not fit {channels} input channels")
    window = sliding_window(b, tuple(kernel), out_channels, _dilation(b))
    _emit(b, window, weights, channels // depth, b.profile.convolution, window.output_shape)


@lowers("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", _TYPES)
def depthwise_conv_2d(b: Builder) -> None:
    """The depth multiplier follows from the shapes. LiteRT ignores the option, which some converters leave at 0."""
    channels, weights = image_channels(b), b.input(1)
    fits = len(weights.shape) == 4 and weights.shape[0] == 1 and channels > 0 and weights.shape[3] % channels == 0
    require(fits, f"weights {list(weights.shape)} do not fit {channels} input channels")
    window = sliding_window(b, weights.shape[1:3], weights.shape[3], _dilation(b))
    _emit(b, window, weights, channels, b.profile.convolution, window.output_shape, weights_last=True)


@lowers("FULLY_CONNECTED", "FullyConnectedOptions", [*_TYPES, ("uint8", "uint8", "int16")])
def fully_connected(b: Builder) -> None:
    x, weights = b.input(0), b.input(1)
    fits = len(weights.shape) == 2 and weights.shape[1] > 0 and x.operand.size % weights.shape[1] == 0
    require(fits, f"weights {list(weights.shape)} do not fit the input {list(x.shape)}")
    units, depth = weights.shape
    rows = x.operand.size // depth
    shape: Shape = rows, units
    if b.options["KeepNumDims"]:
        require(x.shape[-1:] == (depth,), f"with keep_num_dims the input {list(x.shape)} must end in {depth}")
        shape = *x.shape[:-1], units
    rounding = b.profile.fully_connected
    if b.options["WeightsFormat"] != FullyConnectedOptionsWeightsFormat.DEFAULT:
        weights, rounding = _unshuffled(b), b.profile.convolution
    _emit(b, Window(rows, 1, 1, depth, 1, 1, units), weights, 1, rounding, shape)


def _dilation(b: Builder) -> Shape:
    return b.options["DilationHFactor"], b.options["DilationWFactor"]


def _unshuffled(b: Builder) -> Value:
    """SHUFFLED4x16INT8 stores blocks of 4 rows and 16 columns, with the sign bit flipped."""
    stored = b.constant(1, "a shuffled matrix")
    units, depth = stored.shape
    fits = (
        b.options["WeightsFormat"] == FullyConnectedOptionsWeightsFormat.SHUFFLED4x16INT8 and b.result.type == "int16"
    )
    require(fits and units % 4 == depth % 16 == 0, "shuffled weights need whole blocks of 4x16 and an int16 result")
    weights = stored.reshape(-1, depth // 16, 4, 16).transpose(0, 2, 1, 3).reshape(units, depth) ^ 0x80
    return Value(weights.shape, weights.dtype, weights)


def _emit(
    b: Builder,
    window: Window,
    weights: Value,
    groups: int,
    rounding_for: Callable[[Affine, np.ndarray, Affine], Rounding],
    shape: Shape,
    weights_last: bool = False,
) -> None:
    x, bias = b.input(0), _bias(b, window.out_channels)
    rounding, zero_point, weight_zero_point, out_zero_point = None, 0, 0, 0
    if x.dtype.kind != "f":
        source, result = affine(b.tensor(0), allow_zero_scale=True), affine(b.result)
        scales, weight_zero_point = _weight_quantization(b, axis=3 if weights_last else 0)
        rounding, zero_point, out_zero_point = (
            rounding_for(source, scales, result),
            source.zero_point,
            result.zero_point,
        )

    if weights.constant is None or bias.constant is None:
        epilogue = Epilogue(b.result.dtype, None, rounding, out_zero_point, b.clamp())
        strides = strides_of(
            (window.out_channels, window.kernel_height, window.kernel_width, window.channels // groups)
        )
        if weights_last:
            strides = 1, window.kernel_width * window.out_channels, window.out_channels, 1
        dynamic = DynamicConvolution(window, groups, strides, epilogue, True, zero_point, weight_zero_point)
        b.emit(dynamic, [x, weights, bias], shape)
        return
    filters = weights.constant.transpose(3, 1, 2, 0) if weights_last else weights.constant
    filters = filters.reshape(window.out_channels, window.kernel_height, window.kernel_width, window.channels // groups)
    if rounding:
        filters = filters.astype(np.int16) - weight_zero_point
    epilogue = Epilogue(b.result.dtype, bias.constant, rounding, out_zero_point, b.clamp())
    b.emit(Convolution(window, filters, zero_point, epilogue), [x], shape)


def _bias(b: Builder, channels: int) -> Value:
    dtype = np.dtype(np.float32 if b.result.type == "float32" else np.int32)
    if not b.has(2):
        return Value((channels,), dtype, np.zeros(channels, dtype))
    bias = b.input(2)
    fits = bias.dtype == dtype and bias.operand.size == channels
    require(fits, f"the bias must be {channels} values of {dtype}, not {bias.dtype} {list(bias.shape)}")
    return bias if bias.constant is None else Value((channels,), dtype, bias.constant.ravel())


def _weight_quantization(b: Builder, axis: int) -> tuple[np.ndarray, int]:
    weights = quantization(b.tensor(1), allow_zero_scale=True)
    if weights.scales.size > 1:
        fits = b.tensor(1).type == "int8" and weights.axis == axis and b.tensor(1).shape == b.input(1).shape
        require(fits, f"weights with a scale for each channel must be int8, with the scales on axis {axis}")
    if b.tensor(1).type == "int8" and (weights.scales.size > 1 or b.operator.name != "FULLY_CONNECTED"):
        require(not weights.zero_points.any(), "these int8 weights must have the zero point 0")
    return weights.scales, int(weights.zero_points[0])
