"""Running sums of a quantized tensor's error against its float values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..convert.layers import Scale


@dataclass(frozen=True)
class LayerError:
    operator: int  # its index in the file
    name: str  # of its result
    kind: str  # such as CONV_2D
    isolated_sqnr: float  # in dB, on the float network's inputs to this layer
    cumulative_sqnr: float  # on the quantized network's
    saturation: float  # the share of float values that the result's range clips
    effect: float  # the mean squared change of the outputs if this layer alone is quantized


class Totals(NamedTuple):
    values: float
    signal: float
    isolated: float  # squared errors
    cumulative: float
    clipped: float
    clipping: float  # the part of `isolated` that falls on clipped values

    @property
    def isolated_sqnr(self) -> float:
        return _decibels(self.signal, self.isolated)

    @property
    def cumulative_sqnr(self) -> float:
        return _decibels(self.signal, self.cumulative)

    @property
    def saturation(self) -> float:
        return self.clipped / max(self.values, 1)

    @property
    def mean_error(self) -> float:
        return self.cumulative / max(self.values, 1)


class TensorErrors:
    """The sums stay on the device, so that adding a batch does not wait for it."""

    def __init__(self, scale: Scale) -> None:
        self._scale, self.count = scale, 0
        self._sums = torch.zeros(5, dtype=torch.float64, device=scale.device)
        self._range = torch.tensor([math.inf, -math.inf], device=scale.device)
        self._shifts = torch.zeros((), dtype=torch.float64, device=scale.device)  # of each channel

    def add(self, real: torch.Tensor, isolated: torch.Tensor, cumulative: torch.Tensor) -> None:
        if not real.numel():
            return
        real = real.float().nan_to_num()  # masks hold infinities
        errors = isolated.float().nan_to_num() - real
        is_clipped = self._scale.is_outside(real)
        parts = real, errors, cumulative.float().nan_to_num() - real, is_clipped.float(), errors * is_clipped
        self._sums += torch.stack([torch.linalg.vector_norm(x, dtype=torch.float64) for x in parts]).square()
        self._range = torch.stack([real.min().minimum(self._range[0]), real.max().maximum(self._range[1])])
        self._shifts = self._shifts + errors.reshape(-1, real.shape[-1] if real.dim() > 1 else 1).sum(0)
        self.count += real.numel()

    @property
    def range(self) -> tuple[float, float]:
        """Of the float values."""
        return self._range[0].item(), self._range[1].item()

    @property
    def shift(self) -> float:
        """The part of the isolated error that is each channel's mean, less what chance would put there."""
        places, total = self.count / self._shifts.numel(), self._sums[1].item()
        return (self._shifts.square().sum().item() / total - 1) / places if total else 0.0

    @staticmethod
    def joined(tensors: Sequence["TensorErrors"]) -> Totals:
        return Totals(sum(x.count for x in tensors), *torch.stack([x._sums for x in tensors]).sum(0).tolist())


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf
