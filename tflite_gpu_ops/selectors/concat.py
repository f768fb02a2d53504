"""The variants of concatenation, which are the same for every vendor."""

from collections.abc import Sequence
from enum import StrEnum

from .device import GpuInfo

AXES = "batch", "height", "width", "channels"


class ConcatVariant(StrEnum):
    ALIGNED_CHANNELS = "aligned_channels"
    ANY_CHANNELS = "any_channels"
    FLAT_HEIGHT = "flat_height"
    FLAT_WIDTH = "flat_width"
    UNSUPPORTED = "unsupported"


def select_concat(gpu: GpuInfo, *, axis: str, shapes: Sequence[Sequence[int]]) -> ConcatVariant:
    """Shapes are [batch, height, width, channels]. Unlike upstream, this also asks for equal batches."""
    if axis not in AXES:
        raise ValueError(f"axis is {axis!r}; it must be one of {', '.join(AXES)}")
    others = {tuple(size for name, size in zip(AXES, shape, strict=True) if name != axis) for shape in shapes}
    if axis == "batch" or len(shapes) < 2 or len(others) > 1:
        return ConcatVariant.UNSUPPORTED
    if axis != "channels":
        return ConcatVariant(f"flat_{axis}")
    aligned = len(shapes) == 2 and all(shape[3] % 4 == 0 for shape in shapes)
    return ConcatVariant.ALIGNED_CHANNELS if aligned else ConcatVariant.ANY_CHANNELS
