"""LiteRT 2.4.1's default on x86-64: XNNPACK, and the builtin kernels for what it leaves to them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ir.dtypes import bfloat16
from ...ir.epilogue import Epilogue
from ...ir.expr import dtype_range
from ...ir.rounding import FixedPoint, Float32Product, Rounding, Unrounded, double_rounding, scaling, split
from ...ir.sums import LinearSum, StagedSum, Sum
from .. import fixed_point as fixed
from .. import softmax, tables
from ..affine import Affine
from .floats import FloatRules, Scan
from .reference import (
    CURVES,
    UNDELEGATED,
    BilinearRounding,
    BlockwiseLayer,
    DynamicLayer,
    DynamicQuantMode,
    DynamicScaling,
    Feature,
    Profile,
    decline_unless,
)

# Those that XNNPACK runs in 8 bits, and that round.
_OPERATORS = {
    *("ADD", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "ELU", "FULLY_CONNECTED", "LEAKY_RELU", "LOGISTIC"),
    *("MAX_POOL_2D", "MEAN", "MUL", "QUANTIZE", "RESIZE_BILINEAR", "SUB", "SUM", "TANH", "TRANSPOSE_CONV"),
}
# Those that it runs in float32 alone, and otherwise than the builtin kernels.
_FLOAT_OPERATORS = {
    *("AVERAGE_POOL_2D", "DIV", "EXP", "MAXIMUM", "MINIMUM", "NEG", "REDUCE_MAX", "REDUCE_MIN", "ROUND", "RSQRT"),
    *("SIN", "custom operator 'Convolution2DTransposeBias'"),
}
_single = np.float32


class Builtin(Profile):
    """It declines what depends on the processor, the number of threads or a value's position."""

    floats = FloatRules(
        convolves_nan_to_high=True, slides_response_window=True, axes_scan=Scan.RESTARTING, whole_scan=Scan.RESTARTING
    )
    multiplies_int16_with_ruy = True
    quantizes_in_vectors = True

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

    def convolution(self, operator: str, x: Affine, weight_scales: np.ndarray, y: Affine, is_wide: bool) -> Rounding:
        decline_unless(is_wide or operator == "BATCH_MATMUL" or (operator, x.dtype) == ("DEPTHWISE_CONV_2D", np.uint8))
        return super().convolution(operator, x, weight_scales, y, is_wide)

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

    def requantize(self, x: Affine, y: Affine) -> FixedPoint:
        decline_unless(x.scale == y.scale or np.int16 in (x.dtype, y.dtype))
        return super().requantize(x, y)

    def add(self, a: Affine, b: Affine, y: Affine, clamp: tuple[float, float], sign: int) -> Sum:
        decline_unless(sign < 0 or y.dtype == np.int16 or (y.dtype == np.int8 and _vector_add_agrees(a, b, y, clamp)))
        return super().add(a, b, y, clamp, sign)

    def add_vectors(self, a: Affine, b: Affine, y: Affine, clamp: tuple[float, float]) -> Sum | None:
        """AddElementwiseInt16 shifts each operand before it multiplies, and so rounds it once."""
        scalar = self.add(a, b, y, clamp, 1)
        if y.dtype != np.int16 or not isinstance(scalar, StagedSum):
            return None
        first, second = (_vector_term(x, 2 * max(a.scale, b.scale), 15) for x in (a, b))
        if np.array_equal(first, scalar.first) and np.array_equal(second, scalar.second):
            return None
        return replace(scalar, first=first, second=second)

    def total(self, operator: str, x: Affine, y: Affine, count: int) -> list[Epilogue]:
        decline_unless(operator == "MEAN" and y.dtype == np.int16)
        return super().total(operator, x, y, count)

    def leaky_relu(self, x: Affine, y: Affine, alpha: float) -> np.ndarray:
        """In int16, a negative slope's sign takes part in the rounding."""
        if x.dtype != np.int16:
            return super().leaky_relu(x, y, alpha)
        positive, negative = (
            fixed.rescaled(x.centered_values, *scaling(x.scale * slope / y.scale)) for slope in (1, alpha)
        )
        return y.stored(np.where(x.centered_values >= 0, positive, negative))

    def softmax_table(self, x: Affine, beta: float) -> np.ndarray:
        return softmax.float_exponentials(_single(x.scale) * _single(beta))


