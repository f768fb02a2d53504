"""The activations of recurrent cells. Most kernels only clamp: see `Builder.clamp`."""

import math
from collections.abc import Callable

from ....ir.expr import FLOAT32, INT32, Expr, call, select
from ...builder import ACTIVATIONS, Builder
from ...checks import require
from ...schema.model_generated import ActivationFunctionType

Activation = Callable[[Expr], Expr]

_FUNCTIONS: dict[int, Activation] = {
    ActivationFunctionType.NONE: lambda x: x,
    ActivationFunctionType.TANH: lambda x: call("tanh", x),
    ActivationFunctionType.SIGN_BIT: lambda x: (x.view(INT32) < 0).cast(INT32).cast(FLOAT32),
}


def fused_activation(b: Builder) -> Activation:
    """Unlike the RELU operators, these turn NaN into a bound."""
    number = b.options["FusedActivationFunction"]
    if number in ACTIVATIONS:
        low, high = ACTIVATIONS[number]
        for_nan = high if b.profile.floats.activates_nan_to_high and math.isfinite(high) else low
        return lambda x: select(x != x, for_nan, x.clip(low, high))
    require(number in _FUNCTIONS, f"the fused activation {number} does not exist")
    return _FUNCTIONS[number]
