"""The arithmetic that convolutions and matrix products share: float, quantized, and dynamic-range."""

from dataclasses import dataclass, replace

import numpy as np

from ...ir.dtypes import bfloat16
from ...ir.epilogue import Epilogue
from ...ir.expr import FLOAT32, INT32, Expr
from ...ir.graph import Value
from ...ir.indexing import Shape, divided, indices, offset_in, strides_of
from ...ir.operations import Convolution, DynamicConvolution, View, Window
from ...ir.packed import PackedArray
from ...ir.stages import clamped
from ...quantization.profiles import BlockwiseLayer, DynamicLayer, DynamicQuantMode, Feature, ProductLayer
from ..builder import ACTIVATIONS, Builder, Result, literal, loaded, loaded_at
from ..checks import affine, quantization, require
from ..file import Tensor
from ..packed_values import packed_form
from ..schema.model_generated import TensorType
from .dynamic_range import dequantized_sums, quantized_rows


@dataclass(frozen=True)
class Filters:
    """Weights as [out, height, width, in / groups]. Scales and the bias repeat over the output channels."""

    weights: Value
    stored: Tensor
    scale_axis: int  # of `stored`
    bias: Value | None = None
    result_shape: Shape | None = None  # of the operator, where it is not the window's


def convolved(b: Builder, x: Value, source: Tensor, filters: Filters, window: Window, shape: Shape, runs: int) -> Value:
    """A dynamic-range input is quantized in `runs` equal parts, each of which gives as much of the result."""
    require(filters.weights.operand.size, "the weights must not be empty")
    if 0 in shape:
        return b.add(View(), [x], shape)
    if b.operator.name != "BATCH_MATMUL":
        b.profile.needs(Feature.WEIGHTS_AT_RUN_TIME, not filters.weights.operand.shared or filters.stored.sparsity)
    if filters.stored.blocks and x.dtype.kind == "f" and b.operator.name == "FULLY_CONNECTED":
        return _blockwise(b, x, filters, window, shape)
    if x.dtype.kind == "f" and filters.weights.dtype.kind != "f":
        return _dynamic_range(b, x, filters, window, shape, runs)
    bias, zero_points, epilogue = arithmetic_of(b, x, source, filters, window.out_channels, window)
    if epilogue.rounding and (second := b.profile.second_rounding(_product_layer(b, source, filters, window, bias))):
        first = Epilogue(np.dtype(np.int16), rounding=epilogue.rounding)
        between = _product(b, x, filters.weights, bias, zero_points, window, first, shape)
        return b.elementwise(replace(epilogue, rounding=second), [between], len(shape) - 1)
    return _product(b, x, filters.weights, bias, zero_points, window, epilogue, shape)


def arithmetic_of(
    b: Builder, x: Value, source: Tensor, filters: Filters, channels: int, window: Window | None = None
) -> tuple[Value, tuple[int, int], Epilogue]:
    """The bias, the zero points of both factors, and what happens to the sums."""
    bias, zero_points = _bias(b, filters, x, channels), (0, 0)
    epilogue = Epilogue(b.result.dtype, clamp=b.clamp())
    if x.dtype.kind == "f" and b.operator.name == "BATCH_MATMUL":  # with no activation, nothing keeps it finite
        epilogue = Epilogue(b.result.dtype)
    elif x.dtype.kind == "f":
        b.profile.needs(Feature.WEIGHTS_AT_RUN_TIME, bias.constant is None)
    elif b.result.type == "int32":  # the bare sums
        zero_points = affine(source).zero_point, weight_quantization(b, filters)[1]
    else:
        _check_integer_bias(b, filters)
        layer = _product_layer(b, source, filters, window, bias)
        if filters.bias is None and not b.profile.sums_wide(layer):
            bias = literal(np.zeros(channels, INT32))
        epilogue = Epilogue(layer.y.dtype, None, b.profile.convolution(layer), layer.y.zero_point, b.clamp())
        zero_points = layer.x.zero_point, layer.weight_zero_point
        b.note(b.profile.convolution_caveat(layer))
    return bias, zero_points, epilogue


