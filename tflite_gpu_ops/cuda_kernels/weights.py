"""Tensor cores and dp4a take int8 weights. uint8 ones become int8 plus an offset, whose share is summed apart."""

from ..operations import Convolution


def weight_offset(op: Convolution) -> int | None:
    """The smallest offset that makes the weights fit, and zero too, which pads them. It must be an int8 itself."""
    least, most = min(int(op.weights.min()), 0), max(int(op.weights.max()), 0)
    offset = max(most - 127, 0) + min(least + 128, 0)
    return offset if most - least <= 255 and offset <= 127 else None
