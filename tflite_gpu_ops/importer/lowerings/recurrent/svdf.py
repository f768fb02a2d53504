"""SVDF: each filter keeps a window of its last features, and weighs them over time."""

from collections.abc import Callable

import numpy as np
import torch

from ....ir.rounding import scaling
from ....quantization import fixed_point as fixed
from ...builder import Builder, literal
from ...checks import affine, quantization, require
from ...table import lowers
from .activations import fused_activation
from .cell import dynamic_mode, multiplied, multiplied_dynamically

Tensor = torch.Tensor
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
    features = b.extern(_feature_function(b), [x, feature_weights], (rows, filters), state.dtype)

    def remembered(state: Tensor, features: Tensor) -> Tensor:
        return torch.cat([state.reshape(rows, filters, memory)[..., 1:], features[..., None]], 2)

    state = b.extern(remembered, [state, features], state.shape, state.dtype)
    b.write_variable(_STATE, state)
    if x.dtype.kind == "f":
        activation = fused_activation(b)
        scale = float(quantization(b.tensor(2)).scales[0]) if time_weights.dtype.kind != "f" else None

        def weighed(state: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
            weights = weights if scale is None else weights.view(torch.int8) * scale
            return activation((state * weights.flatten()).reshape(rows, -1, rank * memory).sum(2) + bias)

    else:  # the runtimes ignore the activation here
        factor, zero_point = _factor(b, _STATE, 2, affine(b.result).scale), affine(b.result).zero_point
        state_zero = affine(b.tensor(_STATE)).zero_point if state.dtype == np.int8 else 0

        def weighed(state: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
            totals = ((state.long() - state_zero) * weights.flatten()).reshape(rows, -1, rank * memory).sum(2) + bias
            return fixed.saturated(fixed.rescaled(totals, *factor) + zero_point, 8)

    b.define(b.extern(weighed, [state, time_weights, bias], (rows, filters // rank)))


def _feature_function(b: Builder) -> Callable[[Tensor, Tensor], Tensor]:
    if b.tensor(1).type == "float32":
        return multiplied
    if b.tensor(0).type == "float32":
        mode, scale = dynamic_mode(b), float(quantization(b.tensor(1)).scales[0])
        return lambda x, weights: multiplied_dynamically(x, weights, scale, mode)
    state, zero_point = affine(b.tensor(_STATE)), affine(b.tensor(0)).zero_point
    factor, width = _factor(b, 0, 1, state.scale), 8 * state.dtype.itemsize
    state_zero = state.zero_point if width == 8 else 0
    return lambda x, weights: fixed.wrapped(
        fixed.saturated(fixed.rescaled(multiplied(x.long() - zero_point, weights).long(), *factor), width) + state_zero,
        width,
    )


def _factor(b: Builder, first: int, second: int, result: float) -> tuple[int, int]:
    return scaling(
        np.float32(affine(b.tensor(first)).scale) * np.float32(affine(b.tensor(second)).scale) / np.float32(result)
    )
