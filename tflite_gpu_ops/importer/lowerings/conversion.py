"""From one type to another, and to and from the frequency domain."""

import numpy as np
import torch

from ...ir.epilogue import Epilogue
from ...ir.meanings import Cast
from ...ir.operations import Elementwise
from ...ir.rounding import Unrounded
from ...quantization.profiles import Feature
from ..builder import Builder
from ..checks import affine, quantization, require
from ..file import Quantization
from ..table import ANY, lowers
from .lookup import looked_up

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
        epilogue = Epilogue(dtype, rounding=b.profile.quantize(result.scales), zero_point=result.zero_points)
        b.emit(Elementwise(epilogue, _channel_axis(b, result)), [x], x.shape)
        return
    source, target = affine(b.tensor(0)), affine(b.result)
    rounding = b.profile.requantize(source, target)
    if x.dtype.itemsize == dtype.itemsize == 1:
        return b.define(looked_up(b, x, target.stored(rounding(source.steps))))
    b.emit(
        Elementwise(Epilogue(dtype, np.array([-source.zero_point], np.int32), rounding, target.zero_point)),
        [x],
        x.shape,
    )


@lowers("DEQUANTIZE", "DequantizeOptions", [(x, "float32") for x in ("float16", "int4", *_INTEGERS)])
def dequantize(b: Builder) -> None:
    x, dtype = b.input(0), b.result.dtype
    if x.dtype.kind == "f":
        operation = Elementwise(Epilogue(dtype))
    else:
        source = quantization(b.tensor(0), allow_zero_scale=True)
        epilogue = Epilogue(dtype, -source.zero_points.astype(np.int32), Unrounded(source.scales))
        operation = Elementwise(epilogue, _channel_axis(b, source))
    b.define(b.context.once((b.operator, x), lambda: b.add(operation, [x], x.shape)))


@lowers("CAST", "", [(x, y) for x in (*ANY, "int4") for y in ANY])
def cast(b: Builder) -> None:
    """Floats are cut towards zero. They saturate at the ends of an integer's range."""
    x, dtype = b.input(0), b.result.dtype
    if x.dtype == dtype:
        return b.define(x)
    casts_nan_to_zero = b.profile.floats.casts_nan_to_zero

    def converted(x: torch.Tensor) -> torch.Tensor:
        x = x.real if x.is_complex() else x
        if not (x.is_floating_point() and dtype.kind in "iu"):
            return x
        return _saturated(x.float() if x.dtype == torch.float16 else x, dtype, casts_nan_to_zero)

    b.define(b.formula(converted, [x], x.shape, meaning=Cast()))


def _saturated(x: torch.Tensor, dtype: np.dtype, casts_nan_to_zero: bool) -> torch.Tensor:
    """Only floats that fit are converted, because devices differ on the others."""
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    is_high = x >= float(high) if casts_nan_to_zero else ~(x < float(high))
    is_low = x <= float(low)
    whole = x.masked_fill(is_high | is_low | x.isnan(), 0).long()
    return whole.masked_fill(is_high, high).masked_fill(is_low, low)


@lowers("RFFT2D", "", [("float32", "complex64")])
def rfft_2d(b: Builder) -> None:
    x, (height, width) = b.input(0), b.integers(1)
    require(len(x.shape) >= 2 and min(height, width, x.operand.size) > 0, "its sizes must be positive")
    shape = *x.shape[:-2], height, width // 2 + 1
    b.define(b.formula(lambda x: torch.fft.rfft2(x.double(), (height, width)), [x], shape))


@lowers("COMPLEX_ABS", "", [("complex64", "float32")])
@lowers("REAL", "", [("complex64", "float32")])
@lowers("IMAG", "", [("complex64", "float32")])
def complex_part(b: Builder) -> None:
    function = {"COMPLEX_ABS": torch.abs, "REAL": torch.real, "IMAG": torch.imag}[b.operator.name]
    b.define(b.formula(function, [b.input(0)], b.input(0).shape))


def _channel_axis(b: Builder, parameters: Quantization) -> int | None:
    count, axis, shape = parameters.scales.size, parameters.axis, b.input(0).shape
    if count == 1:
        return None
    b.profile.needs(Feature.CONVERSION_BY_CHANNEL)
    require(shape[axis : axis + 1] == (count,), f"{count} scales do not fit axis {axis} of {list(shape)}")
    return axis
