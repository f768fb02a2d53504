"""Fits and rounds one layer's weights by the second moments of its inputs, as GPTQ does (Frantar et al., 2022)."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch

from ...convert.layers import Product
from ...convert.trainable.weights import Trained

_PATCH_VALUES = 2**22  # that are unfolded at a time
_LEAST_DAMPING = 0.01
_BLOCK = 64


class Grid(NamedTuple):
    """The values that each weight can take, in the layout of `Product.as_matrix`."""

    step: torch.Tensor
    low: torch.Tensor  # in steps from 0
    high: torch.Tensor

    @classmethod
    def of(cls, trained: Trained, product: Product, device: torch.device) -> Self | None:
        """None for floats."""
        if trained.tensor.dtype.kind == "f":
            return None
        arrays = trained.step, *(bound - trained.zero_point for bound in trained.bounds)
        tensors = (torch.tensor(x, dtype=torch.float32, device=device).expand(trained.tensor.shape) for x in arrays)
        return cls(*map(product.as_matrix, tensors))


class Moments:
    """Of the patches that each group's weights meet. They are centred where a bias can take the mean."""

    def __init__(self, product: Product, x: torch.Tensor, weights: torch.Tensor, is_centred: bool) -> None:
        self._product, self._x, self._weights = product, x, weights
        first = product.patches(x[:1], weights)
        self._chunk, self._places = max(_PATCH_VALUES // first.numel(), 1), len(x) * first.shape[1]
        self._mean = torch.zeros_like(first[:, :1])
        if is_centred:
            self._mean = torch.stack([each.sum(1, keepdim=True) for each in self._patches()]).sum(0) / self._places
        groups, _, depth = first.shape
        second = first.new_zeros((groups, depth, depth), dtype=torch.float64)
        for each in self._patches():
            second += each.mT @ each
        # The fewer the places for each weight, the less they can be trusted.
        diagonal = second.diagonal(dim1=1, dim2=2)
        diagonal += max(_LEAST_DAMPING, depth / self._places) * diagonal.mean(1, keepdim=True)
        diagonal += diagonal == 0
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(second))

    def least_squares(self, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The changes of the weights' matrix and of the bias that best add `residual` to the result."""
        groups, channels = len(self._mean), residual.shape[-1]
        parts = (each.reshape(-1, groups, channels // groups).permute(1, 2, 0) for each in residual.split(self._chunk))
        products = sum(part @ patches for part, patches in zip(parts, self._patches(), strict=True))
        change = (torch.as_tensor(products).double() @ self.inverse).float()
        return change.flatten(0, 1), residual.reshape(-1, channels).mean(0) - (change * self._mean).sum(2).flatten()

    def _patches(self) -> Iterator[torch.Tensor]:
        return (self._product.patches(x, self._weights) - self._mean for x in self._x.split(self._chunk))


def rounded_with_feedback(matrix: torch.Tensor, moments: Moments, grid: Grid) -> torch.Tensor:
    """Column by column. The columns that are still free make up for each one's rounding."""
    groups, depth, _ = moments.inverse.shape
    factor = torch.linalg.cholesky(moments.inverse, upper=True)
    factor = (factor / factor.diagonal(dim1=1, dim2=2)[..., None]).float()
    free, step, low, high = (x.reshape(groups, -1, depth) for x in (matrix.clone(), *grid))
    for start in range(0, depth, _BLOCK):
        end = min(start + _BLOCK, depth)
        errors = []
        for n in range(start, end):
            rounded = (free[..., n] / step[..., n]).round_().clamp_(low[..., n], high[..., n]).mul_(step[..., n])
            errors.append(free[..., n] - rounded)
            free[..., n:end] -= errors[-1][..., None] * factor[:, None, n, n:end]
        free[..., end:] -= torch.stack(errors, 2) @ factor[:, start:end, end:]
    return free.reshape(matrix.shape)
