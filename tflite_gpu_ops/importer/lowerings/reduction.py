"""Pooling, and reductions over axes."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
import torch

from ...ir.epilogue import Epilogue
from ...ir.expr import FLOAT32, INT64, Expr, call, dtype_range, maximum, param, quotient, select
from ...ir.graph import Value
from ...ir.indexing import Shape, indices, offset_in
from ...ir.operations import Pool, Window
from ...ir.rounding import Unrounded, rounded_division, scaling
from ...ir.stages import apply_epilogue, clamped
from ...quantization import fixed_point as fixed
from ...quantization.profiles import Feature, Reduction, Scan
from ..builder import Builder, literal, loaded
from ..checks import affine, checked_axis
from ..table import FLOAT, INDICES, QUANTIZED, Types, lowers, same
from .vector_loops import by_loop
from .window import image_channels, sliding_window

_POOLED = same((*FLOAT, *QUANTIZED))
_NUMBERS = *FLOAT, *QUANTIZED, *INDICES
_LOWEST = float(np.finfo(np.float32).min)


@lowers("MAX_POOL_2D", "Pool2DOptions", _POOLED)
def max_pool_2d(b: Builder) -> None:
    window = _pool_window(b)
    b.emit(Pool(window, False, Epilogue(b.result.dtype, clamp=b.clamp())), [b.input(0)], window.output_shape)


@lowers("AVERAGE_POOL_2D", "Pool2DOptions", _POOLED)
def average_pool_2d(b: Builder) -> None:
    """Pooling works on the raw integers, whatever the two tensors' scales say."""
    x, window = b.input(0), _pool_window(b)
    drops_nan = b.profile.floats.averages_nan_to_low and window.taps > 1
    covers_image = (window.kernel_height, window.kernel_width) == x.shape[1:3] and window.output_shape[1:3] == (1, 1)
    if covers_image and (x.dtype.kind == "f" or window.taps * 256**x.dtype.itemsize < 2**29):
        rounding = _float_mean(window.taps) if x.dtype.kind == "f" else rounded_division(window.taps)
        mean = apply_epilogue(b.load(0).sum(-3, -2), Epilogue(x.dtype, rounding=rounding, clamp=b.clamp()))
        return b.compute(maximum(mean, param(b.clamp()[0], FLOAT32)) if drops_nan else mean, window.output_shape)
    b.emit(Pool(window, True, Epilogue(x.dtype, clamp=b.clamp()), drops_nan), [x], window.output_shape)


@lowers("L2_POOL_2D", "Pool2DOptions", same(FLOAT))
def l2_pool_2d(b: Builder) -> None:
    x, window, bounds = b.input(0), _pool_window(b), b.clamp()
    means = b.add(Pool(window, True, Epilogue(x.dtype)), [b.fused(b.load(0) * b.load(0), x.shape)], window.output_shape)
    b.compute(clamped(call("sqrt", loaded(means)), bounds, FLOAT32), means.shape)


@lowers("MEAN", "ReducerOptions", same(_NUMBERS))
@lowers("SUM", "ReducerOptions", same((*_NUMBERS, "bool")))
def mean_or_sum(b: Builder) -> None:
    x, (axes, shape, count) = b.input(0), _reduced(b)
    divisor = count if b.operator.name == "MEAN" else 1
    if count == 0:
        return b.define(_filled(b, np.nan if divisor == 0 and x.dtype.kind == "f" else 0, shape))
    if b.result.type == "bool":
        return _reduce(b, Expr.amax, 0)
    if b.result.type in INDICES:
        return b.compute(quotient(b.load(0).cast(INT64).sum(*axes), param(divisor, INT64, (1, 2**62))), shape)
    total = b.load(0).sum(*axes)
    if total.is_float:
        return b.compute(total * param(1 / divisor, FLOAT32) if divisor > 1 else total, shape)
    keeps = bool(b.options["KeepDims"])
    layer = Reduction(b.operator.name, affine(b.tensor(0)), affine(b.result), x.shape, axes, keeps, count)
    b.define(by_loop(b, b.profile.total(layer), lambda function: b.fused(function(total), shape)))


@lowers("REDUCE_PROD", "ReducerOptions", same((*FLOAT, "int8", "int16", *INDICES, "bool")))
def product(b: Builder) -> None:
    axes, shape, count = _reduced(b)
    if not (count and b.result.is_quantized):
        return _reduce(b, Expr.prod, 1)
    b.limits.check("loop_turns", count, "the number of quantized factors")
    x, y = affine(b.tensor(0)), affine(b.result)
    factors = scaling(x.scale / y.scale ** (1 / count))

    def rescaled(a: torch.Tensor) -> torch.Tensor:
        return fixed.rescaled_wide(a, *factors)

    def multiplied(rows: torch.Tensor) -> torch.Tensor:
        total = functools.reduce(lambda total, factor: rescaled(total * factor), (rows.long() - x.zero_point).unbind(1))
        return (rescaled(total) + y.zero_point).clamp(*dtype_range(y.dtype))

    b.define(b.extern(multiplied, [_as_rows(b, axes, count)], shape))


