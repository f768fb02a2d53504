"""Convolutions and fully connected layers, as windows over an image."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ...ir.expr import INT32, call
from ...ir.graph import Value
from ...ir.indexing import Shape
from ...ir.operations import Concat, Window
from ...quantization.profiles import Feature
from ..builder import CURVED_ACTIVATIONS, Builder, literal, loaded
from ..checks import require
from ..file import PACKED_BITS
from ..packed_values import PackedValue
from ..schema.model_generated import ActivationFunctionType, FullyConnectedOptionsWeightsFormat, Padding
from ..table import lowers, same
from .layout import padded, spread_channels
from .products import Filters, convolved, weight_quantization
from .slicing import sliced
from .window import image_channels, leading_padding, output_size, sliding_window

_SIGNED = [(x, weights, x) for x in ("float32", "int8", "int16") for weights in ("int8", "int4")]
_INT2 = [(x, "int2", x) for x in ("float32", "int8", "int16")]
_TYPES = [*same(("float32", "uint8"), 2), *_SIGNED, ("float32", "uint8", "float32")]


@lowers("CONV_2D", "Conv2DOptions", [*_TYPES, _INT2[0]])
def conv_2d(b: Builder) -> None:
    channels, weights = image_channels(b), b.input(1)
    require(len(weights.shape) == 4, f"the weights must have rank 4, not the shape {list(weights.shape)}")
    out_channels, *kernel, depth = weights.shape
    fits = channels > 0 and depth > 0 and channels % depth == 0 and out_channels % (channels // depth) == 0
    require(fits, f"weights {list(weights.shape)} do not fit {channels} input channels")
    window = sliding_window(b, tuple(kernel), out_channels, _dilation(b))
    b.define(_filtered(b, window, weights, 0, window.output_shape))


@lowers(
    "DEPTHWISE_CONV_2D",
    "DepthwiseConv2DOptions",
    [*same(("float32", "uint8"), 2), *_SIGNED[::2], ("int8", "int4", "int8")],
)
def depthwise_conv_2d(b: Builder) -> None:
    """The depth multiplier follows from the shapes. Some converters leave the option at 0."""
    channels, weights = image_channels(b), b.input(1)
    fits = len(weights.shape) == 4 and weights.shape[0] == 1 and channels > 0 and weights.shape[3] % channels == 0
    require(fits, f"weights {list(weights.shape)} do not fit {channels} input channels")
    stated, multiplier = b.options["DepthMultiplier"], weights.shape[3] // channels
    b.profile.needs(Feature.UNSTATED_DEPTH_MULTIPLIER, stated != multiplier)
    if b.input(0).dtype.kind == "f" and weights.dtype.kind != "f":  # only here does LiteRT go by the option
        require(stated in (0, multiplier), f"its depth multiplier is {stated}, and that of its weights {multiplier}")
    window = sliding_window(b, weights.shape[1:3], weights.shape[3], _dilation(b))
    filters = _moved(b, weights, lambda x: b.permuted(x, (3, 1, 2, 0)))
    b.define(_filtered(b, window, filters, 3, window.output_shape))


@lowers("FULLY_CONNECTED", "FullyConnectedOptions", [*_TYPES, *_INT2, ("uint8", "uint8", "int16"), ("int16",) * 3])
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
    if (kind := b.tensor(1).type) in PACKED_BITS:
        parameters = b.tensor(1).quantization
        shares_scale = parameters is not None and parameters.scales.size < units
        b.profile.needs(Feature.ROWS_THAT_SHARE_A_BYTE, depth * PACKED_BITS[kind] % 8)
        b.profile.needs(Feature.ROWS_OF_2_BITS_THAT_SHARE_A_SCALE, kind == "int2" and shares_scale)
    is_shuffled = b.options["WeightsFormat"] != FullyConnectedOptionsWeightsFormat.DEFAULT
    weights = b.reshaped(_unshuffled(b) if is_shuffled else weights, (units, 1, 1, depth))
    window = Window(rows, 1, 1, depth, 1, 1, units)
    y = _filtered(b, window, weights, 0, shape)
    if b.options["FusedActivationFunction"] in CURVED_ACTIVATIONS:
        is_dynamic_range = x.dtype.kind == "f" and weights.dtype.kind != "f"
        require(is_dynamic_range, "only a dynamic-range layer can have TANH or SIGN_BIT as its fused activation")
        is_tanh = b.options["FusedActivationFunction"] == ActivationFunctionType.TANH
        y = b.fused(call("tanh", loaded(y)) if is_tanh else loaded(y).view(INT32) < 0, shape)
    workspaces = (b.subgraph.tensors[index] for index in b.operator.outputs[1:])  # shuffled weights come with one
    b.define(y, *(literal(np.zeros(0, tensor.dtype)) for tensor in workspaces))


@lowers("TRANSPOSE_CONV", "TransposeConvOptions", [*same(("float32", "uint8"), 2), *_SIGNED[::2]], at=[2, 1])
def transpose_conv(b: Builder) -> None:
    _, height, width, _ = b.integers(0)
    _check_transposed_size(b, (height, width))
    filters = Filters(b.input(1), b.tensor(1), 0, b.input(3) if b.has(3) else None)
    b.define(
        transposed_convolution(
            b, 2, filters, (height, width), (b.options["StrideH"], b.options["StrideW"]), b.options["Padding"]
        )
    )


def _check_transposed_size(b: Builder, size: Shape) -> None:
    """The plain convolution with these options must take the result back to the input's size."""
    image, kernel, strides = b.input(2).shape[1:3], b.input(1).shape[1:3], (b.options["StrideH"], b.options["StrideW"])
    require(min(strides) > 0, "sizes and strides must be positive")
    back = tuple(output_size(*axis, b.options["Padding"]) for axis in zip(size, kernel, strides, strict=True))
    require(back == image, f"with its strides and padding, an image of {list(image)} cannot become {list(size)}")


