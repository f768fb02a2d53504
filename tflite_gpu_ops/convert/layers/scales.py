"""Between a tensor's stored values and its real ones, on one device."""

import math

import torch

from ...importer import Tensor
from ...tensors import torch_dtype, upload


class Scale:
    """It converts as `TensorInfo` does, but copies nothing to the device in a call, which would wait for it."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self.dtype, self.device = torch_dtype(tensor.dtype), device
        self.is_quantized = tensor.is_quantized
        self.is_real = self.is_quantized or self.dtype.is_floating_point
        if self.is_quantized:
            parameters = tensor.quantization
            assert parameters is not None
            shape = (-1, *(1,) * (len(tensor.shape) - 1 - parameters.axis)) if parameters.scales.size > 1 else ()
            self.step = upload(parameters.scales.reshape(shape), device)
            self._zero_point = upload(parameters.zero_points.reshape(shape), device).float()
            self._offset = -self._zero_point * self.step
            self._lone_step = None if shape else parameters.scales.item()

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
    if not tensor.is_quantized or tensor.quantization is None or tensor.quantization.scales.size > 1:
        return -math.inf, math.inf
    scale, zero_point = tensor.quantization.scales.item(), tensor.quantization.zero_points.item()
    limits = torch.iinfo(torch_dtype(tensor.dtype))
    return scale * (limits.min - zero_point), scale * (limits.max - zero_point)