@lowers("CUMSUM", "CumsumOptions", same((*FLOAT, *INDICES)))
def cumulative_sum(b: Builder) -> None:
    x, (axis,) = b.input(0), b.integers(1)
    axis, is_exclusive, is_reversed = checked_axis(axis, len(x.shape)), b.options["Exclusive"], b.options["Reverse"]

    def sums(x: torch.Tensor) -> torch.Tensor:
        total = (x.flip(axis) if is_reversed else x).cumsum(axis)
        if is_exclusive:
            total = torch.cat(
                [torch.zeros_like(total.narrow(axis, 0, 1)), total.narrow(axis, 0, x.shape[axis] - 1)], axis
            )
        return total.flip(axis) if is_reversed else total

    b.define(b.extern(sums, [x], x.shape))


def _reduced(b: Builder) -> tuple[Shape, Shape, int]:
    """The axes as counted from the last, the shape of the result, and how many values go into each of its own."""
    shape, keeps = b.input(0).shape, b.options["KeepDims"]
    axes = tuple(sorted({checked_axis(axis, len(shape)) for axis in b.integers(1)})) if shape else ()
    result = tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keeps or axis not in axes)
    return tuple(axis - len(shape) for axis in axes), result, math.prod(shape[axis] for axis in axes)


def _as_rows(b: Builder, axes: Shape, count: int) -> Value:
    x = b.input(0)
    moved = b.permuted(x, sorted(range(len(x.shape)), key=lambda axis: axis - len(x.shape) in axes))
    return b.reshaped(moved, (x.operand.size // count, count))


def _reduce(b: Builder, function: Callable[..., Expr], identity: float) -> None:
    """`function` takes the terms and the axes."""
    axes, shape, count = _reduced(b)
    b.define(b.fused(function(b.load(0), *axes), shape) if count else _filled(b, identity, shape))


def _filled(b: Builder, value: float, shape: Shape) -> Value:
    return b.broadcast(literal(np.array(value, b.result.dtype)), shape)


def _float_extreme(b: Builder, is_largest: bool) -> None:
    (axes, _, count), sizes = _reduced(b), b.input(0).shape
    inner_axes = itertools.takewhile(lambda axis: axis in axes or sizes[axis] == 1, range(-1, -len(sizes) - 1, -1))
    scan = b.profile.floats.extreme_scan(len(axes) == len(sizes), math.prod(sizes[axis] for axis in inner_axes))
    place = offset_in([sizes[axis] for axis in axes], [indices(sizes)[axis] for axis in axes])

    def largest(x: Expr) -> Expr:
        if scan == Scan.FROM_FINITE:
            return maximum(x.amax(*axes), _LOWEST)
        if scan == Scan.FROM_FIRST:
            return select(((x != x) & (place == 0)).amax(*axes) != 0, math.nan, x.amax(*axes))
        last_nan = select(x != x, place, -1).amax(*axes)
        seen = select(place > last_nan, x, -math.inf) if scan == Scan.RESTARTING else x
        return select(last_nan == param(count - 1, place.dtype), math.nan, seen.amax(*axes))

    _reduce(b, lambda x, *_: largest(x) if is_largest else -largest(-x), _LOWEST if is_largest else -_LOWEST)


def _extreme(name: str, function: Callable, types: Types, side: int) -> None:
    @lowers(name, "ReducerOptions", same(types))
    def lower(b: Builder) -> None:
        dtype = b.result.dtype
        if dtype.kind == "f":
            return _float_extreme(b, is_largest=not side)
        _reduce(b, function, dtype_range(dtype)[side])


def _pool_window(b: Builder) -> Window:
    kernel = b.options["FilterHeight"], b.options["FilterWidth"]
    skips = b.options["StrideH"] > kernel[0] or b.options["StrideW"] > kernel[1]
    b.profile.needs(Feature.FLOAT_POOL_THAT_SKIPS_CELLS, skips and b.result.type == "float32")
    return sliding_window(b, kernel, image_channels(b))


def _float_mean(count: int) -> Unrounded:
    return Unrounded(np.array([1 / count], np.float32))


_extreme("REDUCE_MAX", Expr.amax, (*_NUMBERS, "bool"), 0)
_extreme("REDUCE_MIN", Expr.amin, (*_NUMBERS, "bool"), 1)
_extreme("REDUCE_ANY", Expr.amax, ("bool",), 0)
_extreme("REDUCE_ALL", Expr.amin, ("bool",), 1)
