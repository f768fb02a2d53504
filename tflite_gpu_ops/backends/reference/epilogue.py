"""The epilogue in plain torch. Integers are int32 between its stages."""

from collections.abc import Callable
from dataclasses import astuple

import numpy as np
import torch
from torch.nn import functional

from ...ir.epilogue import Curve, Epilogue
from ...ir.operations import Elementwise, Problem
from ...ir.rounding import FixedPoint, Float32Product, Float64Product, Quotient, Rounding, Unrounded
from ...ir.sums import FloatSum, LinearSum, StagedSum, Sum
from ...tensors import upload

Stage = Callable[[torch.Tensor], torch.Tensor]
Constant = Callable[[np.ndarray], torch.Tensor]

CURVES: dict[Curve, Stage] = {
    Curve.TANH: torch.tanh,
    Curve.SIGMOID: torch.sigmoid,
    Curve.HARD_SWISH: functional.hardswish,
}


class Finisher:
    """Applies a problem's epilogue to accumulators, which it may overwrite. Channels are last, unless it says so."""

    def __init__(self, epilogue: Epilogue, problem: Problem, device: torch.device) -> None:
        self.shape, self.epilogue = problem.output.shape, epilogue
        axis = problem.operation.channel_axis if isinstance(problem.operation, Elementwise) else None
        trailing = () if axis is None else (1,) * (len(self.shape) - 1 - axis)

        def by_channel(values: np.ndarray) -> torch.Tensor:
            return upload(values.reshape(-1, *trailing), device)

        keeps_negatives = bool(np.any(epilogue.bounds[0] < np.asarray(epilogue.zero_point)))
        self.bias = None if epilogue.bias is None else by_channel(epilogue.bias)
        self.round = epilogue.rounding and _rounder(epilogue.rounding, by_channel, keeps_negatives)
        self.zero_point = by_channel(np.array(epilogue.zero_point, np.int32)) if np.any(epilogue.zero_point) else None
        self.add = epilogue.residual and _adder(epilogue.residual, lambda values: upload(values, device))
        self.table = None if epilogue.table is None else upload(epilogue.table, device)

    def __call__(self, value: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        if self.bias is not None:
            value = value.add_(self.bias)
        if self.round:
            value = self.round(value)
        if self.zero_point is not None:
            value = value.add_(self.zero_point)
        if self.epilogue.dtype.kind == "f" or self.epilogue.dtype.itemsize < value.itemsize or self.epilogue.clamp:
            value = value.clamp_(*self.epilogue.bounds)
        if self.add:
            residual = with_rank(residual, len(self.shape))
            value = self.add(value.reshape(len(value), *self.shape), residual)
        if self.epilogue.curve:
            value = CURVES[self.epilogue.curve](value)
        return value if self.table is None else self.table[value & 255]


def with_rank(x: torch.Tensor, rank: int) -> torch.Tensor:
    """Insert the axes that broadcasting would, but after the sample axis."""
    return x.reshape(len(x), *(1,) * (rank + 1 - x.dim()), *x.shape[1:])


def _rounder(rounding: Rounding, constant: Constant, keeps_negatives: bool) -> Stage:
    if isinstance(rounding, FixedPoint):
        return _fixed_point(rounding, constant, keeps_negatives)
    # A tensor, because CUDA divides by a Python number through its reciprocal.
    scale = constant(rounding.scale)
    match rounding:
        case Float32Product():
            return lambda a: a.float().mul_(scale).nan_to_num_(2**30).clamp_(-(2**30), 2**30).round_().int()
        case Float64Product():
            return lambda a: _round_away(a.double().mul_(scale))
        case Quotient():
            return lambda a: _round_away((a / scale).double())
        case Unrounded():
            return lambda a: a.float().mul_(scale)


def _fixed_point(rounding: FixedPoint, constant: Constant, keeps_negatives: bool = True) -> Stage:
    """Where a ReLU follows, it does not matter which way negative ties go."""
    left, multiplier, addend, away, shift = map(constant, astuple(rounding))
    left, negative_bias = left.int(), (away << 31).neg().int()
    shifts_left = rounding.left.any()

    def apply(a: torch.Tensor) -> torch.Tensor:
        if shifts_left:
            a = a << left
        product = a.long().mul_(multiplier).add_(addend)
        if keeps_negatives:
            product += a & negative_bias
        return a.copy_(product.bitwise_right_shift_(shift))

    return apply


def _round_away(x: torch.Tensor) -> torch.Tensor:
    whole = x.trunc()
    whole += (2 * (x - whole)).trunc()
    return torch.where(whole.abs() < 2**31, whole, -(2**31)).int()


def _adder(total: Sum, constant: Constant) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    match total:
        case FloatSum():
            return lambda a, b: (a + b).clamp_(*total.clamp)
        case LinearSum(first, second, offset, shift, clamp, zero_point):
            return lambda a, b: ((a * first + b.int() * second + offset >> shift) + zero_point).clamp_(*clamp)
        case StagedSum():
            firsts, seconds = (constant(table.astype(np.int32)) for table in (total.first, total.second))
            rescale = _fixed_point(total.rounding, constant)  # negative values index from the end, as their bits would
            return lambda a, b: (rescale(firsts[a] + seconds[b.int()]) + total.zero_point).clamp_(*total.clamp)
