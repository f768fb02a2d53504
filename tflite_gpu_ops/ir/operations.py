"""The few kinds of work that all of TFLite's operators lower to, and that back ends implement.

An operation describes one sample. Its tensors are contiguous, and it views them in whatever shape it names.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..selectors import ConvolutionKernel
from .epilogue import Epilogue
from .meanings import Meaning

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """A window that slides over [images, height, width, channels] and gives `out_channels` at each place."""

    images: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    out_channels: int
    kernel_height: int = 1
    kernel_width: int = 1
    stride_y: int = 1
    stride_x: int = 1
    dilation_y: int = 1
    dilation_x: int = 1
    pad_top: int = 0
    pad_left: int = 0

    @property
    def input_shape(self) -> Shape:
        return self.images, self.height, self.width, self.channels

    @property
    def output_shape(self) -> Shape:
        return self.images, self.out_height, self.out_width, self.out_channels

    @property
    def places(self) -> int:
        return self.images * self.out_height * self.out_width

    @property
    def taps(self) -> int:
        return self.kernel_height * self.kernel_width

    @property
    def is_pointwise(self) -> bool:
        return self.taps == self.stride_y == self.stride_x == 1 and self.input_shape[:3] == self.output_shape[:3]

    @property
    def pad_bottom(self) -> int:
        last = (self.out_height - 1) * self.stride_y + (self.kernel_height - 1) * self.dilation_y
        return max(last + 1 - self.pad_top - self.height, 0)

    @property
    def pad_right(self) -> int:
        last = (self.out_width - 1) * self.stride_x + (self.kernel_width - 1) * self.dilation_x
        return max(last + 1 - self.pad_left - self.width, 0)

    @property
    def pads(self) -> Shape:
        return self.pad_top, self.pad_bottom, self.pad_left, self.pad_right


@dataclass(frozen=True, eq=False)
class Convolution:
    """Sum of (x - zero_point) * weights, where padding adds nothing. A matrix product is a 1x1 convolution.

    Weights are [out_channels, kernel_height, kernel_width, channels / groups]: float32, or int16 with their zero
    point taken off. An int64 bias asks for a 64-bit sum.
    """

    window: Window
    weights: np.ndarray
    zero_point: int
    epilogue: Epilogue

    @property
    def groups(self) -> int:
        return self.window.channels // self.weights.shape[3]

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.window.channels > 1


@dataclass(frozen=True, eq=False)
class InvertedResidual:
    """A depthwise convolution and the 1x1 after it, perhaps with a dense one in front. Any residual is the last's."""

    layers: tuple[Convolution, ...]

    @property
    def inner_size(self) -> int:
        """Of the tensors between the layers."""
        return sum(math.prod(layer.window.output_shape) for layer in self.layers[:-1])


@dataclass(frozen=True, eq=False)
class DynamicConvolution:
    """A convolution whose inputs are x, the weights, and then any bias and Winograd filters. All may differ by sample.

    With a matrix for each sample it is a batched matrix product.
    """

    window: Window
    groups: int
    weight_strides: Shape  # of the axes that a Convolution's weights have
    epilogue: Epilogue
    has_bias: bool = True
    zero_point: int = 0
    weight_zero_point: int = 0
    algorithm: ConvolutionKernel | None = None  # forces one, which must be able to serve the problem
    has_winograd_filters: bool = False  # the weights again, transformed: float32 [36, out_channels, channels]

    @property
    def weight_shape(self) -> Shape:
        window = self.window
        return window.out_channels, window.kernel_height, window.kernel_width, window.channels // self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.window.channels > 1


@dataclass(frozen=True, eq=False)
class FcFcAdd:
    """The sum of two fully connected layers. The inputs are both x, both shared [out, in] matrices, and 0 to 2 biases.

    An int8 matrix stands for scale * (q - zero_point).
    """

    epilogue: Epilogue
    scales: tuple[float, float] = (1.0, 1.0)
    zero_points: tuple[int, int] = (0, 0)
    keeps_finite: bool = False  # each layer has a bias, and is clamped to the finite floats before the sum


@dataclass(frozen=True, eq=False)
class QuantizedGemm:
    """gemmlowp's pipeline for a row x and a shared [out, in] matrix. Unlike a FixedPoint's, its left shift saturates.

    Any bias follows as an input, and then the multipliers and the shifts if they are None here.
    """

    has_bias: bool
    zero_point: int
    weight_zero_point: int
    multiplier: int | None
    shift: int | None
    out_zero_point: int
    clamp: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Pool:
    """The maximum or the average of the cells that lie inside the image. Integer ties go away from zero."""

    window: Window
    average: bool
    epilogue: Epilogue
    drops_nan: bool = False  # an average that is NaN becomes -inf


@dataclass(frozen=True, eq=False)
class Reduce:
    """The sum over `axes` of `shape`."""

    shape: Shape
    axes: tuple[int, ...]
    epilogue: Epilogue

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)


@dataclass(frozen=True, eq=False)
class Softmax:
    """Over the middle axis of [..., width, inner]. Bytes take `exponentials` by their distance below the maximum.

    Integer ones ask for TFLite's fixed point. Float ones are summed from left to right, and divided by `out_scale`.
    """

    width: int
    beta: float
    exponentials: np.ndarray | None
    epilogue: Epilogue
    inner: int = 1  # only floats may have more
    out_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Elementwise:
    """Only an epilogue, with its channels along `channel_axis`. The input and the residual broadcast."""

    epilogue: Epilogue
    channel_axis: int | None = None


@dataclass(frozen=True, eq=False)
class Concat:
    axis: int


@dataclass(frozen=True, eq=False)
class Copy:
    """The values at offset + index · strides, for each index of `shape`. A stride may be zero or negative."""

    shape: Shape
    strides: Shape
    offset: int
    epilogue: Epilogue


@dataclass(frozen=True, eq=False)
class Formula:
    """A function of one sample's torch tensors, which must suit torch.vmap and graph capture.

    A `meaning` says the same as data, for a back end that has a kernel for it.

    With `parts` it gives several tensors, and the output is their bytes. A foreign function is a user's: it need suit
    neither, and is called for each sample in turn.
    """

    name: str
    function: Callable
    parts: tuple["Operand", ...] = ()
    is_foreign: bool = False
    meaning: Meaning | None = None


@dataclass(frozen=True)
class View:
    """The same bytes under another shape or dtype."""


def has_narrow_groups(group_depth: int, out_channels: int, groups: int) -> bool:
    """Whether a float convolution is so near to depthwise that matrix tiles would be mostly empty."""
    return groups > 1 and (group_depth == 1 or max(group_depth, out_channels // groups) <= min(8, groups))


def strides_of(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


Computation = (
    Convolution
    | InvertedResidual
    | DynamicConvolution
    | FcFcAdd
    | QuantizedGemm
    | Pool
    | Reduce
    | Softmax
    | Elementwise
    | Concat
    | Copy
    | Formula
)
Operation = Computation | View


@dataclass(frozen=True)
class Operand:
    """One sample of a tensor. A `shared` one exists once for the whole batch."""

    shape: Shape
    dtype: np.dtype
    shared: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class ConcatSlice:
    """A result's place in a larger tensor: each `run` of its values lies `pitch` after the last, from `start` on."""

    run: int
    pitch: int
    start: int


@dataclass(frozen=True, eq=False)
class Problem:
    """All that a back end learns about a step."""

    operation: Computation
    inputs: tuple[Operand, ...]
    output: Operand
    slot: ConcatSlice | None = None
