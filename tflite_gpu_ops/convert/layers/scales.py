"""Between a tensor's stored values and its real ones, on one device."""

import math

import torch

from ...importer import Tensor
from ...tensors import torch_dtype, upload
from ..to_torch.dequantization import quantized_range


class Scale:
    """It converts as `TensorInfo` does, but copies nothing to the device in a call, which would wait for it."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self.dtype, self.device = torch_dtype(tensor.dtype), device
        self.is_quantized = tensor.is_quantized
        self.is_real = self.is_quantized or self.dtype.is_floating_point
        if self.is_quantized:
            assert tensor.quantization is not None
            scales, zero_points = tensor.quantization.broadcastable(len(tensor.shape))
            self.step = upload(scales, device)
            self._zero_point = upload(zero_points, device).float()
            self._offset = -self._zero_point * self.step
            self._lone_step = None if scales.ndim else scales.item()

    def quantize(self, x: torch.Tensor) -> torch.Tensor:
        if not self.is_quantized:
            return x.to(self.dtype)
        steps, limits = (x.float() / self.step).nan_to_num_(), torch.iinfo(self.dtype)
        whole = steps.trunc()
        whole += steps.sub_(whole).mul_(2).trunc_()  # ties go away from zero
        return whole.add_(self._zero_point).clamp_(limits.min, limits.max).to(self.dtype)

    def dequantize(self, q: torch.Tensor) -> torch.Tensor:
        return (q - self._zero_point).mul_(self.step) if self.is_quantized else q

    def roughly_dequantize(self, q: torch.Tensor) -> torch.Tensor:
        """In one pass over the values. The last place may differ."""
        if self.is_quantized and self._lone_step is not None:
            return torch.add(self._offset, q, alpha=self._lone_step)
        return self.dequantize(q)

    def is_outside(self, x: torch.Tensor) -> torch.Tensor:
        """Where quantizing would clip these real values by more than it rounds them."""
        if not self.is_quantized:
            return torch.zeros_like(x, dtype=torch.bool)
        limits, steps = torch.iinfo(self.dtype), x / self.step + self._zero_point
        return (steps < limits.min - 0.5) | (steps > limits.max + 0.5)


def real_range(tensor: Tensor) -> tuple[float, float]:
    """Of a tensor with one scale. Any other has no bounds."""
    return quantized_range(tensor) or (-math.inf, math.inf)
