"""Puts a twin's weights into a file's product, in the file's layout and with what the converter folded into them."""

from collections.abc import Iterator

import torch

from ...convert.layers import FloatProduct
from .counterparts import distance
from .graph import Weights

_REPRODUCED = 1e-6


def restored(
    function: FloatProduct, weights: Weights, x: torch.Tensor, twins_x: torch.Tensor, y: torch.Tensor
) -> FloatProduct | None:
    """The product that gives the twin's `y` from the file's `x`, if a form of the twin's weights does."""
    for matrix, bias in _forms(function, weights, x, twins_x):
        arranged = function.product.from_matrix(matrix, function.weights.shape)
        product = FloatProduct(function.product, arranged, bias, weights.bounds)
        if distance(product(x)[0], y) < _REPRODUCED:
            return product
    return None


def _forms(
    function: FloatProduct, weights: Weights, x: torch.Tensor, twins_x: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    matrix, bias, name = weights.matrix, weights.bias, function.product.name
    yield matrix, bias
    depth = matrix.shape[1]
    if name == "FULLY_CONNECTED":  # a module flattens a picture with its channels first, and the file with them last
        for channels in (n for n in range(2, depth) if depth % n == 0):
            yield matrix.unflatten(1, (channels, -1)).mT, bias
    channels = depth if name == "FULLY_CONNECTED" else x.shape[-1]
    if twins_x.numel() == x.numel() and depth % channels == 0:  # the gain and bias of a normalization in front
        pair = x.reshape(-1, channels), twins_x.movedim(weights.channel_axis, -1).reshape(-1, channels)
        gain, shift = (each.repeat(depth // channels) for each in _line(*pair))
        yield matrix * gain, bias + matrix @ shift


def _line(x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each column, the gain and shift that take x to y. A constant column gets the others' median gain."""
    centred = x.double() - x.double().mean(0)
    gain = (centred * y).sum(0) / centred.square().sum(0)
    gain = gain.where(gain.isfinite(), gain.nanmedian())
    return gain.float(), (y - gain * x).mean(0).float()
