"""Softmax."""

import functools
import math

import torch

from ..ir.operations import Softmax
from .arguments import FLOATS, activation_epilogue, check_tensor, checked_axis
from .dispatch import CACHED_CALLS, Run, run
from .library import define


def softmax(x: torch.Tensor, dim: int = -1, *, beta: float = 1.0, activation: str | None = None) -> torch.Tensor:
    """activation(torch.softmax(beta * x, dim))."""
    return _softmax(x, dim, beta, activation)


def _allocate(x: torch.Tensor, dim: int, beta: float, activation: str | None) -> torch.Tensor:
    check_tensor("x", x, FLOATS, x.device)
    checked_axis(dim, max(x.dim(), 1))
    activation_epilogue(activation)
    return x.new_empty(x.shape)


def _fill(y: torch.Tensor, x: torch.Tensor, dim: int, beta: float, activation: str | None) -> Run:
    shape = x.shape or (1,)
    operation = _operation(shape[dim], math.prod(shape[dim % len(shape) + 1 :]), beta, activation)
    return run(operation, [x[None]], [], y[None])


@functools.lru_cache(CACHED_CALLS)
def _operation(width: int, inner: int, beta: float, activation: str | None) -> Softmax:
    return Softmax(width, beta, None, activation_epilogue(activation), inner)


_softmax = define("softmax(Tensor x, int dim, float beta, str? activation) -> Tensor", _allocate, _fill)
