"""What lowerings demand of their operands, and the errors that stop them."""

from typing import Any

import numpy as np

from ..errors import ModelError
from ..ir.expr import dtype_range
from ..ir.graph import Value
from ..ir.indexing import Shape
from ..quantization.affine import Affine
from .file import Quantization, Tensor


class NeedsValueError(Exception):
    """Shapes or control flow depend on a value that only a run can give."""


class BadValueError(ValueError):
    """An operator got a value that LiteRT stops at, such as an index out of range."""


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def known(value: Value) -> np.ndarray:
    if value.constant is None:
        raise NeedsValueError
    return value.constant


def checked_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"the axis {axis} does not fit rank {rank}")
    return axis % rank


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ModelError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast") from None


def quantization(tensor: Tensor, allow_zero_scale: bool = False) -> Quantization:
    require(not tensor.blocks, f"it cannot take the blockwise-quantized tensor {tensor.name!r}")
    if tensor.quantization is None:
        raise ModelError(f"tensor {tensor.name!r} is {tensor.type} but has no scale")
    scales, zero_points = tensor.quantization.scales, tensor.quantization.zero_points
    usable = np.isfinite(scales) & (scales >= 0 if allow_zero_scale else scales > 0)
    require(usable.all(), f"tensor {tensor.name!r} has the scale {scales[usable.argmin()]}")
    low, high = dtype_range(tensor.dtype)
    require(low <= zero_points.min() <= zero_points.max() <= high, f"{tensor.name!r} has a zero point out of range")
    return tensor.quantization


def affine(tensor: Tensor, allow_zero_scale: bool = False) -> Affine:
    parameters = quantization(tensor, allow_zero_scale)
    require(parameters.scales.size == 1, f"tensor {tensor.name!r} must have one scale, not one for each channel")
    return Affine(float(parameters.scales[0]), int(parameters.zero_points[0]), tensor.dtype)
