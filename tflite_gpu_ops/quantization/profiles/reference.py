"""LiteRT 2.4.1's reference kernels. Another runtime is a subclass that overrides where it differs."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ...ir.epilogue import Epilogue
from ...ir.expr import dtype_range
from ...ir.rounding import (
    FixedPoint,
    Float64Product,
    Quotient,
    Rounding,
    double_rounding,
    scaling,
    short_rounding,
    split,
)
from ...ir.sums import StagedSum, Sum, simplify
from .. import fixed_point as fixed
from .. import libm, softmax, tables
from ..affine import Affine, away
from .floats import FloatRules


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
    lacks: frozenset[Feature] = frozenset()
    floats = FloatRules()
    quantizes_in_vectors = False  # QUANTIZE multiplies eight floats at a time, and divides the rest in float64
    multiplies_int16_with_ruy = False  # FULLY_CONNECTED does so in 32 bits, unless its bias or its options ask for 64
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

    def convolution(self, operator: str, x: Affine, weight_scales: np.ndarray, y: Affine, is_wide: bool) -> Rounding:
        """Also for FULLY_CONNECTED and BATCH_MATMUL. A wide accumulator has 64 bits."""
        real = x.scale * weight_scales.astype(np.float64) / y.scale
        if operator == "FULLY_CONNECTED":
            return Float64Product(real)
        return (short_rounding if is_wide else double_rounding)(*split(real))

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

    def quantize(self, scales: np.ndarray) -> Rounding:
        return Quotient(scales)

    def requantize(self, x: Affine, y: Affine) -> FixedPoint:
        return double_rounding(*split(x.scale / y.scale))

    def total(self, operator: str, x: Affine, y: Affine, count: int) -> list[Epilogue]:
        """From the sum of `count` stored values to MEAN's or SUM's result, in one step or several."""
        divisor, (multiplier, exponent) = count if operator == "MEAN" else 1, split(x.scale / y.scale)
        bits = min(divisor.bit_length() - 1, 32, 31 + int(exponent[0]))
        bias = np.array([-x.zero_point * count], np.int64).astype(np.int32)
        return [
            Epilogue(y.dtype, bias, double_rounding((multiplier << bits) // divisor, exponent - bits), y.zero_point)
        ]

    def add(self, a: Affine, b: Affine, y: Affine, clamp: tuple[float, float], sign: int) -> Sum:
        common, bits = 2 * max(a.scale, b.scale), 20 if y.dtype.itemsize == 1 else 15
        first, second = (fixed.rescaled(x.centered_values << bits, *scaling(x.scale / common)) for x in (a, b))
        rounding = double_rounding(*split(common / (2**bits * y.scale)))
        staged = StagedSum(first, sign * second, rounding, y.zero_point, clamp)
        if y.dtype.itemsize > 1:
            return staged
        return simplify(staged, a.centered_values + a.zero_point, (a.scale / y.scale, sign * b.scale / y.scale))

    def add_vectors(self, a: Affine, b: Affine, y: Affine, clamp: tuple[float, float]) -> Sum | None:
        """The sum in the vector loop of an ADD that does not broadcast, if that differs from `add`."""
        return None

    def multiply(self, a: Affine, b: Affine, y: Affine) -> Rounding:
        """For products of steps."""
        return double_rounding(*split(a.scale * b.scale / y.scale))

    def softmax_table(self, x: Affine, beta: float) -> np.ndarray:
        """Integers ask for the fixed-point softmax, and floats for the one in float32."""
        return softmax.exponentials(beta * x.scale)

    def curve(self, operator: str, x: Affine, y: Affine) -> np.ndarray:
        """The table of LOGISTIC, TANH or ELU."""
        if x.dtype.itemsize == 2:
            return tables.int16_curve(operator == "TANH", *tables.int16_curve_scaling(operator == "TANH", x.scale))
        return tables.sampled(CURVES[operator], x, y)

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


CURVES: dict[str, tables.RealFunction] = {
    "LOGISTIC": lambda x: 1 / (1 + libm.expf(-x)),
    "TANH": libm.tanhf,
    "ELU": lambda x: np.where(x < 0, libm.expm1f(x), x),
}
REFERENCE = Profile()