def _product_layer(b: Builder, source: Tensor, filters: Filters, window: Window | None, bias: Value) -> ProductLayer:
    x, y = affine(source, allow_zero_scale=True), affine(b.result)
    scales, zero_point = weight_quantization(b, filters)
    is_wide = bias.dtype == np.int64
    return ProductLayer(
        b.operator.name,
        x,
        y,
        result_shape=filters.result_shape or (window.output_shape if window else ()),
        window=window,
        weight_scales=np.resize(scales, bias.operand.size) if scales.size > 1 else scales,
        weight_zero_point=zero_point,
        weight_type=filters.stored.type,
        weight_shape=filters.weights.shape,
        read_weights=lambda: filters.weights.constant,
        is_wide=is_wide,
        states_wide=b.options["QuantizedBiasType"] == TensorType.INT64 or (is_wide and filters.bias is not None),
        is_sparse=bool(filters.stored.sparsity),
        is_shuffled=bool(b.options["WeightsFormat"]),
    )


def _product(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    zero_points: tuple[int, int],
    window: Window,
    epilogue: Epilogue,
    shape: Shape,
) -> Value:
    # A Convolution packs a copy of its weights, which each turn of a loop would repeat.
    if not weights.operand.shared or bias.constant is None or b.context.is_unrolling:
        groups, strides = window.channels // weights.shape[3], strides_of(weights.shape)
        dynamic = DynamicConvolution(window, groups, strides, epilogue, True, *zero_points)
        return b.add(dynamic, [x, weights, bias], shape, epilogue.dtype)
    operation = Convolution(
        window, _centered(weights, zero_points[1]), zero_points[0], replace(epilogue, bias=bias.constant)
    )
    return b.add(operation, [x], shape, epilogue.dtype)


def _centered(weights: Value, zero_point: int) -> PackedArray:
    """Constant weights as a Convolution has them. Nothing is copied."""
    packed = packed_form(weights)
    if weights.dtype.kind == "f":
        return packed
    dtype = np.dtype(np.int16 if weights.dtype.itemsize == 1 else np.int32)
    return replace(packed, dtype=dtype, zero_points=np.array([zero_point], dtype) if zero_point else None)


def _check_integer_bias(b: Builder, filters: Filters) -> None:
    """No kernel uses the bias's scale, but XNNPACK takes only a constant that has one."""
    if filters.bias is not None:
        parameters = b.tensor(3 if b.operator.name == "TRANSPOSE_CONV" else 2).quantization
        b.profile.needs(Feature.WEIGHTS_AT_RUN_TIME, filters.bias.constant is None)
        b.profile.needs(Feature.INTEGERS_WITHOUT_A_SCALE, parameters is None or parameters.zero_points.any())


