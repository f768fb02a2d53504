"""LiteRT 2.4.1's reference kernels. Another runtime is a subclass that overrides where it differs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from ...ir.epilogue import Epilogue, values_by_byte
from ...ir.expr import FLOAT32, dtype_range
from ...ir.indexing import Shape
from ...ir.rounding import (
    FixedPoint,
    Float64Product,
    Quotient,
    Rounding,
    Unrounded,
    double_rounding,
    scaling,
    short_rounding,
    split,
    upward_rounding,
)
from ...ir.stages import apply_epilogue
from ...ir.sums import StagedSum, Sum, simplify
from .. import fixed_point as fixed
from .. import libm, softmax, tables
from ..affine import Affine, away
from ..processors import X86_64, Processor
from .floats import FloatRules
from .layers import Caveat, Function, Loops, Pointwise, ProductLayer, Reduction


class DeclinedError(Exception):
    """The operator is lowered again, under the profile's fallback."""


def decline_unless(condition: object) -> None:
    if not condition:
        raise DeclinedError


class DynamicQuantMode(Enum):
    """How a dynamic-range operator quantizes its input."""

    SYMMETRIC = auto()
    ASYMMETRIC = auto()
    PORTABLE_SYMMETRIC = auto()  # with no vector loop
    PORTABLE_ASYMMETRIC = auto()
    XNNPACK = auto()


class DynamicScaling(Enum):
    """The order in which a dynamic-range operator multiplies a sum by its input's step and its weights' scale."""

    JOINT = auto()  # by their product
    JOINT_FUSED = auto()  # by their product, in one rounding with the bias
    WEIGHTS_FIRST = auto()
    BY_CHANNEL = auto()  # the weights' first, but the input's first in the channels past a multiple of 4
    FUSED = auto()  # by the step, then by the scale in one rounding with the bias


@dataclass(frozen=True)
class DynamicLayer:
    """What decides a dynamic-range operator's arithmetic."""

    operator: str
    is_asymmetric: bool  # in LiteRT's own kernels
    is_grouped: bool = False
    weight_type: str = "int8"
    depth: int = 0  # the weights' last size
    scales: tuple[float, ...] = ()


@dataclass(frozen=True)
class BlockwiseLayer:
    """What decides the arithmetic of a dynamic-range FULLY_CONNECTED with a scale for each block of weights."""

    weight_type: str
    units: int
    depth: int
    block_size: int
    has_block_shape: bool
    asks_asymmetric: bool  # by its options


class BilinearRounding(Enum):
    """How RESIZE_BILINEAR weighs its four neighbours."""

    FLOAT = auto()
    CONTRACTED = auto()  # four products of weights first, then a chain of fused multiply-adds
    LERP = auto()  # a + (b - a) * weight, across and then down
    BITS_10 = auto()
    BITS_11 = auto()


class Feature(Enum):
    """Uses of an operator that some runtime refuses, or gets wrong."""

    ACTIVATION_ON_PLAIN_INTEGERS = auto()
    CONVERSION_BY_CHANNEL = auto()
    CURVED_ACTIVATION = auto()
    DETECTION_OF_SEVERAL_CLASSES = auto()
    FLOAT_POOL_THAT_SKIPS_CELLS = auto()
    FLOATS_IN_MORE_THAN_SIX_AXES = auto()
    INTEGERS_WITHOUT_A_SCALE = auto()
    GAPS_IN_A_SAME_TRANSPOSED_CONVOLUTION = auto()
    LSTM_VARIANTS = auto()
    NEW_AXES_OR_ELLIPSIS = auto()
    ROWS_THAT_SHARE_A_BYTE = auto()
    ROWS_OF_2_BITS_THAT_SHARE_A_SCALE = auto()
    SUM_BY_SHIFTS = auto()
    UNSTATED_DEPTH_MULTIPLIER = auto()
    WEIGHTS_AT_RUN_TIME = auto()


# XNNPACK leaves these to the builtin kernels. The other runtimes take them.
UNDELEGATED = frozenset(
    {
        Feature.FLOAT_POOL_THAT_SKIPS_CELLS,
        Feature.FLOATS_IN_MORE_THAN_SIX_AXES,
        Feature.INTEGERS_WITHOUT_A_SCALE,
        Feature.ROWS_THAT_SHARE_A_BYTE,
        Feature.ROWS_OF_2_BITS_THAT_SHARE_A_SCALE,
        Feature.WEIGHTS_AT_RUN_TIME,
    }
)


