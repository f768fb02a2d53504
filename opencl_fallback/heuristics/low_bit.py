"""Low-bit weights that the generic convolution unpacks as it stages them, so that the device holds no other form."""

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
    """None unless each slice of inputs lies in one word and one run. The arrays are those of `few_row_product`."""
    weights = op.stored
    if not (isinstance(weights, PackedArray) and weights.bits < 8 and weights.size < 2**31 and op.groups == 1):
        return None
    zeros, scales = weights.zero_points, weights.scales
    zero_run, scale_run = (weights.size // (1 if factors is None else factors.size) for factors in (zeros, scales))
    if weights.shape[-1] % 4 or zero_run % 4 or scale_run % 4 or weights.codes.size % 4:
        return None
    if weights.dtype.kind != "f" and (zeros is not None or scales is not None):
        return None
    macros: dict[str, Any] = {"code_bits": weights.bits, "has_zeros": zeros is not None}
    if scales is not None:
        scales, macros["scale_type"] = scales.ravel(), type_name(scales.dtype)
    if zeros is not None:
        zeros = zeros.ravel().astype(np.int32)
    return LowBit((weights.codes.view(np.int32), scales, scale_run, zeros, zero_run), macros)
