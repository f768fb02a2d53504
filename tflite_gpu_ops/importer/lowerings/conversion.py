"""From one type to another, and to and from the frequency domain."""

from dataclasses import replace

import numpy as np
import torch

from ...ir.epilogue import Epilogue
from ...ir.expr import INT64, Expr, is_computable, select
from ...ir.graph import Value
from ...ir.rounding import FixedPoint, Unrounded
from ...quantization.profiles import Feature
from ..builder import Builder, loaded
from ..checks import affine, quantization, require
from ..file import PACKED_BITS, Quantization
from ..packed_values import packed_form
from ..table import ANY, lowers
from .vector_loops import by_loop, mapped

_INTEGERS = "int8", "uint8", "int16"


@lowers(
    "QUANTIZE",
    "QuantizeOptions",
    [*((x, y) for x in ("float32", "int32", *_INTEGERS) for y in _INTEGERS), ("int16", "int32"), ("int8", "int32")],
)
def quantize(b: Builder) -> None:
    x, dtype = b.input(0), b.result.dtype
    if x.dtype.kind == "f":
        result = quantization(b.result)
        if result.scales.size == 1:
            return b.define(mapped(b, x, b.profile.quantize(affine(b.result), x.operand.size)))
        epilogue = Epilogue(dtype, rounding=b.profile.quantize_by_channel(result.scales), zero_point=result.zero_points)
        return b.define(b.elementwise(epilogue, [x], _channel_axis(b, result)))
    source, target = affine(b.tensor(0)), affine(b.result)

    def requantized(rounding: FixedPoint) -> Value:
        if x.dtype.itemsize == dtype.itemsize == 1:
            return b.looked_up(x, target.stored(rounding(source.centered_values)))
        bias = np.array([-source.zero_point], np.int32)
        return b.elementwise(Epilogue(dtype, bias, rounding, target.zero_point), [x])

    b.define(by_loop(b, b.profile.requantize(source, target, x.operand.size), requantized))


@lowers("DEQUANTIZE", "DequantizeOptions", [(x, "float32") for x in ("float16", *PACKED_BITS, *_INTEGERS)])
def dequantize(b: Builder) -> None:
    """Stored weights stay as they are, until their reader needs them as floats."""
    x, tensor, dtype = b.input(0), b.tensor(0), b.result.dtype
    if tensor.blocks:
        return b.define(b.context.once(b.operator, lambda: b.packed(tensor.dequantized)))
    epilogue, axis, zero_points, scales = Epilogue(dtype), None, None, None
    if x.dtype.kind != "f":
        source = quantization(tensor, allow_zero_scale=True)
        if source.scales.size == 1 and not x.operand.shared:
            return b.define(mapped(b, x, b.profile.dequantize(affine(tensor, allow_zero_scale=True), x.operand.size)))
        epilogue = Epilogue(dtype, -source.zero_points.astype(np.int32), Unrounded(source.scales))
        axis, scales = _channel_axis(b, source), source.scales
        zero_points = source.zero_points.astype(np.int32) if source.zero_points.any() else None
    is_stored = tensor.stored is not None and x.operand.shared and x.operand.size
    is_filter = tensor.type in PACKED_BITS and axis == 3 and len(x.shape) == 4 and x.shape[0] == 1
    if is_stored and is_filter:  # a scale for each value, until the depthwise layer puts the channels first
        zero_points, scales = (
            each if each is None else np.resize(each, x.operand.size) for each in (zero_points, scales)
        )
    if is_stored and (is_filter or not axis):
        real = replace(packed_form(x), dtype=dtype, zero_points=zero_points, scales=scales)
        return b.define(b.context.once((b.operator, x), lambda: b.packed(real)))
    b.define(b.context.once((b.operator, x), lambda: b.elementwise(epilogue, [x], axis)))


@lowers("CAST", "", [(x, y) for x in (*ANY, *PACKED_BITS) for y in ANY])
def cast(b: Builder) -> None:
    """Floats are cut towards zero. They saturate at the ends of an integer's range."""
    x, dtype = b.input(0), b.result.dtype
    if x.dtype == dtype:
        return b.define(x)
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = b.extern(torch.real, [x], x.shape, np.zeros((), x.dtype).real.dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        signed = dtype if is_computable(dtype) else INT64
        x = b.fused(_saturated(loaded(x), dtype, b.profile.floats.casts_nan_to_zero), x.shape, signed)
    if x.dtype != dtype:
        is_plain = is_computable(x.dtype) and is_computable(dtype)
        x = b.fused(loaded(x), x.shape) if is_plain else b.extern(lambda x: x, [x], x.shape)
    b.define(x)


def _saturated(x: Expr, dtype: np.dtype, casts_nan_to_zero: bool) -> Expr:
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    whole = x.cast(dtype if is_computable(dtype) else INT64, fits=True)
    inside = select(x <= float(low), low, select(x >= float(high), high, whole))
    return select(x != x, 0 if casts_nan_to_zero else high, inside)


@lowers("RFFT2D", "", [("float32", "complex64")])
def rfft_2d(b: Builder) -> None:
    x, (height, width) = b.input(0), b.integers(1)
    require(len(x.shape) >= 2 and min(height, width, x.operand.size) > 0, "its sizes must be positive")
    shape = *x.shape[:-2], height, width // 2 + 1
    b.define(b.extern(lambda x: torch.fft.rfft2(x.double(), (height, width)), [x], shape))


@lowers("COMPLEX_ABS", "", [("complex64", "float32")])
@lowers("REAL", "", [("complex64", "float32")])
@lowers("IMAG", "", [("complex64", "float32")])
def complex_part(b: Builder) -> None:
    function = {"COMPLEX_ABS": torch.abs, "REAL": torch.real, "IMAG": torch.imag}[b.operator.name]
    b.define(b.extern(function, [b.input(0)], b.input(0).shape))


def _channel_axis(b: Builder, parameters: Quantization) -> int | None:
    count, axis, shape = parameters.scales.size, parameters.axis, b.input(0).shape
    if count == 1:
        return None
    b.profile.needs(Feature.CONVERSION_BY_CHANNEL)
    require(shape[axis : axis + 1] == (count,), f"{count} scales do not fit axis {axis} of {list(shape)}")
    return axis
