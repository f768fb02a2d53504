"""The activations of recurrent cells. Most kernels only clamp: see `Builder.clamp`."""

import math
from collections.abc import Callable

import torch

from ...builder import ACTIVATIONS, Builder
from ...checks import require
from ...schema.model_generated import ActivationFunctionType

Activation = Callable[[torch.Tensor], torch.Tensor]

_FUNCTIONS: dict[int, Activation] = {
    ActivationFunctionType.NONE: lambda x: x,
    ActivationFunctionType.TANH: torch.tanh,
    ActivationFunctionType.SIGN_BIT: lambda x: x.signbit().float(),
}


def fused_activation(b: Builder) -> Activation:
    """Unlike the RELU operators, these turn NaN into a bound."""
    number = b.options["FusedActivationFunction"]
    if number in ACTIVATIONS:
        low, high = ACTIVATIONS[number]
        for_nan = high if b.profile.floats.activates_nan_to_high and math.isfinite(high) else low
        return lambda x: x.clamp(low, high).masked_fill(x.isnan(), for_nan)
    require(number in _FUNCTIONS, f"the fused activation {number} does not exist")
    return _FUNCTIONS[number]