def transposed_convolution(
    b: Builder, position: int, filters: Filters, size: Shape, stride: Shape, padding: int
) -> Value:
    """A plain convolution gives all phases of the stride as channels, which are then spread out and cropped."""
    x, (out_channels, *kernel, channels) = b.input(position), filters.weights.shape
    require(len(x.shape) == 4 == len(kernel) + 2 and x.shape[3] == channels, "the weights do not fit the input")
    require(min(*size, *stride, *kernel) > 0, "sizes and strides must be positive")
    require(
        filters.bias is None or filters.bias.operand.size == out_channels, f"the bias must be {out_channels} values"
    )
    has_gaps = any(k < s for k, s in zip(kernel, stride, strict=True))
    b.profile.needs(Feature.GAPS_IN_A_SAME_TRANSPOSED_CONVOLUTION, has_gaps and padding == Padding.SAME)
    taps = [-(-k // s) for k, s in zip(kernel, stride, strict=True)]
    crops = [leading_padding(n, k, s, padding) for n, k, s in zip(size, kernel, stride, strict=True)]
    pads = [(0, 0), *((0, t * s - k) for t, s, k in zip(taps, stride, kernel, strict=True)), (0, 0)]
    zero = weight_quantization(b, filters)[1] if x.dtype.kind != "f" else 0

    def by_phase(weights: Value) -> Value:
        split = b.reshaped(
            padded(b, weights, pads, zero), (out_channels, taps[0], stride[0], taps[1], stride[1], channels)
        )
        flipped = sliced(b, split, [range(n)[:: -1 if axis in (1, 3) else 1] for axis, n in enumerate(split.shape)])
        return b.reshaped(b.permuted(flipped, (2, 4, 0, 1, 3, 5)), (math.prod(stride) * out_channels, *taps, channels))

    phases = _moved(b, filters.weights, by_phase)
    places = [-(-(crop + n) // s) for crop, n, s in zip(crops, size, stride, strict=True)]
    sizes = *x.shape, *places, phases.shape[0], *taps
    window = replace(Window(*sizes), pad_top=taps[0] - 1, pad_left=taps[1] - 1)
    filters = replace(filters, weights=phases, result_shape=(window.images, *size, out_channels))
    if phases.dtype.kind == "f" and any(after for _, after in pads):
        y = _phase_by_phase(b, position, filters, window, kernel, stride)
    else:
        y = convolved(b, x, b.tensor(position), filters, window, window.output_shape, window.images)
    ranges = (range(crop, crop + n) for crop, n in zip(crops, size, strict=True))
    return sliced(b, spread_channels(b, y, *stride), [range(window.images), *ranges, range(out_channels)])


def _phase_by_phase(
    b: Builder, position: int, filters: Filters, window: Window, kernel: Sequence[int], stride: Shape
) -> Value:
    """Phases with fewer taps leave out the zeros that fill them up, since zero times an infinity is NaN."""
    (_, height, width, depth), channels = filters.weights.shape, window.out_channels // math.prod(stride)
    b.limits.check("loop_turns", math.prod(stride), "the number of phases of the stride")
    parts = []
    for number, phase in enumerate(itertools.product(*map(range, stride))):
        x = b.input(position)
        rows, columns = (len(range(first, k, s)) for first, k, s in zip(phase, kernel, stride, strict=True))
        if rows * columns == 0:  # a gap, which holds only the bias
            x, rows, columns = literal(np.zeros(x.shape, x.dtype)), 1, 1
        own = range(number * channels, (number + 1) * channels)
        ranges = own, range(height - rows, height), range(width - columns, width), range(depth)
        weights = _moved(b, filters.weights, functools.partial(sliced, b, ranges=ranges))
        sizes = {"kernel_height": rows, "kernel_width": columns, "pad_top": rows - 1, "pad_left": columns - 1}
        part = replace(window, out_channels=channels, **sizes)
        parts.append(
            convolved(b, x, b.tensor(position), replace(filters, weights=weights), part, part.output_shape, part.images)
        )
    return b.add(Concat(3), parts, window.output_shape)


def _moved(b: Builder, weights: Value, move: Callable[[Value], Value]) -> Value:
    """Low-bit weights stay packed: their numbers are moved in their stead. So any padding must be 0."""
    is_plain = b.context.is_unrolling or not weights.operand.size  # unrolled turns share one unpacked copy
    if is_plain or not (isinstance(weights, PackedValue) and weights.packed.bits < 8):
        return move(weights)
    b.limits.check_tensor("an unpacked constant", weights.shape, INT32.itemsize)
    numbers = move(literal(np.arange(1, weights.operand.size + 1, dtype=INT32).reshape(weights.shape))).constant
    assert numbers is not None
    return b.packed(weights.packed.taken(numbers))


def _dilation(b: Builder) -> Shape:
    return b.options["DilationHFactor"], b.options["DilationWFactor"]


def _unshuffled(b: Builder) -> Value:
    """SHUFFLED4x16INT8 stores blocks of 4 rows and 16 columns, with the sign bit flipped."""
    stored = b.constant(1)
    units, depth = stored.shape
    fits = (
        b.options["WeightsFormat"] == FullyConnectedOptionsWeightsFormat.SHUFFLED4x16INT8 and b.result.type == "int16"
    )
    require(fits and units % 4 == depth % 16 == 0, "shuffled weights need whole blocks of 4x16 and an int16 result")
    return literal(stored.reshape(-1, depth // 16, 4, 16).transpose(0, 2, 1, 3).reshape(units, depth) ^ 0x80)


def _filtered(b: Builder, window: Window, weights: Value, scale_axis: int, shape: Shape) -> Value:
    bias = b.input(2) if b.has(2) else None
    require(bias is None or bias.operand.size == window.out_channels, f"the bias must be {window.out_channels} values")
    filters = Filters(weights, b.tensor(1), scale_axis, bias)
    return convolved(b, b.input(0), b.tensor(0), filters, window, shape, window.images)
