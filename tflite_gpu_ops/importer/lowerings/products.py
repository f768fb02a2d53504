"""The arithmetic that convolutions and matrix products share: float, quantized, and dynamic-range."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ...ir.epilogue import Epilogue
from ...ir.graph import Value
from ...ir.operations import Convolution, DynamicConvolution, Shape, View, Window, strides_of
from ...quantization.profiles import DynamicQuantMode
from ..builder import Builder, literal
from ..checks import affine, quantization, require
from ..file import Tensor
from ..schema.model_generated import TensorType


@dataclass(frozen=True)
class Filters:
    """Weights as [out, height, width, in / groups]. Scales and the bias repeat over the output channels."""

    weights: Value
    stored: Tensor
    scale_axis: int  # of `stored`
    bias: Value | None = None
    rounds_as: str | None = None  # another operator


def convolved(b: Builder, x: Value, source: Tensor, filters: Filters, window: Window, shape: Shape, runs: int) -> Value:
    """A dynamic-range input is quantized in `runs` equal parts, each of which gives as much of the result."""
    require(filters.weights.operand.size, "the weights must not be empty")
    if 0 in shape:
        return b.add(View(), [x], shape)
    if x.dtype.kind == "f" and filters.weights.dtype.kind != "f":
        return _dynamic_range(b, x, filters, window, shape, runs)
    bias, zero_points = _bias(b, filters, x, window.out_channels), (0, 0)
    epilogue = Epilogue(b.result.dtype, clamp=b.clamp())
    if b.result.type == "int32":  # the bare sums
        zero_points = affine(source).zero_point, weight_quantization(b, filters)[1]
    elif x.dtype.kind != "f":
        inner, result = affine(source, allow_zero_scale=True), affine(b.result)
        scales, weight_zero_point = weight_quantization(b, filters)
        scales = np.resize(scales, window.out_channels) if scales.size > 1 else scales
        rounding = b.profile.convolution(
            filters.rounds_as or b.operator.name, inner, scales, result, bias.dtype == np.int64
        )
        epilogue, zero_points = (
            Epilogue(result.dtype, None, rounding, result.zero_point, b.clamp()),
            (inner.zero_point, weight_zero_point),
        )
    return _product(b, x, filters.weights, bias, zero_points, window, epilogue, shape)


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
    if weights.constant is None or bias.constant is None or b.context.is_unrolling:
        groups, strides = window.channels // weights.shape[3], strides_of(weights.shape)
        dynamic = DynamicConvolution(window, groups, strides, epilogue, True, *zero_points)
        return b.add(dynamic, [x, weights, bias], shape, epilogue.dtype)
    array = weights.constant if weights.dtype.kind == "f" else weights.constant.astype(np.int32) - zero_points[1]
    array = array.astype(np.int16) if weights.dtype.itemsize == 1 else array
    operation = Convolution(window, array, zero_points[0], replace(epilogue, bias=bias.constant))
    return b.add(operation, [x], shape, epilogue.dtype)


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
    """Whole numbers in float32, which the float kernels multiply without error."""
    scales, name = quantization(filters.stored, allow_zero_scale=True).scales, b.operator.name
    has_own_scales = (scales != scales[0]).any() or window.channels > filters.weights.shape[3]
    asks = b.options["AsymmetricQuantizeInputs"] if name != "CONV_2D" else has_own_scales
    mode = b.profile.hybrid(asks or name in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"))
    if mode == DynamicQuantMode.XNNPACK and name == "CONV_2D" and window.is_pointwise:
        runs = window.places
    rows, bounds = b.reshaped(x, (runs, x.operand.size // runs)), b.clamp()
    steps, step = b.formulas(lambda x: quantized_rows(x, mode), [rows], [(rows.shape, x.dtype), ((runs, 1), x.dtype)])
    stored = filters.weights
    weights = b.context.once(
        (stored, "real"), lambda: b.formula(lambda w: w.view(torch.int8), [stored], stored.shape, np.float32)
    )
    zeros = literal(np.zeros(window.out_channels, np.float32))
    totals = _product(b, steps, weights, zeros, (0, 0), window, Epilogue(x.dtype), window.output_shape)
    scales_first = name == "CONV_2D" and has_own_scales

    def scaled(totals: torch.Tensor, step: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        step = step.expand(runs, totals.numel() // runs).reshape(totals.shape)
        return ((totals * scales * step if scales_first else totals * (step * scales)) + bias).clamp(*bounds)

    by_channel = literal(np.resize(scales, window.out_channels)), _bias(b, filters, x, window.out_channels)
    return b.formula(scaled, [totals, step, *by_channel], shape)


def quantized_rows(x: torch.Tensor, mode: DynamicQuantMode) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row as int8 values less their zero point, and the size of its step."""
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    high = torch.where(low == high, 1, high)
    # Constants are tensors here, since torch would multiply by a number's reciprocal.
    if mode == DynamicQuantMode.SYMMETRIC:
        reach, levels = torch.maximum(high, -low), torch.full_like(low, 127)
        return _away(x * (levels / reach)).clamp(-127, 127), reach / levels
    if mode == DynamicQuantMode.XNNPACK:
        factor = torch.full_like(low, 255) / (high - low)
        low, high = low * factor, high * factor
        zero = torch.where((low - 128) + (high + 127) > 0, -128 - low, 127 - high).clamp(-128, 127).round()
        return ((x * factor).round() + zero).clamp(-128, 127) - zero, factor.reciprocal()
    step = (high.double() - low) / torch.full_like(low, 255)
    low, high = low / step, high / step
    zero = _away(torch.where(128 - low < 127 + high, -128 - low, 127 - high).clamp(-128, 127)).float()
    scaled, in_vectors = x * step.float().reciprocal(), x.shape[-1] // 8 * 8  # LiteRT rounds its last few values later
    stored = torch.cat([_away(scaled[..., :in_vectors]) + zero, _away(scaled[..., in_vectors:] + zero)], -1)
    return stored.clamp(-128, 127) - zero, step.float()


def _away(x: torch.Tensor) -> torch.Tensor:
    return x.trunc() + (2 * x.frac()).trunc()
