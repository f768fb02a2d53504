"""LiteRT 2.4.1's optimized builtin kernels on x86-64, which run what XNNPACK leaves."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ir.expr import FLOAT32, FLOAT64, INT32, Expr, call, dtype_range, param, round_away
from ...ir.indexing import Shape
from ...ir.rounding import FixedPoint, Rounding, scaling, split, upward_rounding
from ...ir.stages import clamped
from ...ir.sums import StagedSum, Sum
from .. import fixed_point as fixed
from .. import softmax, tables
from ..affine import Affine
from .floats import FloatRules, Scan
from .layers import Function, Loops, Pointwise, ProductLayer, Reduction
from .reference import (
    BlockwiseLayer,
    DynamicLayer,
    DynamicQuantMode,
    DynamicScaling,
    Profile,
    decline_unless,
    staged_sum,
    sum_shift,
)


class Builtin(Profile):
    """It declines what depends on the processor's extensions or on the number of threads."""

    resolver = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    floats = FloatRules(
        convolves_nan_to_high=True, slides_response_window=True, axes_scan=Scan.RESTARTING, whole_scan=Scan.RESTARTING
    )

    def takes(self, operator: str, types: Sequence[str]) -> bool:
        if (operator, *types[1:2]) == ("CONV_2D", "int2"):  # it reads the packed weights as bytes
            return False
        return operator not in ("LOG_SOFTMAX", "REDUCE_PROD") or types[0] not in ("int8", "uint8", "int16")

    def curve(self, operator: str, x: Affine, y: Affine) -> np.ndarray:
        """int16 with 12 fraction bits, or 11 for TANH, goes through gemmlowp."""
        if x.dtype != np.int16 or (bits := tables.extra_integer_bits(operator == "TANH", x.scale)) is None:
            return super().curve(operator, x, y)
        function = fixed.tanh if operator == "TANH" else fixed.logistic
        return function(fixed.saturated(x.centered_values << bits, 16), 3, 16).astype(np.int16)

    def sums_wide(self, layer: ProductLayer) -> bool:
        return layer.is_wide and not multiplies_int16_with_ruy(layer)

    def convolution(self, layer: ProductLayer) -> Rounding:
        if multiplies_int16_with_ruy(layer):  # as with AVX2 or AVX-512
            return upward_rounding(*split(dense_multipliers(layer)))
        is_as_reference = (layer.operator, layer.x.dtype) == ("DEPTHWISE_CONV_2D", np.uint8)
        decline_unless(layer.is_wide or layer.operator == "BATCH_MATMUL" or is_as_reference)
        return super().convolution(layer)

    def dynamic_range(self, layer: DynamicLayer) -> tuple[DynamicQuantMode, DynamicScaling]:
        has_own_kernel = layer.weight_type == "int4" and layer.depth % 2 == 0 and layer.depth >= 32
        decline_unless(not (layer.operator == "FULLY_CONNECTED" and has_own_kernel))
        mode, scaling = super().dynamic_range(layer)
        if layer.operator == "DEPTHWISE_CONV_2D":
            return mode, DynamicScaling.BY_CHANNEL
        if layer.operator == "CONV_2D" and not layer.is_grouped:
            return mode, DynamicScaling.JOINT
        return mode, scaling

    def blockwise(self, layer: BlockwiseLayer, scales: np.ndarray) -> tuple[DynamicQuantMode, np.ndarray]:
        has_own_kernel = layer.weight_type == "int4" and layer.units >= 4 and layer.depth >= 32 and layer.depth % 2 == 0
        decline_unless(layer.has_block_shape or (has_own_kernel and scales.dtype == np.float16))
        return super().blockwise(layer, scales)

    def quantize(self, y: Affine, size: int) -> Pointwise | Loops[Pointwise]:
        """The optimized AffineQuantize. Ties go to even in its vectors, and away from zero after them."""

        def stored(whole: Expr) -> Expr:
            return clamped(self.processor.to_int32(whole) + param(y.zero_point, INT32), dtype_range(y.dtype), y.dtype)

        def vector(x: Expr) -> Expr:
            return stored(call("rint", x * param(y.inverse_scale, FLOAT32)))

        def scalar(x: Expr) -> Expr:
            return stored(round_away(x.cast(FLOAT64) / param(y.scale, FLOAT64)))

        return Loops(vector, scalar, size, 8)

    def requantize(self, x: Affine, y: Affine, size: int) -> FixedPoint | Loops[FixedPoint]:
        decline_unless(x.scale == y.scale or np.int16 in (x.dtype, y.dtype))
        return super().requantize(x, y, size)

    def add(
        self, a: Affine, b: Affine, y: Affine, clamp: tuple[float, float], sign: int, shapes: tuple[Shape, Shape]
    ) -> Sum | Loops[Sum]:
        if sign > 0 and y.dtype == np.int16:
            return int16_add(a, b, y, clamp, shapes)
        if sign > 0:
            scalar = staged_sum(a, b, y, clamp, sign)
            vectors = (vector_sum(a, b, y, clamp, shifts_first) for shifts_first in (False, True))
            decline_unless(y.dtype == np.int8 and fits_int16(scalar) and all(agree(scalar, each) for each in vectors))
        return super().add(a, b, y, clamp, sign, shapes)

    def total(self, layer: Reduction) -> Function | Loops[Function]:
        decline_unless(layer.operator == "MEAN" and layer.y.dtype == np.int16)
        return super().total(layer)

    def leaky_relu(self, x: Affine, y: Affine, alpha: float) -> np.ndarray:
        """In int16, a negative slope's sign takes part in the rounding."""
        if x.dtype != np.int16:
            return super().leaky_relu(x, y, alpha)
        positive, negative = (
            fixed.rescaled(x.centered_values, *scaling(x.scale * slope / y.scale)) for slope in (1, alpha)
        )
        return y.stored(np.where(x.centered_values >= 0, positive, negative))

    def softmax(self, x: Affine, y: Affine, beta: float) -> np.ndarray | Function:
        return softmax.float_exponentials(np.float32(x.scale) * np.float32(beta))


