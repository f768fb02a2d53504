"""ADD, QUANTIZE and DEQUANTIZE: operators that are only an epilogue."""

import numpy as np

from ...arithmetic.epilogue import Epilogue, dtype_range, values_by_byte
from ...arithmetic.rounding import Unrounded
from ...arithmetic.sums import FloatSum, Sum
from ...errors import ModelError
from ...operations import Elementwise
from ..builder import Builder, affine, lowers, quantization, require
from ..file import Quantization

_INTEGERS = "int8", "uint8", "int16"


@lowers("ADD", "AddOptions", [(name,) * 3 for name in ("float32", "int8", "uint8")])
def add(b: Builder) -> None:
    first, second = b.input(0), b.input(1)
    try:
        shape = np.broadcast_shapes(first.shape, second.shape)
    except ValueError:
        raise ModelError(f"the shapes {list(first.shape)} and {list(second.shape)} do not broadcast") from None
    total: Sum = FloatSum(b.clamp())
    if first.dtype.kind != "f":
        total = b.profile.add(affine(b.tensor(0)), affine(b.tensor(1)), affine(b.result), b.clamp())
    b.emit(Elementwise(Epilogue(first.dtype, residual=total)), [first, second], shape)


@lowers("QUANTIZE", "QuantizeOptions", [(x, y) for x in ("float32", *_INTEGERS) for y in _INTEGERS])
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
        table = rounding(values_by_byte(x.dtype) - source.zero_point) + target.zero_point
        epilogue = Epilogue(x.dtype, table=np.clip(table, *dtype_range(dtype)).astype(dtype))
    else:
        epilogue = Epilogue(dtype, np.array([-source.zero_point], np.int32), rounding, target.zero_point)
    b.emit(Elementwise(epilogue), [x], x.shape)


@lowers("DEQUANTIZE", "DequantizeOptions", [(x, "float32") for x in ("float16", *_INTEGERS)])
def dequantize(b: Builder) -> None:
    x, dtype = b.input(0), b.result.dtype
    if x.dtype.kind == "f":
        b.emit(Elementwise(Epilogue(dtype)), [x], x.shape)
        return
    source = quantization(b.tensor(0), allow_zero_scale=True)
    epilogue = Epilogue(dtype, -source.zero_points.astype(np.int32), Unrounded(source.scales))
    b.emit(Elementwise(epilogue, _channel_axis(b, source)), [x], x.shape)


def _channel_axis(b: Builder, parameters: Quantization) -> int | None:
    count, axis, shape = parameters.scales.size, parameters.axis, b.input(0).shape
    if count == 1:
        return None
    require(shape[axis : axis + 1] == (count,), f"{count} scales do not fit axis {axis} of {list(shape)}")
    return axis