class Xnnpack(Profile):
    lacks = UNDELEGATED | frozenset(
        {Feature.CURVED_ACTIVATION, Feature.GAPS_IN_A_SAME_TRANSPOSED_CONVOLUTION, Feature.UNSTATED_DEPTH_MULTIPLIER}
    )
    floats = replace(
        Builtin.floats,
        keeps_finite=False,
        swaps_broadcast=True,
        approximates=True,
        averages_nan_to_low=True,
        vector_length=8,
    )

    @property
    def fallback(self) -> Profile:
        return Builtin()

    def takes(self, operator: str, types: Sequence[str]) -> bool:
        types = ["float32" if kind == "float16" else kind for kind in types]
        if operator in _FLOAT_OPERATORS:
            return types[0] == "float32"
        if operator == "QUANTIZE":
            return types[1] != "int16" and types[0] in ("float32", types[1])
        if operator == "DEPTHWISE_CONV_2D" and types[0] != types[1]:
            return False
        is_packed = "int4" in types or "int2" in types
        return operator in _OPERATORS and "int16" not in types and (not is_packed or operator == "FULLY_CONNECTED")

    def check_weights(self, operator: str, dtype: str, zero_point: int, axis: int, scales: int) -> None:
        decline_unless(not (operator == "BATCH_MATMUL" and zero_point))
        decline_unless((operator, dtype, axis) != ("DEPTHWISE_CONV_2D", "uint8", 3))

    def convolution(self, operator: str, x: Affine, weight_scales: np.ndarray, y: Affine, is_wide: bool) -> Rounding:
        scales = _single(x.scale) * weight_scales / _single(y.scale)
        decline_unless((weight_scales >= np.finfo(_single).tiny).all() and (scales < 256).all())
        return Float32Product(scales)

    def dynamic_range(self, layer: DynamicLayer) -> tuple[DynamicQuantMode, DynamicScaling]:
        decline_unless(layer.weight_type != "uint8")
        decline_unless(min(layer.scales) >= np.finfo(_single).tiny)
        return DynamicQuantMode.XNNPACK, DynamicScaling.FUSED

    def blockwise(self, layer: BlockwiseLayer, scales: np.ndarray) -> tuple[DynamicQuantMode, np.ndarray]:
        """It rounds the scales to bfloat16. The quantizer has done so already."""
        decline_unless(layer.weight_type == "int4" and layer.block_size % 32 == 0 and not layer.has_block_shape)
        wide = scales.astype(_single)
        decline_unless(scales.dtype == np.float16 and wide.min() > 0)
        rounded = wide.astype(bfloat16()).astype(_single)
        return DynamicQuantMode.XNNPACK, scales if np.array_equal(rounded, wide) else rounded

    def quantize(self, scales: np.ndarray) -> Rounding:
        decline_unless(scales.size == 1)
        return Float32Product(1 / scales)

    def requantize(self, x: Affine, y: Affine) -> FixedPoint:
        return _eight_bit_product(_ratio(x, y))

    def total(self, operator: str, x: Affine, y: Affine, count: int) -> list[Epilogue]:
        factor = _ratio(x, y) * (_single(1) / _single(count if operator == "MEAN" else 1))
        offset = _single(y.zero_point) - _single(count * x.zero_point) * factor
        scaled = Epilogue(np.dtype(_single), rounding=Unrounded(np.array([factor])))
        return [scaled, Epilogue(y.dtype, np.array([offset]), Float32Product(np.ones(1, _single)))]

    def add(self, a: Affine, b: Affine, y: Affine, clamp: tuple[float, float], sign: int) -> Sum:
        ratios = _ratio(a, y), _ratio(b, y)
        decline_unless(min(ratios) >= 2**-10 and max(ratios) < 256)
        shift = 21 - int(np.frexp(max(ratios))[1])
        first, second = round(float(ratios[0]) * 2**shift), sign * round(float(ratios[1]) * 2**shift)
        offset = 2 ** (shift - 1) - first * a.zero_point - second * b.zero_point
        return LinearSum(first, second, offset, shift, clamp, y.zero_point)

    def multiply(self, a: Affine, b: Affine, y: Affine) -> Rounding:
        scale = _single(a.scale) * _single(b.scale) / _single(y.scale)
        decline_unless(2**-16 <= scale < 256)
        return Float32Product(np.array([scale]))

    def curve(self, operator: str, x: Affine, y: Affine) -> np.ndarray:
        real = x.real_values
        real = (
            (1 / (1 + np.exp(-real.astype(float)))).astype(_single)
            if operator == "LOGISTIC"
            else CURVES[operator](real)
        )
        stored = np.rint(real * y.inverse_scale + _single(y.zero_point))
        return stored.clip(*dtype_range(y.dtype)).astype(y.dtype)

    def leaky_relu(self, x: Affine, y: Affine, alpha: float) -> np.ndarray:
        slope = _ratio(x, y) * _single(alpha)
        decline_unless(slope >= -127.99609375)
        positive, negative = (_eight_bit_product(ratio)(x.centered_values) for ratio in (_ratio(x, y), slope))
        return y.stored(np.where(x.centered_values >= 0, positive, negative))

    def blend(self, dtype: np.dtype) -> BilinearRounding:
        return BilinearRounding.LERP if dtype.kind == "f" else BilinearRounding.BITS_11

    def activation_bound(self, real: float, y: Affine) -> int:
        return int(np.clip(np.rint(_single(real) / _single(y.scale) + _single(y.zero_point)), *dtype_range(y.dtype)))


def _vector_term(x: Affine, common_scale: float, bits: int) -> np.ndarray:
    multiplier, exponent = scaling(x.scale / common_scale)
    return fixed.doubling_high_mul((x.centered_values << bits) >> -exponent, multiplier)


def _vector_add_agrees(a: Affine, b: Affine, y: Affine, clamp: tuple[float, float]) -> bool:
    """Whether the int8 ADD gives one result for each of the 65,536 pairs, whichever of its three loops runs."""
    common = 2 * max(a.scale, b.scale)
    rounding = double_rounding(*split(common / (2**20 * y.scale)))
    loops = []
    for x in a, b:
        multiplier, exponent = scaling(x.scale / common)
        product = fixed.doubling_high_mul(x.centered_values << 20, multiplier)
        scalar, broadcast = fixed.rounding_shift_right(product, -exponent), product >> -exponent
        loops.append((scalar, broadcast, _vector_term(x, common, 20)))
    sums = np.array([rounding(first[:, None] + second) for first, second in zip(*loops, strict=True)])
    results = np.clip(sums + y.zero_point, *clamp)
    return bool(np.abs(sums).max() < 2**15 - 256 and (results == results[0]).all())  # vectors narrow to 16 bits


def _ratio(x: Affine, y: Affine) -> np.float32:
    return _single(x.scale) / _single(y.scale)


def _eight_bit_product(ratio: np.float32) -> FixedPoint:
    decline_unless(2**-8 <= abs(ratio) <= 128)
    return FixedPoint(*(np.array([field]) for field in (0, round(256 * float(ratio)), 128, 0, 8)))
