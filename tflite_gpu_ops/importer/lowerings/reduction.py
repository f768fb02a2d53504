"""AVERAGE_POOL_2D, MAX_POOL_2D, MEAN and SOFTMAX."""

import math

import numpy as np

from ...arithmetic.epilogue import Epilogue, dtype_range
from ...arithmetic.rounding import Unrounded, rounded_division
from ...arithmetic.softmax import exponentials
from ...operations import Pool, Reduce, Softmax, Window
from ..builder import Builder, affine, lowers, require
from .window import image_channels, sliding_window

_TYPES = [(name, name) for name in ("float32", "int8", "uint8")]


@lowers("MAX_POOL_2D", "Pool2DOptions", _TYPES)
def max_pool_2d(b: Builder) -> None:
    window = _pool_window(b)
    b.emit(Pool(window, False, Epilogue(b.result.dtype, clamp=b.clamp())), [b.input(0)], window.output_shape)


@lowers("AVERAGE_POOL_2D", "Pool2DOptions", _TYPES)
def average_pool_2d(b: Builder) -> None:
    """Pooling works on the raw integers, whatever the two tensors' scales say."""
    x, window = b.input(0), _pool_window(b)
    operation: Pool | Reduce = Pool(window, True, Epilogue(x.dtype, clamp=b.clamp()))
    covers_image = (window.kernel_height, window.kernel_width) == x.shape[1:3] and window.output_shape[1:3] == (1, 1)
    if covers_image and window.taps * 256 < 2**29:
        rounding = _float_mean(window.taps) if x.dtype.kind == "f" else rounded_division(window.taps)
        operation = Reduce(x.shape, (1, 2), Epilogue(x.dtype, rounding=rounding, clamp=b.clamp()))
    b.emit(operation, [x], window.output_shape)


@lowers("MEAN", "ReducerOptions", [(name, "int32", name) for name, _ in _TYPES])
def mean(b: Builder) -> None:
    x, named = b.input(0), b.constant(1, "a list of axes").ravel().tolist()
    rank = len(x.shape)
    require(rank == 0 or all(-rank <= axis < rank for axis in named), f"the axes {named} do not fit rank {rank}")
    axes = tuple(sorted({axis % rank for axis in named})) if rank else ()
    count = math.prod(x.shape[axis] for axis in axes)
    require(count > 0, "the mean of no values is not supported")
    epilogue = Epilogue(x.dtype, rounding=_float_mean(count))
    if x.dtype.kind != "f":
        source, result = affine(b.tensor(0)), affine(b.result)
        bias = np.array([-source.zero_point * count], np.int64).astype(np.int32)
        epilogue = Epilogue(x.dtype, bias, b.profile.mean(source, result, count), result.zero_point)
    shape = [
        1 if axis in axes else size for axis, size in enumerate(x.shape) if b.options["KeepDims"] or axis not in axes
    ]
    b.emit(Reduce(x.shape, axes, epilogue), [x], tuple(shape))


@lowers("SOFTMAX", "SoftmaxOptions", [*_TYPES, ("int8", "int16"), ("uint8", "int16")])
def softmax(b: Builder) -> None:
    """An integer result spans its dtype from 0 to 1, whatever its tensor's scale says."""
    x, beta, dtype = b.input(0), float(b.options["Beta"]), b.result.dtype
    require(x.shape, "the input must not be a scalar")
    require(math.isfinite(beta) and (beta >= 0 or x.dtype.kind == "f"), f"beta is {beta}")
    operation = Softmax(x.shape[-1], beta, None, Epilogue(dtype))
    if x.dtype.kind != "f":
        table = exponentials(beta * affine(b.tensor(0)).scale)
        operation = Softmax(x.shape[-1], beta, table, Epilogue(dtype, zero_point=int(dtype_range(dtype)[0])))
    b.emit(operation, [x], x.shape)


def _pool_window(b: Builder) -> Window:
    return sliding_window(b, (b.options["FilterHeight"], b.options["FilterWidth"]), image_channels(b))


def _float_mean(count: int) -> Unrounded:
    return Unrounded(np.array([1 / count], np.float32))
