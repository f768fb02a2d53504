"""Two fully connected layers and their sum."""

import functools
import math
from typing import Any

import torch

from ..ir.operations import FcFcAdd
from .activations import NEGATIVE_SLOPE, activation_epilogue, check_activation
from .arguments import FLOATS, check_range, check_tensor, with_depth
from .call_forms import in_lower_precision
from .dispatch import CACHED_CALLS, Run, run
from .library import define

Tensor = torch.Tensor


def fc_fc_add(
    x0: Tensor,
    w0: Tensor,
    b0: Tensor | None,
    x1: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    *,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
) -> Tensor:
    """activation(F.linear(x0, w0, b0) + F.linear(x1, w1, b1)). The inputs may differ only in their last size."""
    return _fc_fc_add(x0, w0, b0, x1, w1, b1, activation, negative_slope)


def fc_fc_add_int8(
    x0: Tensor,
    w0: Tensor,
    scale0: float,
    zero_point0: int,
    b0: Tensor | None,
    x1: Tensor,
    w1: Tensor,
    scale1: float,
    zero_point1: int,
    b1: Tensor | None,
    *,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
) -> Tensor:
    """`fc_fc_add` with int8 matrices, each of which stands for scale * (w - zero_point)."""
    quantization = (scale0, scale1), (zero_point0, zero_point1)
    return _fc_fc_add_int8(x0, w0, b0, x1, w1, b1, activation, *quantization, negative_slope)


def _allocate(
    x0: Tensor,
    w0: Tensor,
    b0: Tensor | None,
    x1: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    activation: str | None,
    *numbers: Any,
) -> Tensor:
    """`numbers` are the scales and the zero points, if the weights have them, and then the negative slope."""
    *quantization, negative_slope = numbers
    device, rows, weight_dtypes = x0.device, x0.shape[:-1], (torch.int8 if quantization else x0.dtype,)
    check_tensor("x0", x0, FLOATS, device, (*rows, "in"))
    check_tensor("x1", x1, (x0.dtype,), device, (*rows, "in"))
    check_tensor("w0", w0, weight_dtypes, device, ("out", x0.shape[-1]))
    check_tensor("w1", w1, weight_dtypes, device, (w0.shape[0], x1.shape[-1]))
    check_tensor("b0", b0, (x0.dtype,), device, w0.shape[:1])
    check_tensor("b1", b1, (x0.dtype,), device, w0.shape[:1])
    for index, zero_point in enumerate(quantization[1] if quantization else ()):
        check_range(f"zero_point{index}", zero_point, torch.int8)
    check_activation(activation, negative_slope)
    return x0.new_empty((*rows, w0.shape[0]))


def _fill(
    y: Tensor,
    x0: Tensor,
    w0: Tensor,
    b0: Tensor | None,
    x1: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    activation: str | None,
    *numbers: Any,
) -> Run:
    *quantization, negative_slope = numbers
    x0, x1, y = (x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (x0, x1, y))
    operation = _operation(activation, negative_slope, *quantization)
    return run(operation, [with_depth(x0), with_depth(x1)], [with_depth(w0), with_depth(w1), b0, b1], y)


@functools.lru_cache(CACHED_CALLS)
def _operation(activation: str | None, negative_slope: float, *quantization: Any) -> FcFcAdd:
    return FcFcAdd(activation_epilogue(activation, negative_slope), *quantization)


_LAYERS = "Tensor x0, Tensor w0, Tensor? b0, Tensor x1, Tensor w1, Tensor? b1, str? activation"
_fc_fc_add = define(f"fc_fc_add({_LAYERS}, float negative_slope=0.01) -> Tensor", _allocate, _fill, in_lower_precision)
_fc_fc_add_int8 = define(
    f"fc_fc_add_int8({_LAYERS}, float[2] scales, int[2] zero_points, float negative_slope=0.01) -> Tensor",
    _allocate,
    _fill,
)
