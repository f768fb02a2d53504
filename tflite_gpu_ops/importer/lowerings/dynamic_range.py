"""The arithmetic of dynamic-range layers: floats become bytes row by row, and integer sums become floats again.

All but `quantized_rows` is elementwise. Each product and sum is rounded to float32 unless a function says otherwise.
Constants that divide or are divided are tensors, since torch would multiply by a reciprocal.
"""

from typing import NamedTuple

import torch

from ...quantization.profiles import DynamicQuantMode, DynamicScaling

Tensor = torch.Tensor
_VALUES_AT_A_TIME = 8  # in LiteRT's quantizers
_CHANNELS_AT_A_TIME = 4  # in its depthwise kernel


class Rows(NamedTuple):
    """x is about (stored - zero_point) * step. All hold float32, and the last two have one value for each row."""

    stored: Tensor
    zero_point: Tensor
    step: Tensor


def quantized_rows(x: Tensor, mode: DynamicQuantMode) -> Rows:
    low = x.amin(-1, keepdim=True).clamp(max=0)
    high = x.amax(-1, keepdim=True).clamp(min=0)
    high = torch.where(low == high, 1, high)  # any step serves a row of zeros
    is_tail = _is_tail(x, _VALUES_AT_A_TIME)
    if mode == DynamicQuantMode.SYMMETRIC:
        rows = _symmetric(x, low, high, is_tail)
    elif mode == DynamicQuantMode.ASYMMETRIC:
        rows = _asymmetric(x, low, high, is_tail)
    else:
        rows = _xnnpack(x, low, high)
    # A step too small to invert leaves NaNs, where the runtimes have bytes that the step then makes vanish.
    return Rows(rows.stored.nan_to_num(), rows.zero_point.nan_to_num(), rows.step)


def _symmetric(x: Tensor, low: Tensor, high: Tensor, is_tail: Tensor) -> Rows:
    """LiteRT's SymmetricQuantizeFloats."""
    reach = torch.maximum(high, -low)
    levels = torch.full_like(reach, 127)
    scaled = x * (levels / reach)
    stored = torch.where(is_tail, _round_away(scaled), _add_half_and_truncate(scaled))
    return Rows(stored.clamp(-127, 127), torch.zeros_like(reach), reach / levels)


def _asymmetric(x: Tensor, low: Tensor, high: Tensor, is_tail: Tensor) -> Rows:
    """LiteRT's AsymmetricQuantizeFloats. The span is float32, and the zero point follows from it in float64."""
    span = (high - low).double()
    wide_step = span / torch.full_like(span, 255)
    steps_below = -low.double() / wide_step
    steps_above = high.double() / wide_step
    zero_point = torch.where(128 + steps_below < 127 + steps_above, steps_below - 128, 127 - steps_above)
    zero_point = _round_away(zero_point.clamp(-128, 127)).float()
    step = wide_step.float()
    scaled = x * step.reciprocal()
    stored = torch.where(is_tail, _round_away(scaled), _add_half_and_truncate(scaled)) + zero_point
    return Rows(stored.clamp(-128, 127), zero_point, step)


def _xnnpack(x: Tensor, low: Tensor, high: Tensor) -> Rows:
    """XNNPACK's conversion to qd8. Ties go to even."""
    factor = torch.full_like(low, 255) / (high - low)
    low = low * factor
    high = high * factor
    zero_point = torch.where((low - 128) + (high + 127) > 0, -128 - low, 127 - high)
    zero_point = zero_point.clamp(-128, 127).round()
    stored = (x * factor).round() + zero_point
    return Rows(stored.clamp(-128, 127), zero_point, factor.reciprocal())


def dequantized_sums(sums: Tensor, step: Tensor, scale: Tensor, bias: Tensor, scaling: DynamicScaling) -> Tensor:
    """`sums` are int32 values, rounded to float32. `step` is the input's, and `scale` the weights'."""
    if scaling == DynamicScaling.JOINT:
        return sums * (step * scale) + bias
    if scaling == DynamicScaling.WEIGHTS_FIRST:
        return (sums * scale) * step + bias
    if scaling == DynamicScaling.BY_CHANNEL:
        is_tail = _is_tail(sums, _CHANNELS_AT_A_TIME)
        return torch.where(is_tail, (sums * step) * scale, (sums * scale) * step) + bias
    return _fused_multiply_add(sums * step, scale, bias)


def _is_tail(x: Tensor, vector: int) -> Tensor:
    """The places of a row that a loop over whole vectors leaves to scalar code."""
    return torch.arange(x.shape[-1], device=x.device) >= x.shape[-1] // vector * vector


def _round_away(x: Tensor) -> Tensor:
    """C's round: ties go away from zero."""
    return x.trunc() + (2 * x.frac()).trunc()


def _add_half_and_truncate(x: Tensor) -> Tensor:
    """Like C's round, but the sum is rounded too, which takes the last float below a half to 1."""
    return (x + torch.where(x < 0, -0.5, 0.5)).trunc()


def _fused_multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """In float64, which holds the product. The sum's second rounding moves about one last place in 2**29."""
    return (a.double() * b.double() + c.double()).float()
