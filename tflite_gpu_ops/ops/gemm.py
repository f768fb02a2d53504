"""The quantized matrix product."""

import functools

import torch

from ..ir.operations import QuantizedGemm
from .arguments import check_range, check_tensor, with_depth
from .dispatch import CACHED_CALLS, Run, run
from .library import define

Tensor = torch.Tensor

BYTES = torch.uint8, torch.int8
_RESULTS = *BYTES, torch.int16
_operation = functools.lru_cache(CACHED_CALLS)(QuantizedGemm)


def quantized_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    x_zero_point: int,
    weight_zero_point: int,
    multiplier: int | Tensor,
    shift: int | Tensor,
    out_zero_point: int,
    out_dtype: torch.dtype,
    clamp: tuple[int, int] | None = None,
) -> Tensor:
    """x [M, K] times weight [N, K], plus an int32 bias, scaled by multiplier * 2**(shift - 31) as gemmlowp rounds it.

    `multiplier` and `shift` are ints, or int32 tensors with one value for each of the N channels.
    """
    multipliers, one_multiplier = (multiplier, 0) if isinstance(multiplier, Tensor) else (None, multiplier)
    shifts, one_shift = (shift, 0) if isinstance(shift, Tensor) else (None, shift)
    zero_points = x_zero_point, weight_zero_point, out_zero_point
    bounds = None if clamp is None else tuple(clamp)
    return _quantized_gemm(
        x, weight, bias, multipliers, shifts, one_multiplier, one_shift, zero_points, out_dtype, bounds
    )


def _allocate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multipliers: Tensor | None,
    shifts: Tensor | None,
    multiplier: int,
    shift: int,
    zero_points: tuple[int, ...],
    out_dtype: torch.dtype,
    clamp: tuple[int, ...] | None,
) -> Tensor:
    check_tensor("x", x, BYTES, x.device, ("M", "K"))
    check_tensor("weight", weight, BYTES, x.device, ("N", x.shape[1]))
    for name, vector in ("bias", bias), ("multiplier", multipliers), ("shift", shifts):
        check_tensor(name, vector, (torch.int32,), x.device, weight.shape[:1])
    if out_dtype not in _RESULTS:
        raise TypeError(f"out_dtype must be {' or '.join(map(str, _RESULTS))}, got {out_dtype}")
    check_range("multiplier", multiplier, torch.int32)
    check_range("shift", shift, torch.int32)
    check_range("x_zero_point", zero_points[0], x.dtype)
    check_range("weight_zero_point", zero_points[1], weight.dtype)
    check_range("out_zero_point", zero_points[2], out_dtype)
    if clamp is not None and (len(clamp) != 2 or clamp[0] > clamp[1]):
        raise ValueError(f"clamp must be (low, high) with low <= high, got {clamp}")
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=out_dtype)


def _fill(
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multipliers: Tensor | None,
    shifts: Tensor | None,
    multiplier: int,
    shift: int,
    zero_points: tuple[int, ...],
    out_dtype: torch.dtype,
    clamp: tuple[int, ...] | None,
) -> Run:
    limits, (x_zero, weight_zero, out_zero) = torch.iinfo(out_dtype), zero_points
    bounds = tuple(min(max(bound, limits.min), limits.max) for bound in clamp or (limits.min, limits.max))
    scaling = multiplier if multipliers is None else None, shift if shifts is None else None
    operation = _operation(bias is not None, x_zero, weight_zero, *scaling, out_zero, bounds)
    return run(operation, [with_depth(x, x_zero)], [with_depth(weight, weight_zero), bias, multipliers, shifts], y)


_quantized_gemm = define(
    "quantized_gemm(Tensor x, Tensor weight, Tensor? bias, Tensor? multipliers, Tensor? shifts, SymInt multiplier, "
    "SymInt shift, SymInt[3] zero_points, ScalarType out_dtype, SymInt[]? clamp) -> Tensor",
    _allocate,
    _fill,
)
