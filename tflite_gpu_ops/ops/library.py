"""Registers an operator with torch: its schema, its kernel, its fake kernel, and its refusal of gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from .dispatch import Run
from .launch_cache import RealKernel

_library = torch.library.Library("tflite_gpu", "DEF")


def define(schema: str, allocate: Callable[..., torch.Tensor], fill: Callable[..., Run]) -> Any:
    """`allocate` checks the arguments and makes the result, so it is the fake kernel too. `fill` writes it."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.tflite_gpu, name).default

    defaults = [argument.default_value for argument in operator._schema.arguments]
    real_kernel = RealKernel(allocate, fill)

    # The dispatcher leaves out the last arguments where they have their default values.
    def compute(*arguments: Any) -> torch.Tensor:
        return real_kernel(*arguments, *defaults[len(arguments) :])

    def fake(*arguments: Any) -> torch.Tensor:
        return allocate(*arguments, *defaults[len(arguments) :])

    def refuse_gradients(keys: torch.DispatchKeySet, *arguments: Any) -> torch.Tensor:
        if (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)) or _has_tangent(arguments):
            raise RuntimeError(
                f"tflite_gpu.{name} has no gradient; call it under torch.no_grad(), or detach its inputs"
            )
        keys = keys & torch._C._after_autograd_keyset
        with torch._C._AutoDispatchBelowAutograd():
            if keys.highestPriorityTypeId() == torch.DispatchKey.CUDA:  # nothing else is in the way
                return compute(*arguments)
            return operator.redispatch(keys, *arguments)

    _library.impl(name, compute, "CompositeExplicitAutograd")
    _library.impl(name, refuse_gradients, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


def _has_tangent(value: Any) -> bool:
    if forward_ad._current_level < 0:
        return False
    if isinstance(value, list | tuple):
        return any(map(_has_tangent, value))
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None
