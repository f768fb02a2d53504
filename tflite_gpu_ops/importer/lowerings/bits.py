"""Operators on the bits of their values."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
import torch

from ...ir.expr import FLOAT32, INT32, INT64, Expr, is_computable, select
from ...ir.graph import Value
from ...ir.indexing import affine, indices
from ..builder import Builder, loaded, loaded_at
from ..checks import broadcast_shape, require
from ..table import ANY, QUANTIZED, lowers, same

_HALF_BIAS = (127 - 15) << 23  # between the exponents of float32 and float16
_LEAST_HALF = 2.0**-24


@lowers("RIGHT_SHIFT", "", same((*QUANTIZED, "int32", "uint16", "uint32"), 2))
def right_shift(b: Builder) -> None:
    """A count is clamped to the width."""
    count = b.load(1).clip(0, 8 * b.result.dtype.itemsize - 1)
    b.compute(b.load(0) >> count, broadcast_shape(b.input(0).shape, b.input(1).shape))


@lowers("BITCAST", "", [(x, y) for x in ANY for y in ANY])
def bitcast(b: Builder) -> None:
    """A last axis holds the parts of a wider value, with the low ones first."""
    x, dtype = b.input(0), b.result.dtype
    shape = x.shape
    if x.dtype.itemsize > dtype.itemsize:
        shape = *shape, x.dtype.itemsize // dtype.itemsize
    elif x.dtype.itemsize < dtype.itemsize:
        parts = dtype.itemsize // x.dtype.itemsize
        require(shape[-1:] == (parts,), f"to become {dtype}, {list(shape)} must end in {parts}")
        shape = shape[:-1]
    b.define(reinterpreted(b, x, dtype, shape))


def computable(b: Builder, x: Value) -> Value:
    """Expressions have no uint64 or complex64, so those go through them as the bits of an int64."""
    return x if is_computable(x.dtype) else reinterpreted(b, x, INT64, x.shape)


def reinterpreted(b: Builder, x: Value, dtype: np.dtype, shape: Sequence[int]) -> Value:
    """The same bytes as a tensor of another type."""
    if x.dtype == dtype:
        return b.reshaped(x, shape)
    if x.dtype == np.complex64:
        return reinterpreted(b, b.extern(torch.view_as_real, [x], (x.operand.size, 2), FLOAT32), dtype, shape)
    if dtype == np.complex64:
        parts = reinterpreted(b, x, FLOAT32, (x.operand.nbytes // dtype.itemsize, 2))
        return b.extern(lambda parts: torch.complex(*parts.unbind(1)), [parts], shape, dtype)
    if x.dtype == np.uint64:
        return reinterpreted(b, b.extern(lambda x: x, [x], x.shape, INT64), dtype, shape)
    if dtype == np.uint64:
        return b.extern(lambda x: x, [reinterpreted(b, x, INT64, shape)], shape, dtype)
    return b.fused(_from_bits(_regrouped(x, dtype.itemsize), dtype), shape, dtype)


def chosen(lane: Expr, values: Sequence[Expr]) -> Expr:
    """`values[lane]`."""
    result = values[0]
    for number, value in enumerate(values[1:], 1):
        result = select(lane == number, value, result)
    return result


def little_endian(parts: Sequence[Expr], width: int) -> Expr:
    """The integer that the low `width` bits of each part make up."""
    dtype = INT64 if len(parts) * width > 32 else INT32
    shifted = ((part.cast(dtype) & (2**width - 1)) << (width * number) for number, part in enumerate(parts))
    return functools.reduce(operator.or_, shifted)


def _regrouped(x: Value, itemsize: int) -> Expr:
    """Integers whose low `itemsize` bytes are those of `x`, in order."""
    if x.dtype.itemsize >= itemsize:
        shape = x.operand.size, x.dtype.itemsize // itemsize
        return _bits(loaded(x, (shape[0], 1)), x.dtype) >> (indices(shape)[1] * (8 * itemsize))
    count = itemsize // x.dtype.itemsize
    (place,) = indices([x.operand.size // count])
    parts = [_bits(loaded_at(x, affine([(place, count)], part)), x.dtype) for part in range(count)]
    return little_endian(parts, 8 * x.dtype.itemsize)


def _bits(x: Expr, dtype: np.dtype) -> Expr:
    if dtype.kind != "f":
        return x
    bits = x.view(f"i{x.dtype.itemsize}")
    if dtype != np.float16:
        return bits
    magnitude = bits & 0x7FFFFFFF
    finite = select(abs(x) < 2.0**-14, (abs(x) / _LEAST_HALF).cast(INT32), (magnitude - _HALF_BIAS) >> 13)
    return select(magnitude >= 0x7F800000, (magnitude >> 13) & 0x7FFF, finite) | ((bits >> 16) & 0x8000)


def _from_bits(bits: Expr, dtype: np.dtype) -> Expr:
    if dtype.kind == "b":
        return bits.cast(np.uint8)
    if dtype.kind != "f":
        return bits
    if dtype != np.float16:
        return bits.cast(f"i{dtype.itemsize}").view(dtype)
    bits = bits.cast(INT32)
    magnitude = bits & 0x7FFF
    finite = select(magnitude < 0x400, (magnitude * _LEAST_HALF).view(INT32), (magnitude << 13) + _HALF_BIAS)
    return (select(magnitude >= 0x7C00, (magnitude << 13) | 0x7F800000, finite) | ((bits & 0x8000) << 16)).view(FLOAT32)
