"""What a caller needs to know about an input or an output."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch

from ..importer import Subgraph, Tensor
from ..importer.file import Quantization
from ..ir.indexing import Shape
from ..tensors import torch_dtype, upload


@dataclass(frozen=True)
class TensorInfo:
    """real = scale * (q - zero_point). As in LiteRT, both are 0 for a tensor that is not quantized.

    With a scale for each channel they are tuples.
    """

    name: str
    shape: Shape
    dtype: torch.dtype
    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    keyword: str  # its name in the signature, if the file has one
    dynamic_axes: frozenset[int]
    _quantization: Quantization | None = field(repr=False, compare=False)

    @classmethod
    def of(cls, tensor: Tensor, shape: Shape, keyword: str | None = None) -> Self:
        dtype, parameters = torch_dtype(tensor.dtype), tensor.quantization
        rest = keyword or tensor.name, tensor.dynamic_axes
        if parameters is None or dtype.is_floating_point or not parameters.scales.any():
            return cls(tensor.name, shape, dtype, 0.0, 0, *rest, None)
        scales, zero_points = tuple(parameters.scales.tolist()), tuple(parameters.zero_points.tolist())
        if len(scales) == 1:
            return cls(tensor.name, shape, dtype, scales[0], zero_points[0], *rest, parameters)
        return cls(tensor.name, shape, dtype, scales, zero_points, *rest, parameters)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether one sample may have this shape."""
        if len(shape) != len(self.shape):
            return False
        return all(size == self.shape[axis] or axis in self.dynamic_axes for axis, size in enumerate(shape))

    def quantize(self, x: torch.Tensor) -> torch.Tensor:
        """Real values in this tensor's dtype, rounded as by the QUANTIZE operator and saturated."""
        x = torch.as_tensor(x)
        if self._quantization is None:
            return x.to(self.dtype)
        scale, zero_point = self._broadcastable(self._quantization, x.device)
        steps, limits = (x.float() / scale).double().nan_to_num(), torch.iinfo(self.dtype)
        return ((steps + 0.5 * steps.sign()).trunc() + zero_point).clamp(limits.min, limits.max).to(self.dtype)

    def dequantize(self, q: torch.Tensor) -> torch.Tensor:
        q = torch.as_tensor(q)
        if self._quantization is None:
            return q.float()
        scale, zero_point = self._broadcastable(self._quantization, q.device)
        return (q.double() - zero_point).float() * scale

    def _broadcastable(self, parameters: Quantization, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        scales, zero_points = parameters.broadcastable(len(self.shape))
        return upload(scales, device), upload(zero_points, device)


def keywords(names: Mapping[str, int], indices: Sequence[int], subgraph: Subgraph) -> list[str]:
    """A signature's names, in the subgraph's order, which is that of a call. The file may list them in any other."""
    waiting = defaultdict(list)  # one tensor may be given twice, under two names
    for name, index in reversed([*names.items()]):
        waiting[index].append(name)
    return [waiting[index].pop() if waiting[index] else subgraph.tensors[index].name for index in indices]
