"""The few kinds of work that all of TFLite's operators lower to, and that back ends implement.

An operation describes one sample. Its tensors are contiguous, and it views them in whatever shape it names.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..selectors import ConvolutionKernel
from .epilogue import Epilogue
from .expr import FLOAT32, INT32, INT64, Expr
from .indexing import Shape, pick, size_of, strides_of
from .packed import PackedArray
from .sums import LinearSum

if TYPE_CHECKING:
    from .graph import Graph, Value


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
    def tiles_lines(self) -> bool:
        """Whether the windows along a line lie side by side, with no gap, overlap or padding."""
        return self.stride_x == self.kernel_width and self.dilation_x == 1 and not any(self.pads[2:])

    @property
    def embeds_patches(self) -> bool:
        """Whether windows of an even width tile the lines of a picture, as in a vision transformer's first layer."""
        return self.tiles_lines and self.kernel_width % 2 == self.width % 2 == 0 and self.channels <= 4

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

    Weights are [out_channels, kernel_height, kernel_width, channels / groups]: floats, or int16 with their zero
    point taken off. An int64 bias asks for a 64-bit sum.
    """

    window: Window
    stored: np.ndarray | PackedArray  # the weights
    zero_point: int
    epilogue: Epilogue

    @property
    def weights(self) -> np.ndarray:
        """It may unpack them, so `stored` is the cheap way to their shape and dtype."""
        return self.stored.unpacked() if isinstance(self.stored, PackedArray) else self.stored

    @property
    def weight_bits(self) -> int:
        """Of a weight as it is stored. Those of under 8 stay packed on the device."""
        return self.stored.bits if isinstance(self.stored, PackedArray) else 8 * self.stored.itemsize

    def weight_at(self, place: Expr) -> Expr:
        """At a flat place. Low-bit weights are unpacked as they are loaded."""
        stored = self.stored
        return stored.at(place) if isinstance(stored, PackedArray) and stored.bits < 8 else pick(self.weights, place)

    @property
    def groups(self) -> int:
        return self.window.channels // self.stored.shape[3]

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.window.channels > 1


@dataclass(frozen=True, eq=False)
class InvertedResidual:
    """A depthwise convolution with a dense one in front, a 1x1 after it, or both. Any residual is the last's."""

    layers: tuple[Convolution, ...]

    @property
    def inner_size(self) -> int:
        """Of the tensors between the layers."""
        return sum(math.prod(layer.window.output_shape) for layer in self.layers[:-1])


@dataclass(frozen=True, eq=False)
class HeadedConvolution:
    """A float 1x1 layer whose input is computed as it is read. `head` has that tensor's axes, as a tail has."""

    head: Expr
    layer: Convolution


@dataclass(frozen=True, eq=False)
class Staircase:
    """A function of an integer. It has each value from that value's start on."""

    starts: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class QuantizedProduct:
    """Of two tensors, each less its zero point."""

    zero_points: tuple[int, ...]
    epilogue: Epilogue


@dataclass(frozen=True, eq=False)
class SqueezeExcite:
    """Images of bytes times a gate, which two layers make of each channel's mean. A 1x1 convolution may follow."""

    shape: Shape
    mean: Staircase  # of the sum
    squeeze: Convolution
    gate: Convolution
    product: QuantizedProduct
    projection: Convolution | None = None

    @property
    def inner_size(self) -> int:
        return math.prod(self.shape) if self.projection else 0


OHWI, HWIO, OIHW = (0, 1, 2, 3), (1, 2, 3, 0), (0, 3, 1, 2)  # orders of the weights' axes


@dataclass(frozen=True, eq=False)
class DynamicConvolution:
    """Its inputs are x, the weights, and then any bias and Winograd filters. All may differ by sample."""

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

    def has_layout(self, layout: Shape) -> bool:
        """Whether the weights are contiguous with their axes in that order."""
        wanted = zip(layout, strides_of(tuple(self.weight_shape[axis] for axis in layout)), strict=True)
        return all(self.weight_shape[axis] == 1 or self.weight_strides[axis] == stride for axis, stride in wanted)


