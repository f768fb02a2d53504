"""The activations that the operators end in, as epilogues."""

import functools
import math
from collections.abc import Callable

from ..ir.epilogue import Epilogue, accumulator
from ..ir.expr import FLOAT32, Expr, call, param, select
from ..ir.sums import FloatSum

NEGATIVE_SLOPE = 0.01  # torch's default
_CLAMPS = {None: None, "relu": (0.0, math.inf), "relu6": (0.0, 6.0), "relu_n1_to_1": (-1.0, 1.0)}
_TAILS: dict[str | None, Callable[[Expr], Expr]] = {
    "tanh": functools.partial(call, "tanh"),
    "sigmoid": functools.partial(call, "sigmoid"),
    "silu": lambda x: x * call("sigmoid", x),
    "hardswish": functools.partial(call, "hard_swish"),
    "hardsigmoid": lambda x: (x + 3.0).clip(0.0, 6.0) * (1 / 6),
    "gelu": functools.partial(call, "gelu"),
    "gelu_tanh": functools.partial(call, "tanh_gelu"),
}
ACTIVATIONS = *_CLAMPS, *_TAILS, "leaky_relu"


def check_activation(activation: str | None, negative_slope: float) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it must be one of {', '.join(map(repr, ACTIVATIONS))}")
    if activation != "leaky_relu" and negative_slope != NEGATIVE_SLOPE:
        raise ValueError(f"negative_slope is for activation='leaky_relu', not {activation!r}")


def activation_epilogue(
    activation: str | None = None, negative_slope: float = NEGATIVE_SLOPE, has_residual: bool = False
) -> Epilogue:
    """A residual is added before the activation."""
    x = accumulator(FLOAT32)
    tail = _TAILS[activation](x) if activation in _TAILS else None
    if activation == "leaky_relu":
        tail = select(x > 0, x, x * param(negative_slope, FLOAT32))
    clamp = _CLAMPS.get(activation)
    if has_residual:
        return Epilogue(FLOAT32, residual=FloatSum(clamp or (-math.inf, math.inf)), tail=tail)
    return Epilogue(FLOAT32, clamp=clamp, tail=tail)