def multiplies_int16_with_ruy(layer: ProductLayer) -> bool:
    """Such a FULLY_CONNECTED sums in 32 bits."""
    is_16x8 = layer.x.dtype == np.int16 and layer.weight_type != "int16" and not layer.is_sparse
    return layer.operator == "FULLY_CONNECTED" and is_16x8 and layer.is_centered and not layer.states_wide


def dense_multipliers(layer: ProductLayer) -> np.ndarray:
    """FULLY_CONNECTED multiplies a lone scale of the weights by the input's in float32."""
    if layer.weight_scales.size > 1:
        return layer.multipliers
    return (np.float32(layer.x.scale) * layer.weight_scales).astype(np.float64) / layer.y.scale


def int16_add(
    a: Affine, b: Affine, y: Affine, clamp: tuple[float, float], shapes: tuple[Shape, Shape]
) -> Sum | Loops[Sum]:
    """Scalar code does all broadcasting."""
    scalar, vector = staged_sum(a, b, y, clamp, 1), vector_sum(a, b, y, clamp, shifts_first=True)
    size = math.prod(np.broadcast_shapes(*shapes))
    is_same = np.array_equal(vector.first, scalar.first) and np.array_equal(vector.second, scalar.second)
    if is_same or any(math.prod(shape) != size for shape in shapes):
        return scalar
    return Loops(vector, scalar, size, 16)


def vector_sum(a: Affine, b: Affine, y: Affine, clamp: tuple[float, float], shifts_first: bool) -> StagedSum:
    """ADD's vector loops shift an operand right without rounding, before or after they multiply it."""

    def term(x: Affine) -> np.ndarray:
        multiplier, exponent = scaling(x.scale / (2 * max(a.scale, b.scale)))
        raised = x.centered_values << sum_shift(y)
        if shifts_first:
            return fixed.doubling_high_mul(raised >> -exponent, multiplier)
        return fixed.doubling_high_mul(raised, multiplier) >> -exponent

    return replace(staged_sum(a, b, y, clamp, 1), first=term(a), second=term(b), scalings=())


def agree(one: StagedSum, other: StagedSum) -> bool:
    """On all 65,536 pairs of bytes."""
    return np.array_equal(one.for_all_pairs(), other.for_all_pairs())


def fits_int16(total: StagedSum) -> bool:
    """The vector loops of 8-bit sums narrow to 16 bits without saturating."""
    ends = np.array([end(total.first) + end(total.second) for end in (np.min, np.max)])
    return bool(np.abs(total.rounding(ends)).max() < 2**15 - 256)