@dataclass(frozen=True)
class Layouts:
    """Which of a convolution's images lie channel by channel. A residual lies as the output does."""

    input_is_nchw: bool = False
    output_is_nchw: bool = False


@dataclass(frozen=True, eq=False)
class NchwConvolution:
    """A float convolution with some NCHW images. Triton has a kernel for each."""

    convolution: DynamicConvolution
    layouts: Layouts


@dataclass(frozen=True)
class Strided:
    """Where the values of a stack of matrices lie: a stride for each axis of the stack, then for rows and columns."""

    strides: Shape
    offset: int = 0


@dataclass(frozen=True, eq=False)
class MatMul:
    """[*stack, rows, depth] times [*stack, depth, columns], each less its zero point. A stride of 0 broadcasts."""

    stack: Shape
    rows: int
    depth: int
    columns: int
    left: Strided
    right: Strided
    result: Strided
    epilogue: Epilogue
    zero_points: tuple[int, int] = (0, 0)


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
    inverses: np.ndarray | None = None  # of int16 sums, by their leading bits; only `Attention` takes such a softmax

    @property
    def sums_in_order(self) -> bool:
        return self.exponentials is not None and self.exponentials.dtype.kind == "f"


class AttentionAxes(NamedTuple):
    matrix: Expr
    row: Expr
    depth: Expr  # of a query and a key
    key: Expr
    column: Expr  # of a value and the result

    @property
    def sizes(self) -> Shape:
        return tuple(size_of(axis.free) for axis in self)


@dataclass(frozen=True, eq=False)
class Attention:
    """softmax(logits(query @ key.T)) @ value for each of some matrices, with no logits in memory.

    The expressions are in terms of `AttentionAxes`, and load the inputs by position. Integer factors have their zero
    points taken off. `logits` and `result` load the sums of their products as the accumulator.
    """

    axes: AttentionAxes
    dtype: np.dtype  # of the factors of both products
    query: Expr
    key: Expr
    value: Expr
    logits: Expr
    softmax: Softmax
    result: Expr  # a store

    @property
    def expressions(self) -> dict[str, Expr]:
        return {name: getattr(self, name) for name in ("query", "key", "value", "logits", "result")}


@dataclass(frozen=True, eq=False)
class Fused:
    """Pointwise arithmetic and reductions, as the stores of a region. See regions.py.

    Its loads and stores name their tensors by their positions among the inputs and the outputs.
    """

    name: str
    stores: tuple[Expr, ...]
    stages: Epilogue | None = None  # the record that the expression was made from, which a library kernel can take in
    softmax: Softmax | None = None  # the same for an int16 softmax
    product: QuantizedProduct | None = None  # and for a MUL


@dataclass(frozen=True, eq=False)
class RangedPair:
    """A layer or attention, the region that quantizes its rows, and the dynamic-range layer that alone reads those.

    The first may be absent. Its inputs are its first step's, and then those of the layer that the region does not give.
    """

    product: "Problem | None"
    region: "Problem"
    layer: "Problem"
    reads: Mapping[int, int]  # the region's outputs, by their positions among the layer's inputs


@dataclass(frozen=True, eq=False)
class Concat:
    axis: int


@dataclass(frozen=True, eq=False)
class Lookup:
    """Channels of its inputs side by side, each byte through its channel's table. Any residual is the last input."""

    sources: "tuple[ConcatSlice, ...]"  # where each input has them
    tables: np.ndarray  # [256, channels], indexed by a byte's bits
    residual: LinearSum | None = None


@dataclass(frozen=True, eq=False)
class Copy:
    """The values at offset + index · strides, for each index of `shape`. A stride may be zero or negative."""

    shape: Shape
    strides: Shape
    offset: int = 0


@dataclass(frozen=True)
class Pad:
    before: Shape
    fill: float


@dataclass(frozen=True, eq=False)
class Take:
    places: dict[int, np.ndarray]  # for some axes, where in the input each index of the result reads