def _bias(b: Builder, filters: Filters, x: Value, channels: int) -> Value:
    dtypes: list[type] = [np.float32] if x.dtype.kind == "f" else [np.int32]
    if x.dtype == np.int16:
        dtypes = [np.int32] if b.options["QuantizedBiasType"] == TensorType.INT32 else [np.int64, np.int32]
    if (bias := filters.bias) is None:
        return literal(np.zeros(channels, dtypes[0]))
    require(bias.dtype in dtypes, f"the bias must be {np.dtype(dtypes[0])}, not {bias.dtype}")
    count = bias.operand.size
    return b.strided(bias, (channels // count, count), (0, 1), result_shape=(channels,))


def weight_quantization(b: Builder, filters: Filters) -> tuple[np.ndarray, int]:
    weights, is_signed = quantization(filters.stored, allow_zero_scale=True), filters.weights.dtype.kind == "i"
    if weights.scales.size > 1:
        require(weights.axis == filters.scale_axis, f"the weights' scales must be on axis {filters.scale_axis}")
        require(is_signed, "weights with a scale for each channel must be signed")
    if is_signed and (weights.scales.size > 1 or b.operator.name not in ("FULLY_CONNECTED", "BATCH_MATMUL")):
        require(not weights.zero_points.any(), "these int8 weights must have the zero point 0")
    b.profile.check_weights(
        b.operator.name, filters.stored.type, int(weights.zero_points[0]), weights.stated_axis, weights.scales.size
    )
    return weights.scales, int(weights.zero_points[0])


def _dynamic_range(b: Builder, x: Value, filters: Filters, window: Window, shape: Shape, runs: int) -> Value:
    """The layer multiplies bytes. The zero point's share, which only a run knows, comes off its sums afterwards."""
    parameters = quantization(filters.stored, allow_zero_scale=True)
    is_centred = filters.stored.type == "uint8" or not parameters.zero_points.any()
    require(is_centred, "dynamic-range weights must have the zero point 0")
    is_by_channel = parameters.scales.size == 1 or parameters.axis == filters.scale_axis
    require(is_by_channel, f"the weights' scales must be on axis {filters.scale_axis}")
    mode, scaling = b.profile.dynamic_range(_described(b, filters, window))
    b.note(b.profile.dynamic_range_caveat)
    if mode == DynamicQuantMode.XNNPACK and b.operator.name == "CONV_2D" and _runs_as_matrix_product(b, filters):
        runs = window.places
    length = x.operand.size // runs
    values = [each for each in quantized_rows(loaded(x, (runs, length)), length, mode) if each is not None]
    results: list[Result] = [((runs, length), np.int8), ((runs,), FLOAT32), ((runs,), INT32)]
    stored, step, *zero_point = b.fused_all(values, results[: len(values)])
    weights = b.context.once((filters.weights, "signed"), lambda: _signed(b, filters.weights))
    if _takes_patches(window, weights):
        stored, weights, window = _as_patches(b, stored, weights, window)
    sums = _sums(b, stored, weights, window)
    run = divided(offset_in(sums.shape, indices(sums.shape)), sums.operand.size // runs)[0]
    centered = loaded(sums)
    if zero_point:
        weight_sums = b.context.once((weights, window), lambda: _weight_sums(b, weights, window))
        centered -= loaded_at(zero_point[0], run) * loaded(weight_sums)
    channels = window.out_channels
    scales = b.context.once((filters.stored, channels), lambda: literal(np.resize(parameters.scales, channels)))
    y = dequantized_sums(
        centered, loaded_at(step, run), loaded(scales), loaded(_bias(b, filters, x, channels)), scaling, channels
    )
    return b.fused(_activated(b, y), shape)


def _takes_patches(window: Window, weights: Value) -> bool:
    """Whether the window's places tile the image, as in the first layer of a vision transformer."""
    kernel = window.kernel_height, window.kernel_width
    is_dense = weights.shape[3] == window.channels and window.dilation_y == window.dilation_x == 1
    covers = (window.out_height * kernel[0], window.out_width * kernel[1]) == (window.height, window.width)
    are_apart = kernel == (window.stride_y, window.stride_x) and not any(window.pads)
    return window.taps > 1 and is_dense and covers and are_apart


def _as_patches(b: Builder, x: Value, weights: Value, window: Window) -> tuple[Value, Value, Window]:
    """The same layer as a pointwise one, with a patch for each pixel."""
    depth, size = window.taps * window.channels, (window.out_height, window.out_width)
    shape = window.images * size[0], window.kernel_height, size[1], window.kernel_width * window.channels
    pointwise = Window(window.images, *size, depth, *size, window.out_channels)
    return b.permuted(x, (0, 2, 1, 3), shape), b.reshaped(weights, (window.out_channels, 1, 1, depth)), pointwise


def _blockwise(b: Builder, x: Value, filters: Filters, window: Window, shape: Shape) -> Value:
    """The bytes of a row, as floats, multiply the real weights. Only the order of the float sum is not LiteRT's."""
    tensor, (rows, depth) = filters.stored, (window.images, window.channels)
    blocks = tensor.blocks
    assert blocks is not None
    require(np.isfinite(blocks.scales).all(), f"tensor {tensor.name!r} has a scale that is not finite")
    asks_asymmetric, units = bool(b.options["AsymmetricQuantizeInputs"]), window.out_channels
    layer = BlockwiseLayer(tensor.type, units, depth, blocks.size, blocks.has_shape, asks_asymmetric)
    mode, scales = b.profile.blockwise(layer, blocks.scales)
    b.note(b.profile.dynamic_range_caveat)
    stored, step, zero_point = quantized_rows(loaded(x, (rows, depth)), depth, mode)
    centered = stored if zero_point is None else stored - zero_point
    whole, steps = b.fused_all([centered, step], [((rows, depth), np.float16), ((rows,), FLOAT32)])
    real = replace(tensor.dequantized, shape=filters.weights.shape, scales=scales)
    real = replace(real, dtype=np.dtype(np.float16)) if _fits_float16(real) else real
    sums = b.add(Convolution(window, real, 0, Epilogue(FLOAT32)), [whole], (rows, units), FLOAT32)
    y = loaded(sums) * loaded(steps, (rows, 1)) + loaded(_bias(b, filters, x, units))
    return b.fused(_activated(b, y), shape)


def _fits_float16(weights: PackedArray) -> bool:
    """A 4-bit code times a float16 scale of 8 significant bits, which is what the quantizer writes, has at most 11."""
    scales = weights.scales
    if scales is None or scales.dtype != np.float16 or weights.bits > 4 or weights.zero_points is not None:
        return False
    wide = scales.astype(FLOAT32)
    return bool(np.abs(wide).max() < 2**12 and (wide.astype(bfloat16()) == wide).all())


def _activated(b: Builder, y: Expr) -> Expr:
    bounds = b.clamp()
    if b.operator.name in ("FULLY_CONNECTED", "BATCH_MATMUL"):  # these keep infinities
        bounds = ACTIVATIONS.get(b.options["FusedActivationFunction"], (-np.inf, np.inf))
    return clamped(y, bounds, FLOAT32)


def _described(b: Builder, filters: Filters, window: Window) -> DynamicLayer:
    name, parameters = b.operator.name, quantization(filters.stored, allow_zero_scale=True)
    is_grouped = name == "CONV_2D" and window.channels > filters.weights.shape[3]
    if name == "CONV_2D":
        is_asymmetric = is_grouped or (parameters.scales != parameters.scales[0]).any()
    elif name in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"):
        is_asymmetric = True
    else:
        is_asymmetric = b.options["AsymmetricQuantizeInputs"]
    return DynamicLayer(
        name,
        bool(is_asymmetric),
        is_grouped,
        weight_type=filters.stored.type,
        depth=filters.weights.shape[3],
        scales=tuple(parameters.scales.tolist()),
    )


def _runs_as_matrix_product(b: Builder, filters: Filters) -> bool:
    """XNNPACK takes such a convolution for a fully connected layer, whose rows are the pixels."""
    is_pointwise = filters.weights.shape[1:] == (1, 1, b.input(0).shape[3])
    return is_pointwise and b.options["StrideH"] == b.options["StrideW"] == 1


def _signed(b: Builder, weights: Value) -> Value:
    """Old converters labelled these int8 weights uint8."""
    if weights.dtype == np.int8:
        return weights
    return b.fused(loaded(weights), weights.shape, np.int8)


def _sums(b: Builder, x: Value, weights: Value, window: Window) -> Value:
    zeros = literal(np.zeros(window.out_channels, np.int32))
    return _product(b, x, weights, zeros, (0, 0), window, Epilogue(zeros.dtype), window.output_shape)


def _weight_sums(b: Builder, weights: Value, window: Window) -> Value:
    """For each place and channel, the sum of the weights that lie over the image. Only padding makes places differ."""
    if not any(window.pads) and weights.operand.shared:
        return literal(packed_form(weights).code_sums())
    if not any(window.pads):
        rows = b.reshaped(weights, (window.out_channels, weights.operand.size // window.out_channels))
        return b.fused(loaded(rows).sum(-1), (window.out_channels,), np.int32)
    image = replace(window, images=1)
    return _sums(b, literal(np.ones(image.input_shape, np.int8)), weights, image)
