"""Fused activations as functions, for the kernels that apply them. Most kernels only clamp: see `Builder.clamp`."""

from collections.abc import Callable

import torch

from ..builder import Builder
from ..checks import require
from ..schema.model_generated import ActivationFunctionType

Activation = Callable[[torch.Tensor], torch.Tensor]

_FUNCTIONS: dict[int, Activation] = {
    ActivationFunctionType.NONE: lambda x: x,
    ActivationFunctionType.RELU: torch.relu,
    ActivationFunctionType.RELU_N1_TO_1: lambda x: x.clamp(-1, 1),
    ActivationFunctionType.RELU6: lambda x: x.clamp(0, 6),
    ActivationFunctionType.TANH: torch.tanh,
    ActivationFunctionType.SIGN_BIT: lambda x: x.signbit().float(),
}


def fused_activation(b: Builder) -> Activation:
    number = b.options["FusedActivationFunction"]
    require(number in _FUNCTIONS, f"the fused activation {number} does not exist")
    return _FUNCTIONS[number]
