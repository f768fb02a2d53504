"""Low-bit depthwise filters, as the Triton and OpenCL kernels unpack them in registers."""

from typing import NamedTuple

import numpy as np

from ..ir.expr import FLOAT32
from ..ir.operations import Convolution, DynamicConvolution
from ..ir.packed import PackedArray, pack_codes


class PackedFilters(NamedTuple):
    """The last axis of each array is the output channels."""

    bits: int
    codes: np.ndarray  # a byte holds a channel's next weights, from its low end
    zero_points: np.ndarray | None  # as floats
    scales: np.ndarray | None


def packed_filters(op: Convolution | DynamicConvolution, multiple: int = 1) -> PackedFilters | None:
    """None unless the weights have under 8 bits, and one scale a channel. The channels are padded to a `multiple`."""
    if not (isinstance(op, Convolution) and isinstance(weights := op.stored, PackedArray) and weights.bits < 8):
        return None
    channels, factors = weights.shape[0], (weights.zero_points, weights.scales)
    if any(each is not None and (weights.dtype.kind != "f" or each.size not in (1, channels)) for each in factors):
        return None
    padded = channels + -channels % multiple
    codes = PackedArray(weights.codes, weights.bits, weights.shape, np.dtype(np.int8)).array.reshape(channels, -1)
    rows = np.pad(pack_codes(codes, weights.bits), ((0, padded - channels), (0, 0)))
    zero_points, scales = (None if each is None else np.resize(each, padded).astype(FLOAT32) for each in factors)
    return PackedFilters(weights.bits, np.ascontiguousarray(rows.T), zero_points, scales)
