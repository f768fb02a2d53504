"""Which axes of an input are a picture's height, width and channels."""

from typing import NamedTuple

from ...runtime.tensor_info import TensorInfo

MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Layout(NamedTuple):
    height_axis: int  # the width's is the next
    channels: int
    channels_first: bool


def image_layout(info: TensorInfo) -> Layout | None:
    """The layout, or None if the input is no picture. A free axis holds no channels, whatever stands in for it."""
    sizes = [None if axis in info.dynamic_axes and size == 1 else size for axis, size in enumerate(info.shape)]
    match sizes:
        case [1 | None, _, _, int(channels)] if channels in MODES:
            return Layout(1, channels, False)
        case [1 | None, int(channels), _, _] if channels in MODES:
            return Layout(2, channels, True)
        case [_, _, int(channels)] if channels in MODES:
            return Layout(0, channels, False)
        case [1 | None, _, _]:
            return Layout(1, 1, False)
    return None
