"""Softmax."""

import functools
import math

import torch

from ..ir.operations import Softmax
from .activations import NEGATIVE_SLOPE, activation_epilogue, check_activation
from .arguments import FLOATS, check_tensor, checked_axis
from .dispatch import CACHED_CALLS, Run, run
from .library import define


def softmax(
    x: torch.Tensor,
    dim: int = -1,
    *,
    beta: float = 1.0,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
) -> torch.Tensor:
    """activation(torch.softmax(beta * x, dim))."""
    return _softmax(x, dim, beta, activation, negative_slope)


def _allocate(x: torch.Tensor, dim: int, beta: float, activation: str | None, negative_slope: float) -> torch.Tensor:
    check_tensor("x", x, FLOATS, x.device)
    checked_axis(dim, max(x.dim(), 1))
    check_activation(activation, negative_slope)
    return x.new_empty(x.shape)


def _fill(
    y: torch.Tensor, x: torch.Tensor, dim: int, beta: float, activation: str | None, negative_slope: float
) -> Run:
    shape = x.shape or (1,)
    operation = _operation(shape[dim], math.prod(shape[dim % len(shape) + 1 :]), beta, activation, negative_slope)
    return run(operation, [x[None]], [], y[None])


@functools.lru_cache(CACHED_CALLS)
def _operation(width: int, inner: int, beta: float, activation: str | None, negative_slope: float) -> Softmax:
    return Softmax(width, beta, None, activation_epilogue(activation, negative_slope), inner)


_softmax = define(
    "softmax(Tensor x, int dim, float beta, str? activation, float negative_slope=0.01) -> Tensor", _allocate, _fill
)
