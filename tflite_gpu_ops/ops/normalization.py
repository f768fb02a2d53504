"""Softmax."""

import functools
import math

import torch

from ..ir.expr import FLOAT64, call, param
from ..ir.indexing import indices, load_all, offset_in, store
from ..ir.operations import Fused, Softmax
from ..tensors import numpy_dtype
from .activations import NEGATIVE_SLOPE, activation_epilogue, check_activation
from .arguments import FLOATS, check_tensor, checked_axis
from .call_forms import either, into, is_autocast
from .dispatch import CACHED_CALLS, Run, run
from .library import define

Tensor = torch.Tensor
_RESULTS = *FLOATS, torch.float64


def softmax(
    input: Tensor | None = None,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    beta: float = 1.0,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Tensor | None = None,
    x: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    """activation(torch.softmax(beta * input, dim, dtype)). `x` and `axis` are other names for `input` and `dim`."""
    if x is not None or axis is not None or input is None or dim is None:
        input = either("input", input, "x", x)
        dim = either("dim", dim, "axis", axis, default=-1)
    if out is not None:
        return into(out, _softmax, input, dim, beta, activation, negative_slope, dtype)
    return _softmax(input, dim, beta, activation, negative_slope, dtype)


def _allocate(
    x: Tensor, dim: int, beta: float, activation: str | None, negative_slope: float, dtype: torch.dtype | None
) -> Tensor:
    check_tensor("input", x, _RESULTS if dtype is None else (x.dtype,), x.device)
    if dtype not in (None, *_RESULTS):
        raise TypeError(f"dtype must be {' or '.join(map(str, _RESULTS))}, got {dtype}")
    checked_axis(dim, max(x.dim(), 1))
    check_activation(activation, negative_slope)
    if activation is not None and (dtype or x.dtype) == torch.float64:
        raise TypeError(f"activation is {activation!r}, but a softmax in torch.float64 takes none")
    return x.new_empty(x.shape, dtype=dtype)


def _fill(y: Tensor, x: Tensor, dim: int, beta: float, activation: str | None, negative_slope: float, _: object) -> Run:
    if x.dtype not in _RESULTS or torch.promote_types(x.dtype, y.dtype) != y.dtype:  # a kernel only widens
        x = x.to(y.dtype)
    shape = x.shape or (1,)
    width, inner = shape[dim], math.prod(shape[dim % len(shape) + 1 :])
    if y.dtype == torch.float64:
        return run(
            _in_float64(width, inner, beta, x.dtype), [x.reshape(-1, width, inner)], [], y.view(-1, width, inner)
        )
    return run(_operation(width, inner, beta, activation, negative_slope), [x[None]], [], y[None])


@functools.lru_cache(CACHED_CALLS)
def _operation(width: int, inner: int, beta: float, activation: str | None, negative_slope: float) -> Softmax:
    return Softmax(width, beta, None, activation_epilogue(activation, negative_slope), inner)


@functools.lru_cache(CACHED_CALLS)
def _in_float64(width: int, inner: int, beta: float, source: torch.dtype) -> Fused:
    """The library's kernels compute in float32, so this one is generated."""
    shape = width, inner
    x = load_all(0, numpy_dtype(source), shape).cast(FLOAT64) * param(beta, FLOAT64)
    terms = call("exp", x - x.amax(-2))
    return Fused("softmax_float64", (store(0, offset_in(shape, indices(shape)), terms / terms.sum(-2)),))


def _autocast(device_type: str, x: Tensor, *options: object) -> tuple:
    """On a GPU the result is float32, unless the call names a dtype."""
    if device_type == "cuda" and options[-1] is None and is_autocast(device_type, x):
        return x, *options[:-1], torch.float32
    return x, *options


_softmax = define(
    "softmax(Tensor x, int dim, float beta, str? activation, float negative_slope=0.01, ScalarType? dtype=None) "
    "-> Tensor",
    _allocate,
    _fill,
    _autocast,
)
