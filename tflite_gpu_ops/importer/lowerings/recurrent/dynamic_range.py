"""The quantizers of ../dynamic_range.py in torch, for the cells that run as such.

Constants that divide or are divided are tensors, since torch would multiply by a reciprocal.
"""

from typing import NamedTuple

import torch

from ....quantization.profiles import DynamicQuantMode
from ..dynamic_range import VALUES_AT_A_TIME

Tensor = torch.Tensor


class Rows(NamedTuple):
    """x is about (stored - zero_point) * step. All hold float32, and the last two have one value for each row."""

    stored: Tensor
    zero_point: Tensor
    step: Tensor


def quantized_rows(x: Tensor, mode: DynamicQuantMode) -> Rows:
    low = x.amin(-1, keepdim=True).clamp(max=0)
    high = x.amax(-1, keepdim=True).clamp(min=0)
    high = torch.where(low == high, 1, high)  # any step serves a row of zeros
    is_tail = _is_tail(x, VALUES_AT_A_TIME)
    rows = (_symmetric if mode == DynamicQuantMode.SYMMETRIC else _asymmetric)(x, low, high, is_tail)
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


def _is_tail(x: Tensor, vector: int) -> Tensor:
    """The places of a row that a loop over whole vectors leaves to scalar code."""
    return torch.arange(x.shape[-1], device=x.device) >= x.shape[-1] // vector * vector


def _round_away(x: Tensor) -> Tensor:
    """C's round: ties go away from zero."""
    return x.trunc() + (2 * x.frac()).trunc()


def _add_half_and_truncate(x: Tensor) -> Tensor:
    """Like C's round, but the sum is rounded too, which takes the last float below a half to 1."""
    return (x + torch.where(x < 0, -0.5, 0.5)).trunc()
