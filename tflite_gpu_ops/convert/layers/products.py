"""The operators that have weights, as torch functions of their input, their weights and their bias."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from ...importer.file import Operator
from .splitting import Layer


class Operands(NamedTuple):
    """The indices of a product's tensors. An absent bias is -1."""

    x: int
    weights: int
    bias: int


_POSITIONS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"), (0, 1, 2)),
    "TRANSPOSE_CONV": (2, 1, 3),
}


def operands_of(operator: Operator) -> Operands | None:
    if operator.name not in _POSITIONS or operator.options.get("WeightsFormat"):
        return None
    return Operands(*(operator.inputs[n] if n < len(operator.inputs) else -1 for n in _POSITIONS[operator.name]))


def channel_axis(operator: Operator) -> int:
    """The axis of the weights that counts the result's channels, which are its last axis."""
    if operator.name == "BATCH_MATMUL":
        return -2 if operator.options.get("AdjY") else -1
    return -1 if operator.name == "DEPTHWISE_CONV_2D" else 0


class Product:
    """Up to the activation. Inputs lead with the samples, and weights have the file's layout."""

    def __init__(self, layer: Layer, operands: Operands) -> None:
        self.name, self.operands, options = layer.operator.name, operands, layer.operator.options
        self.channel_axis = channel_axis(layer.operator)
        self.has_patches = self.name in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
        self._shape, self._result = layer.tensors[operands.x].shape, layer.result.shape
        self._transposes = bool(options.get("AdjX")), bool(options.get("AdjY"))
        weights = layer.tensors[operands.weights].shape
        if "CONV" in self.name:
            self._kernel, self._stride = weights[1:3], (options["StrideH"], options["StrideW"])
            self._dilation = options.get("DilationHFactor", 1), options.get("DilationWFactor", 1)
            self._groups = self._shape[3] // (1 if self.name == "DEPTHWISE_CONV_2D" else weights[3])
            large, small = (self._result, self._shape) if self.name == "TRANSPOSE_CONV" else (self._shape, self._result)
            sides = zip(small[1:3], self._stride, self._kernel, self._dilation, large[1:3], strict=True)
            self._excess = [(n - 1) * stride + (k - 1) * gap + 1 - size for n, stride, k, gap, size in sides]
            self._near = [max(total, 0) // 2 for total in self._excess]

    @classmethod
    def of(cls, layer: Layer) -> "Product | None":
        """If the layer multiplies its one input by constants."""
        operands = operands_of(layer.operator)
        return cls(layer, operands) if operands and layer.inputs == (operands.x,) else None

    def __call__(self, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.name == "FULLY_CONNECTED":
            y = functional.linear(x.reshape(-1, weights.shape[1]), weights, bias)
        elif self.name == "BATCH_MATMUL":
            x = x.reshape(len(x), *(1,) * (len(self._result) - len(self._shape)), *self._shape)
            y = (x.mT if self._transposes[0] else x) @ (weights.mT if self._transposes[1] else weights)
        elif self.name == "TRANSPOSE_CONV":
            y = functional.conv_transpose2d(_images(x), weights.permute(3, 0, 1, 2), None, self._stride)
            y = functional.pad(y, [-pad for pad in self._pads]).permute(0, 2, 3, 1)
            y = y if bias is None else y + bias
        else:
            images, padding = self._padded(x)
            weights = weights.permute((3, 0, 1, 2) if self.name == "DEPTHWISE_CONV_2D" else (0, 3, 1, 2))
            y = functional.conv2d(images, weights, bias, self._stride, padding, self._dilation, self._groups)
            y = y.permute(0, 2, 3, 1)
        return y.reshape(len(x), *self._result)

    def as_matrix(self, weights: torch.Tensor) -> torch.Tensor:
        """With a row for each channel of the result."""
        return weights.movedim(self.channel_axis, 0).flatten(1)

    def from_matrix(self, matrix: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        sizes = list(shape)
        return matrix.reshape(sizes.pop(self.channel_axis), *sizes).movedim(0, self.channel_axis).contiguous()

    def patches(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """[groups, places, depth]: what the weights of one channel meet, in their order. It needs `has_patches`."""
        if self.name == "FULLY_CONNECTED":
            return x.reshape(1, -1, weights.shape[1])
        images, padding = self._padded(x)
        columns = functional.unfold(images, self._kernel, self._dilation, padding, self._stride)
        columns = columns.unflatten(1, (self._groups, -1, math.prod(self._kernel)))
        return columns.permute(1, 0, 4, 3, 2).flatten(3).flatten(1, 2)

    @property
    def _pads(self) -> list[int]:
        """In the order of torch's `pad`."""
        return [pad for axis in (1, 0) for pad in (self._near[axis], self._excess[axis] - self._near[axis])]

    def _padded(self, x: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
        """torch's own padding serves where both sides have the same."""
        if all(total <= 0 or total % 2 == 0 for total in self._excess):
            return _images(x), tuple(self._near)
        return functional.pad(_images(x), self._pads), (0, 0)


def _images(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(0, 1).permute(0, 3, 1, 2)
