"""Low-bit weights that the generic convolution unpacks as it stages them, so that the device holds no other form."""

import math
from typing import Any, NamedTuple

import numpy as np

from tflite_gpu_ops.ir.operations import Convolution
from tflite_gpu_ops.ir.packed import PackedArray

from ..spec import Argument, type_name


class LowBit(NamedTuple):
    """For low_bit.cl."""

    arguments: tuple[Argument, ...]
    macros: dict[str, Any]


def low_bit_of(op: Convolution) -> LowBit | None:
    """The arrays are those of `few_row_product`, so that one copy serves any number of rows."""
    weights = op.stored
    if not (isinstance(weights, PackedArray) and weights.bits < 8 and weights.size < 2**31):
        return None
    codes, zeros, scales = weights.codes, weights.zero_points, weights.scales
    zero_run, scale_run = (weights.size // (1 if factors is None else factors.size) for factors in (zeros, scales))
    macros: dict[str, Any] = {"code_bits": weights.bits, "has_zeros": zeros is not None}
    macros["codes_aligned"] = math.gcd(weights.shape[-1], zero_run, scale_run) % 4 == 0
    if scales is not None:
        scales, macros["scale_type"] = scales.ravel(), type_name(scales.dtype)
    if zeros is not None:
        zeros = zeros.ravel().astype(np.int32)
    return LowBit((codes if codes.size % 4 else codes.view(np.int32), scales, scale_run, zeros, zero_run), macros)