class Profile:
    resolver = "BUILTIN_REF"  # the OpResolverType that has these kernels, or that comes nearest
    lacks: frozenset[Feature] = frozenset()
    floats = FloatRules()
    processor: Processor = X86_64
    dynamic_range_caveat: Caveat | None = None
    has_table_lstm = False  # its integer LSTM takes the curves of the int16 LOGISTIC and TANH operators

    @property
    def fallback(self) -> "Profile":
        return REFERENCE

    def takes(self, operator: str, types: Sequence[str]) -> bool:
        """`types` are those of the operator's main inputs, then of its result."""
        return True

    def needs(self, feature: Feature, is_used: object = True) -> None:
        decline_unless(not is_used or feature not in self.lacks)

    def check_weights(self, operator: str, dtype: str, zero_point: int, axis: int, scales: int) -> None:
        """Declines quantized weights that the runtime does not take."""

    def sums_wide(self, layer: ProductLayer) -> bool:
        """Whether its accumulator has 64 bits."""
        return layer.is_wide

    def convolution(self, layer: ProductLayer) -> Rounding:
        if layer.operator == "FULLY_CONNECTED" and not (layer.is_sparse or layer.is_shuffled):
            return Float64Product(layer.multipliers)
        return integer_rounding(layer)

    def second_rounding(self, layer: ProductLayer) -> FixedPoint | None:
        """For each channel, where `convolution` leaves a step to do. What lies between them saturates at 16 bits."""
        return None

    def convolution_caveat(self, layer: ProductLayer) -> Caveat | None:
        return None

    def basic_lstm_gates(self, multiplier: float, rows: int, units: int, depth: int) -> FixedPoint:
        """Under every resolver this product is ruy's."""
        return upward_rounding(*split(multiplier))

    def dynamic_range(self, layer: DynamicLayer) -> tuple[DynamicQuantMode, DynamicScaling]:
        if not layer.is_asymmetric:
            return DynamicQuantMode.SYMMETRIC, DynamicScaling.JOINT
        is_dense = layer.operator in ("CONV_2D", "TRANSPOSE_CONV")
        return DynamicQuantMode.ASYMMETRIC, DynamicScaling.WEIGHTS_FIRST if is_dense else DynamicScaling.JOINT

    def blockwise(self, layer: BlockwiseLayer, scales: np.ndarray) -> tuple[DynamicQuantMode, np.ndarray]:
        """With the scales as the runtime keeps them. Without a block shape, only LiteRT's optimized kernel serves."""
        if not layer.has_block_shape:
            return DynamicQuantMode.ASYMMETRIC, scales
        if layer.asks_asymmetric:
            return DynamicQuantMode.PORTABLE_ASYMMETRIC, scales
        return DynamicQuantMode.PORTABLE_SYMMETRIC, scales

    def quantize(self, y: Affine, size: int) -> Pointwise | Loops[Pointwise]:
        """Of `size` floats."""
        return Epilogue(y.dtype, rounding=Quotient(np.array([y.scale], np.float32)), zero_point=y.zero_point)

    def quantize_by_channel(self, scales: np.ndarray) -> Rounding:
        return Quotient(scales)

    def requantize(self, x: Affine, y: Affine, size: int) -> FixedPoint | Loops[FixedPoint]:
        return double_rounding(*split(x.scale / y.scale))

    def dequantize(self, x: Affine, size: int) -> Pointwise | Loops[Pointwise]:
        return Epilogue(FLOAT32, np.array([-x.zero_point], np.int32), Unrounded(np.array([x.scale], np.float32)))

    def concatenated(self, x: Affine, y: Affine) -> np.ndarray:
        """The table that takes a part of a uint8 CONCATENATION to the result's scale."""
        ratio, stored = np.float32(x.scale) * y.inverse_scale, values_by_byte(x.dtype).astype(np.float32)
        real = self.processor.multiply_add(stored, ratio, np.float32(-x.zero_point) * ratio)
        return y.stored(self.processor.to_int32(away(real)))

    def total(self, layer: Reduction) -> Function | Loops[Function]:
        """From the sum of the stored values to the result."""
        x, y = layer.x, layer.y
        multiplier, exponent = split(x.scale / y.scale)
        bits = min(layer.divisor.bit_length() - 1, 32, 31 + int(exponent[0]))
        bias = np.array([-x.zero_point * layer.count], np.int64).astype(np.int32)
        rounding = double_rounding((multiplier << bits) // layer.divisor, exponent - bits)
        return lambda total: apply_epilogue(total, Epilogue(y.dtype, bias, rounding, y.zero_point))

    def add(
        self, a: Affine, b: Affine, y: Affine, clamp: tuple[float, float], sign: int, shapes: tuple[Shape, Shape]
    ) -> Sum | Loops[Sum]:
        """`sign` is -1 for SUB."""
        return simplified_sum(staged_sum(a, b, y, clamp, sign), a, b, y, sign)

    def multiply(self, a: Affine, b: Affine, y: Affine) -> Rounding:
        """For products of steps."""
        return double_rounding(*split(a.scale * b.scale / y.scale))

    def square(self, x: Affine, y: Affine) -> np.ndarray | None:
        """The table of a MUL of a tensor by itself, where that has a kernel of its own."""
        return None

    def softmax(self, x: Affine, y: Affine, beta: float) -> np.ndarray | Function:
        """Of bytes: the exponentials of a `Softmax` operation, or else the function of a row."""
        return softmax.exponentials(beta * x.scale)

    def sampled(self, function: tables.RealFunction, x: Affine, y: Affine) -> np.ndarray:
        return tables.sampled(function, x, y, self.processor)

    def hard_swish(self, x: Affine, y: Affine, size: int) -> np.ndarray | Loops[np.ndarray]:
        return tables.hard_swish(x, y)

    def curve(self, operator: str, x: Affine, y: Affine) -> np.ndarray:
        """The table of LOGISTIC, TANH or ELU."""
        if x.dtype.itemsize == 2:
            return tables.int16_curve(operator == "TANH", *tables.int16_curve_scaling(operator == "TANH", x.scale))
        return self.sampled(CURVES[operator], x, y)

    def relu(self, operator: str, x: Affine, y: Affine, low: float, high: float) -> np.ndarray:
        bounds = self.activation_bound(low, y), self.activation_bound(high, y)
        return y.stored(fixed.rescaled(x.centered_values, *scaling(x.scale / y.scale)), bounds)

    def leaky_relu(self, x: Affine, y: Affine, alpha: float) -> np.ndarray:
        """A negative slope's sign is applied after the rounding."""
        positive, negative = (
            fixed.rescaled(x.centered_values, *scaling(x.scale * slope / y.scale)) for slope in (1, abs(alpha))
        )
        return y.stored(np.where(x.centered_values >= 0, positive, -negative if alpha < 0 else negative))

    def blend(self, dtype: np.dtype) -> BilinearRounding:
        return BilinearRounding.BITS_10 if dtype.kind == "i" else BilinearRounding.FLOAT

    def activation_bound(self, real: float, y: Affine) -> int:
        """The integer at which a fused activation clamps."""
        return int(
            np.clip(y.zero_point + away(np.array([real], np.float32) / np.float32(y.scale)), *dtype_range(y.dtype))[0]
        )


def integer_rounding(layer: ProductLayer) -> FixedPoint:
    return (short_rounding if layer.is_wide else double_rounding)(*split(layer.multipliers))


def sum_shift(y: Affine) -> int:
    """The fraction bits with which ADD and SUB work."""
    return 20 if y.dtype.itemsize == 1 else 15


def staged_sum(a: Affine, b: Affine, y: Affine, clamp: tuple[float, float], sign: int) -> StagedSum:
    common, bits = 2 * max(a.scale, b.scale), sum_shift(y)
    first, second = (fixed.rescaled(x.centered_values << bits, *scaling(x.scale / common)) for x in (a, b))
    total = StagedSum(first, sign * second, double_rounding(*split(common / (2**bits * y.scale))), y.zero_point, clamp)
    if y.dtype.itemsize == 1 or sign < 0 or a.zero_point or b.zero_point:
        return total
    scalings = (double_rounding(*split(x.scale / common)) for x in (a, b))
    return replace(total, scalings=tuple(replace(each, left=each.left + bits) for each in scalings))


def simplified_sum(staged: StagedSum, a: Affine, b: Affine, y: Affine, sign: int) -> Sum:
    if y.dtype.itemsize > 1:
        return staged
    return simplify(staged, values_by_byte(a.dtype), (a.scale / y.scale, sign * b.scale / y.scale))


CURVES: dict[str, tables.RealFunction] = {
    "LOGISTIC": lambda x: 1 / (1 + libm.expf(-x)),
    "TANH": libm.tanhf,
    "ELU": lambda x: np.where(x < 0, libm.expm1f(x), x),
}
REFERENCE = Profile()