@dataclass(frozen=True, eq=False)
class Resize:
    """Bilinear resizing. Integer weights multiply to `fraction_bits`. With none they are floats."""

    tables: tuple[np.ndarray, ...]  # two neighbours for each row, their weights, and the same for the columns
    fraction_bits: int
    ties_away: bool
    lerps: bool  # floats go from one neighbour towards the other, first across and then down
    contracts: bool = False  # floats are summed by fused multiply-adds, each with the product of its two weights


@dataclass(frozen=True)
class Detection:
    """TFLite_Detection_PostProcess. It gives the boxes, their classes, their scores and their number."""

    classes: int
    detections: int
    classes_per_detection: int
    detections_per_class: int
    is_per_class: bool
    score_threshold: float
    overlap_threshold: float
    box_scales: tuple[float, ...]  # y, x, height, width
    scales: tuple[float, ...]  # of the three inputs; floats have 1, and a zero point of 0
    zero_points: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Extern:
    """A function from one sample's torch tensors to a list of them, which must suit torch.vmap and graph capture.

    A foreign function is a user's: it need suit neither, and is called for each sample in turn.
    """

    name: str
    function: Callable
    is_foreign: bool = False


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs a graph `turns` times, and carries values from each turn to the next.

    The step takes the first carried values, and then what stays the same. The body takes the number of the turn, an
    int32, in front of those. It gives the next carried values, and then any rows. The step gives the last carried
    values, and the rows of all turns, stacked.
    """

    name: str
    body: "Graph"
    carried: int
    turns: int
    has_condition: bool = False  # a sample stops when its first carried value, an int32, is 0; there are no rows


@dataclass(frozen=True, eq=False)
class Network:
    """Steps as one. Its values lie at `offsets` in `size` bytes, which are meant to stay on the chip.

    A sample's inputs are all read before any of its outputs is written, so the two may share memory.
    """

    body: "Graph"
    offsets: Mapping["Value", int]
    size: int
    is_whole: bool  # it is a model's only step


@dataclass(frozen=True)
class View:
    """The same bytes under another shape, or those of the parts of a concatenation."""


def has_narrow_groups(group_depth: int, out_channels: int, groups: int) -> bool:
    """Whether a float convolution is so near to depthwise that matrix tiles would be mostly empty."""
    return groups > 1 and (group_depth == 1 or max(group_depth, out_channels // groups) <= min(8, groups))


# The operations that have kernels of their own, and end in an epilogue.
Library = Convolution | DynamicConvolution | MatMul | FcFcAdd | Pool | Softmax
Move = Copy | Pad | Take
Composite = (
    Attention | HeadedConvolution | InvertedResidual | Lookup | NchwConvolution | Network | SqueezeExcite | RangedPair
)
Computation = Library | Move | Composite | QuantizedGemm | Fused | Resize | Concat | Detection | Extern | Loop
Operation = Computation | View


@dataclass(frozen=True)
class Operand:
    """One sample of a tensor. A `shared` one exists once for the whole batch."""

    shape: Shape
    dtype: np.dtype
    shared: bool = False
    constant: np.ndarray | None = field(default=None, compare=False, repr=False)  # its values, if the model has them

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
    outputs: tuple[Operand, ...]
    slots: Mapping[int, ConcatSlice] = field(default_factory=dict)  # by the position of the output

    @property
    def output(self) -> Operand:
        """The first, which most operations have alone."""
        return self.outputs[0]

    @property
    def slot(self) -> ConcatSlice | None:
        return self.slots.get(0)


def accumulator_dtype(problem: Problem) -> np.dtype:
    op, x = problem.operation, problem.inputs[0]
    if x.dtype.kind not in "iu":
        return FLOAT32
    match op:
        case Convolution() if op.epilogue.bias is not None:
            return np.result_type(INT32, op.epilogue.bias)
        case DynamicConvolution() if op.has_bias:
            return np.result_type(INT32, problem.inputs[2].dtype)
        case MatMul() if x.dtype.itemsize > 1:
            return INT64
    return INT32
