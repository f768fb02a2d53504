"""The matrix products of recurrent layers. Matrices that multiply the same rows are joined, and make one step.

`positions` says where they are among the operator's inputs. A result has a row for each of x, with theirs side by side.
"""

from collections.abc import Sequence

import numpy as np

from ....ir.epilogue import Epilogue
from ....ir.expr import FLOAT32, INT32, INT64, Expr, param
from ....ir.graph import Value
from ....ir.operations import Concat, Window
from ....quantization.profiles import DynamicLayer
from ...builder import Builder, Result, literal, loaded, loaded_at
from ...checks import quantization, require
from ..dynamic_range import quantized_rows
from ..products import _product

_LARGEST = float(np.finfo(FLOAT32).max)


def real_products(b: Builder, x: Value, positions: Sequence[int], keeps_finite: bool = False) -> Value:
    """Of floats. For matrices of bytes, x is quantized row by row."""
    weights = joined(b, list(map(b.input, positions)))
    if weights.dtype.itemsize == 1:
        scales = np.repeat([_scale(b, position) for position in positions], weights.shape[0] // len(positions))
        return _dynamic_range(b, x, weights, literal(scales))
    require(weights.dtype == FLOAT32, "its matrices must hold floats or bytes")
    return _sums(b, x, weights, Epilogue(FLOAT32, clamp=(-_LARGEST, _LARGEST) if keeps_finite else None))


def integer_products(b: Builder, x: Value, zero_point: int, positions: Sequence[int]) -> Value:
    """The bare sums. Those of int16 rows have 64 bits."""
    weights = joined(b, list(map(b.input, positions)))
    require(weights.dtype == np.int8, "its matrices must be int8")
    if x.dtype.itemsize == 1:
        return _sums(b, x, weights, Epilogue(INT32), zero_point)
    units, depth = weights.shape
    rows = x.operand.size // depth
    terms = (loaded(x, (rows, 1, depth)) - param(zero_point, INT32)).cast(INT64) * loaded(weights)
    return b.fused(terms.sum(-1), (rows, units), INT64)


def real_weights(b: Builder, position: int, place: Expr) -> Expr:
    """Old converters labelled int8 weights uint8."""
    value = loaded_at(b.input(position), place)
    return value if value.is_float else value.cast(np.int8) * param(_scale(b, position), FLOAT32)


def joined(b: Builder, parts: Sequence[Value]) -> Value:
    """The gates' tensors, which have one shape, along their first axis."""
    first, *others = parts
    require(all(x.dtype == first.dtype for x in others), "the tensors of its gates must have one type")
    return b.add(Concat(0), parts, (len(parts) * first.shape[0], *first.shape[1:]), first.dtype) if others else first


def _dynamic_range(b: Builder, x: Value, weights: Value, scales: Value) -> Value:
    if weights.dtype != np.int8:
        weights = b.fused(loaded(weights), weights.shape, np.int8)
    units, depth = weights.shape
    rows = x.operand.size // depth
    mode, _ = b.profile.dynamic_range(DynamicLayer(b.operator.name, b.options["AsymmetricQuantizeInputs"]))
    values = [each for each in quantized_rows(loaded(x, (rows, depth)), depth, mode) if each is not None]
    results: list[Result] = [((rows, depth), np.int8), ((rows, 1), FLOAT32), ((rows, 1), INT32)]
    stored, steps, *zero_points = b.fused_all(values, results[: len(values)])
    total = loaded(_sums(b, stored, weights, Epilogue(INT32)))
    if zero_points:
        total -= loaded(zero_points[0]) * loaded(b.fused(loaded(weights).sum(-1), (units,), INT32))
    return b.fused(total.cast(FLOAT32) * (loaded(steps) * loaded(scales)), (rows, units), FLOAT32)


def _scale(b: Builder, position: int) -> np.float32:
    return np.float32(quantization(b.tensor(position), allow_zero_scale=True).scales[0])


def _sums(b: Builder, x: Value, weights: Value, epilogue: Epilogue, zero_point: int = 0) -> Value:
    units, depth = weights.shape
    rows = x.operand.size // depth
    filters, window = b.reshaped(weights, (units, 1, 1, depth)), Window(rows, 1, 1, depth, 1, 1, units)
    bias = literal(np.zeros(units, epilogue.dtype))
    return _product(b, x, filters, bias, (zero_point, 0), window, epilogue, (rows, units))
