"""Replaces an integer rounding by one float multiply-add, where that is proved to give the same bytes.

The bits of an integer from 0 to 2**24, read as a float32, are that integer times 2**-149. So a multiply-add that rounds
down maps integers to integers, with no conversion. Larger results stay larger, and negative ones stay negative.
"""

import functools
from dataclasses import astuple, dataclass, replace

import numpy as np

from ..ir.rounding import FixedPoint, ShiftedProduct, fixed_product

_SPAN = 2**24
_MOST_TRIES = 2**15


@dataclass(frozen=True)
class FmaRequantize:
    """floor(((a + start) >> shift) * scale) - offset."""

    start: int
    scale: np.float32
    offset: int
    shift: int = 0

    @property
    def addend(self) -> np.float32:
        return -np.int32(self.offset).view(np.float32)


def as_fma(
    rounding: FixedPoint | ShiftedProduct,
    zero_point: int,
    bounds: tuple[int, int],
    bias: np.ndarray,
    sums: tuple[np.ndarray, np.ndarray],
) -> tuple[FmaRequantize, np.ndarray] | None:
    """With the biases that include its start. `sums` are each channel's least and largest, before the bias."""
    if isinstance(rounding, ShiftedProduct):
        return _after_shift(rounding, zero_point, bounds, bias, sums)
    fields, (least, most) = astuple(rounding), sums
    if any(np.ptp(field) for field in fields) or rounding.left.any() or not 0 <= bounds[0] < bounds[1] <= 255:
        return None
    if (np.abs(bias) + most - least).max() >= 2**31 - _SPAN:
        return None
    steps = _steps(tuple(int(field.flat[0]) for field in fields), zero_point, bounds)
    bias = bias.clip(steps[0] - 1 - most, steps[-1] - least)  # beyond these a channel only ever gives one value
    line = _line_through(steps, bounds[0] + 1, -int((bias + least).min()))
    return (line, bias + line.start) if line else None


def _after_shift(
    rounding: ShiftedProduct,
    zero_point: int,
    bounds: tuple[int, int],
    bias: np.ndarray,
    sums: tuple[np.ndarray, np.ndarray],
) -> tuple[FmaRequantize, np.ndarray] | None:
    """The line is that of the second rounding. Its start moves in front of the shift."""
    bits, bias = rounding.bits, bias + rounding.half
    least, most = ((bias + extreme) >> bits for extreme in sums)
    found = as_fma(fixed_product(rounding.multiplier, 15), zero_point, bounds, np.zeros_like(bias), (least, most))
    if not found or max(-least.min(), most.max(), (most + found[1]).max()) + 1 >= (2**31 - _SPAN) >> bits:
        return None
    line, starts = found
    return replace(line, start=(line.start << bits) + rounding.half, shift=bits), bias + (starts << bits)


@functools.lru_cache(1024)
def _steps(fields: tuple[int, ...], zero_point: int, bounds: tuple[int, int]) -> tuple[int, ...]:
    """For each value above the lowest, the first accumulator that reaches it."""
    rounding, values = FixedPoint(*np.array(fields)), np.arange(bounds[0], bounds[1]) + 1 - zero_point
    below = np.full(len(values), -(2**31))
    for bit in reversed(range(32)):
        below += (rounding(below + 2**bit) < values) << bit
    return tuple((below + 1).tolist())


@functools.lru_cache(1024)
def _line_through(steps: tuple[int, ...], first_value: int, least_start: int) -> FmaRequantize | None:
    """It must reach each value at its step, and not one before. That is checked in integers."""
    places, values = np.array(steps), first_value + np.arange(len(steps))
    if not 0 < len(steps) - 1 <= np.ptp(places) < _SPAN or np.abs(places).max() >= _SPAN:
        return None
    fraction, exponent = np.frexp(np.polyfit(places, values, 1)[0])
    shift, numerators = 24 - int(exponent), round(fraction * 2**24) + np.arange(-16, 17)
    gaps = (values << shift) - places * numerators[:, None]
    lows, highs = gaps.max(1), gaps.min(1) + numerators  # between these lies start * numerator - (offset << shift)
    for index in np.argsort(lows - highs)[:4]:
        numerator, low, high = int(numerators[index]), int(lows[index]), int(highs[index])
        if low >= high or numerator > 2**24 or shift > 44:
            continue
        drops = max((least_start * numerator - low >> shift) + 1, 0) + np.arange(_MOST_TRIES)
        starts = -(-(low + (drops << shift)) // numerator)
        fits = (starts * numerator < high + (drops << shift)) & (starts + places[-1] <= _SPAN)
        if fits.any():
            return FmaRequantize(int(starts[fits][0]), np.float32(numerator / 2**shift), int(drops[fits][0]))
    return None
