"""SVDF: each filter keeps a window of its last features, and weighs them over time."""

import numpy as np

from ....ir.expr import INT32, Expr, param, select
from ....ir.indexing import affine as sum_of
from ....ir.indexing import indices, offset_in
from ....ir.rounding import FixedPoint, double_rounding, split
from ....ir.stages import rounded
from ....quantization import fixed_point as fixed
from ...builder import Builder, literal, loaded, loaded_at
from ...checks import affine, require
from ...table import lowers
from .activations import fused_activation
from .products import integer_products, real_products, real_weights

_STATE = 4
_TYPES = [("float32", weights, weights, "float32") for weights in ("float32", "int8", "uint8")]


@lowers("SVDF", "SVDFOptions", [*_TYPES, ("int8", "int8", "int16", "int8"), ("int8",) * 4])
def svdf(b: Builder) -> None:
    x, feature_weights, time_weights, state = map(b.input, (0, 1, 2, _STATE))
    (rows, depth), (filters, memory), rank = x.shape, time_weights.shape, b.options["Rank"]
    bias = (
        b.input(3) if b.has(3) else literal(np.zeros(filters // rank, np.float32 if x.dtype.kind == "f" else np.int32))
    )
    fits = feature_weights.shape == (filters, depth) and state.shape == (rows, filters * memory)
    require(fits and rank > 0 and bias.shape == (filters / rank,) and state.operand.size, "its shapes do not agree")
    row, filter_, age = indices((rows, filters, memory))
    is_older = age < memory - 1
    later = sum_of([(offset_in((rows, filters, memory), (row, filter_, age)), 1)], 1).clip(None, state.operand.size - 1)
    remembered = select(is_older, loaded_at(state, later), _feature(b, offset_in((rows, filters), (row, filter_))))
    state = b.fused(remembered, state.shape, state.dtype)
    b.write_variable(_STATE, state)
    shape = rows, filters // rank, rank * memory
    past, bias_at = loaded(state, shape), loaded(bias, (shape[1], 1))
    if x.dtype.kind == "f":
        weights = real_weights(b, 2, offset_in(shape[1:], indices(shape[1:])))
        y = fused_activation(b)((past * weights).sum(-1) + bias_at)
    else:  # the runtimes ignore the activation here
        result = affine(b.result)
        totals = ((past - _state_zero_point(b)) * loaded(time_weights, shape[1:])).sum(-1) + bias_at
        y = fixed.saturated(rounded(totals, _rounding(b, _STATE, 2, result.scale)) + param(result.zero_point, INT32), 8)
    b.compute(y, shape[:2])


def _feature(b: Builder, place: Expr) -> Expr:
    if b.tensor(0).type == "float32":
        return loaded_at(real_products(b, b.input(0), [1]), place)
    state = affine(b.tensor(_STATE))
    sums = loaded_at(integer_products(b, b.input(0), affine(b.tensor(0)).zero_point, [1]), place)
    feature = fixed.saturated(rounded(sums, _rounding(b, 0, 1, state.scale)), 8 * state.dtype.itemsize)
    return (feature + _state_zero_point(b)).cast(state.dtype)


def _state_zero_point(b: Builder) -> Expr:
    state = affine(b.tensor(_STATE))
    return param(state.zero_point if state.dtype == np.int8 else 0, INT32)


def _rounding(b: Builder, first: int, second: int, result: float) -> FixedPoint:
    product = np.float32(affine(b.tensor(first)).scale) * np.float32(affine(b.tensor(second)).scale)
    return double_rounding(*split(product / np.float32(result)))
