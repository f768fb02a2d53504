"""TFLite's rules for padding and output size."""

from collections.abc import Sequence

from ...ir.graph import Value
from ...ir.indexing import Shape
from ...ir.operations import Window
from ..builder import Builder
from ..checks import require
from ..schema.model_generated import Padding


def sliding_window(
    b: Builder, kernel: Shape, out_channels: int, dilation: Shape = (1, 1), x: Value | None = None
) -> Window:
    """The window of the current operator over `x`, by default its first input."""
    x = x or b.input(0)
    stride, padding = (b.options["StrideH"], b.options["StrideW"]), b.options["Padding"]
    check_window([*kernel, *stride, *dilation], padding)
    images, height, width, channels = x.shape
    vertical = sliding_axis(height, kernel[0], stride[0], dilation[0], padding)
    horizontal = sliding_axis(width, kernel[1], stride[1], dilation[1], padding)
    sizes, strides, dilations, pads = zip(vertical, horizontal, strict=True)
    fields = *x.shape, *sizes, out_channels, *kernel, *strides, *dilations, *pads
    window = Window(*fields)
    padded = images, window.pad_top + height + window.pad_bottom, window.pad_left + width + window.pad_right, channels
    b.limits.check_tensor("the padded input", padded, x.dtype.itemsize)
    return window


def check_window(sizes: Sequence[int], padding: int) -> None:
    require(min(sizes) > 0, "kernel sizes, strides and dilations must be positive")
    require(padding in (Padding.SAME, Padding.VALID), f"padding {padding} is neither SAME nor VALID")


def image_channels(b: Builder) -> int:
    shape = b.input(0).shape
    require(len(shape) == 4, f"the input must have rank 4, not the shape {list(shape)}")
    return shape[3]


def leading_padding(size: int, kernel: int, stride: int, padding: int) -> int:
    check_window([kernel, stride], padding)
    return sliding_axis(size, kernel, stride, 1, padding)[3]


def output_size(size: int, kernel: int, stride: int, padding: int) -> int:
    return sliding_axis(size, kernel, stride, 1, padding)[0]


def sliding_axis(size: int, kernel: int, stride: int, dilation: int, padding: int) -> tuple[int, int, int, int]:
    """Output size, stride, dilation and leading padding. A stride or dilation that is never applied becomes 1."""
    extent = (kernel - 1) * dilation + 1
    outputs = -(-size // stride) if padding == Padding.SAME else max((size - extent) // stride + 1, 0)
    before = max((outputs - 1) * stride + extent - size, 0) // 2  # an odd cell goes at the end
    return outputs, stride if outputs > 1 else 1, dilation if kernel > 1 else 1, before
