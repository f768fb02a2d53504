"""Operators that scale each row by something of the whole row."""

import math

import numpy as np
import torch
from torch.nn import functional

from ...ir.epilogue import Epilogue, dtype_range
from ...ir.operations import Softmax
from ...ir.rounding import scaling
from ...quantization import fixed_point as fixed
from ...quantization import softmax as tables
from ..builder import Builder, literal
from ..checks import affine, require
from ..table import BYTES, FLOAT, QUANTIZED, lowers, same


@lowers("SOFTMAX", "SoftmaxOptions", [*same((*FLOAT, *QUANTIZED)), ("int8", "int16"), ("uint8", "int16")])
def softmax(b: Builder) -> None:
    """A fixed-point result spans its dtype from 0 to 1, whatever its tensor's scale says."""
    x, beta, dtype = b.input(0), float(b.options["Beta"]), b.result.dtype
    require(x.shape, "the input must not be a scalar")
    require(math.isfinite(beta) and (beta >= 0 or x.dtype.kind == "f"), f"beta is {beta}")
    if x.dtype.kind == "f":
        return b.emit(Softmax(x.shape[-1], beta, None, Epilogue(dtype)), [x], x.shape)
    if x.dtype == np.int16:
        both = tables.int16_tables(float(np.float32(affine(b.tensor(0)).scale) * np.float32(beta)))
        return b.define(b.formula(_int16_softmax, [x, *map(literal, both)], x.shape))
    table, zero_point, scale = b.profile.softmax_table(affine(b.tensor(0)), beta), int(dtype_range(dtype)[0]), 1.0
    if table.dtype.kind == "f":
        zero_point, scale = affine(b.result).zero_point, affine(b.result).scale
    b.emit(Softmax(x.shape[-1], beta, table, Epilogue(dtype, zero_point=zero_point), out_scale=scale), [x], x.shape)


def _distances(x: torch.Tensor) -> torch.Tensor:
    return x.amax(-1, keepdim=True).long() - x


def _int16_softmax(x: torch.Tensor, exponentials: torch.Tensor, inverses: torch.Tensor) -> torch.Tensor:
    terms = exponentials[_distances(x)].long()
    total = terms.sum(-1, keepdim=True).clamp(1, 2**31 - 1)
    length = fixed.bit_length(total)
    inverse = inverses[(((total << 31 - length) + 2**13 >> 14) - 2**16).clamp(0, 2**16 - 1)]
    return (terms * inverse + (1 << length - 1 >> 1) >> length - 1).clamp(0, 32767)


@lowers("LOG_SOFTMAX", "", same((*FLOAT, *BYTES)))
def log_softmax(b: Builder) -> None:
    x = b.input(0)
    if x.dtype.kind == "f":
        return b.define(b.formula(lambda x: x.log_softmax(-1), [x], x.shape))
    scale, (low, high) = affine(b.tensor(0)).scale, dtype_range(x.dtype)
    (differences, counts), (multiplier, exponent) = tables.scaled_differences(scale), tables.difference_scaling(scale)
    back, reach = scaling(2 ** (31 - exponent) / multiplier), int(counts.sum())

    def logarithms(x: torch.Tensor, differences: torch.Tensor, exponentials: torch.Tensor) -> torch.Tensor:
        distances = _distances(x)
        total = fixed.log(fixed.shifted_away(exponentials[distances], 12).sum(-1, keepdim=True).clamp(max=2**31 - 1))
        is_near = -distances > fixed.rescaled(total - 2**31, *back).clamp(min=-reach)
        return torch.where(is_near, fixed.shifted_away(differences[distances] - total, 22) + high, low).clamp(low, high)

    b.define(b.formula(logarithms, [x, literal(differences), literal(tables.exponentials(scale))], x.shape))


@lowers("L2_NORMALIZATION", "", same((*FLOAT, *BYTES)))
def l2_normalization(b: Builder) -> None:
    x = b.input(0)
    if x.dtype.kind == "f":
        return b.define(b.formula(lambda x: functional.normalize(x, dim=-1, eps=1e-6), [x], x.shape))
    zero_point, is_signed = affine(b.tensor(0)).zero_point, x.dtype.kind == "i"

    def normalized(x: torch.Tensor) -> torch.Tensor:
        steps = x.long() - zero_point
        multiplier, exponent = fixed.inverse_square_root(steps.square().sum(-1, keepdim=True))
        if is_signed:
            return fixed.rescaled(steps, multiplier, exponent + 7).clamp(-128, 127)
        return (fixed.rescaled(128 * steps, multiplier, exponent) + 128).clamp(0, 255)

    b.define(b.formula(normalized, [x], x.shape))
