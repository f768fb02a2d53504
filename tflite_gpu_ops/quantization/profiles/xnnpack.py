"""LiteRT 2.4.1's default on x86-64: XNNPACK, and the builtin kernels for what it leaves to them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ir.dtypes import bfloat16
from ...ir.epilogue import Epilogue
from ...ir.expr import FLOAT32, Expr, call, dtype_range, param, select
from ...ir.indexing import Shape
from ...ir.rounding import FixedPoint, Float32Product, Rounding, fixed_product
from ...ir.stages import apply_epilogue
from ...ir.sums import LinearSum, Sum
from ..affine import Affine
from .builtin import Builtin
from .layers import Function, Loops, Pointwise, ProductLayer, Reduction
from .reference import (
    CURVES,
    UNDELEGATED,
    BilinearRounding,
    BlockwiseLayer,
    DeclinedError,
    DynamicLayer,
    DynamicQuantMode,
    DynamicScaling,
    Feature,
    Profile,
    decline_unless,
)

# Those that XNNPACK runs in 8 bits, and that round.
_OPERATORS = {
    *("ADD", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "DEQUANTIZE", "ELU", "FULLY_CONNECTED", "LEAKY_RELU"),
    *("LOGISTIC", "MAX_POOL_2D", "MEAN", "MUL", "QUANTIZE", "RESIZE_BILINEAR", "SUB", "SUM", "TANH", "TRANSPOSE_CONV"),
}
# Those that it runs in float32 alone, and otherwise than the builtin kernels.
_FLOAT_OPERATORS = {
    *("AVERAGE_POOL_2D", "DIV", "EXP", "MAXIMUM", "MINIMUM", "NEG", "REDUCE_MAX", "REDUCE_MIN", "ROUND", "RSQRT"),
    *("SIN", "custom operator 'Convolution2DTransposeBias'"),
}
# Its functions, where their edges are not libm's. Adding zero turns -0 into +0.
_APPROXIMATIONS: dict[str, Function] = {
    "ELU": lambda x: call("elu", x) + 0.0,
    "EXP": lambda x: select(x < 88.376266, call("exp", x), select(x != x, 0.0, math.inf)),
    "NEG": lambda x: 0.0 - x,
    "ROUND": lambda x: call("rint", x),
    "RSQRT": lambda x: select(x == 0, math.nan, call("rsqrt", x)),
    "SIN": lambda x: call("sin", x) + 0.0,
}
_single = np.float32


class Xnnpack(Profile):
    resolver = "AUTO"
    lacks = UNDELEGATED | frozenset(
        {Feature.CURVED_ACTIVATION, Feature.GAPS_IN_A_SAME_TRANSPOSED_CONVOLUTION, Feature.UNSTATED_DEPTH_MULTIPLIER}
    )
    floats = replace(
        Builtin.floats,
        keeps_finite=False,
        swaps_broadcast=True,
        functions=_APPROXIMATIONS,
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

    def convolution(self, layer: ProductLayer) -> Rounding:
        return Float32Product(product_scales(layer))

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

    def quantize(self, y: Affine, size: int) -> Pointwise | Loops[Pointwise]:
        return Epilogue(y.dtype, rounding=Float32Product(np.array([y.inverse_scale])), zero_point=y.zero_point)

    def quantize_by_channel(self, scales: np.ndarray) -> Rounding:
        raise DeclinedError

    def requantize(self, x: Affine, y: Affine, size: int) -> FixedPoint | Loops[FixedPoint]:
        return _eight_bit_product(_ratio(x, y))

    def total(self, layer: Reduction) -> Function | Loops[Function]:
        x, y, multiply_add = layer.x, layer.y, self.processor.multiply_add
        factor = _ratio(x, y) * (_single(1) / _single(layer.divisor))
        offset = multiply_add(-_single(layer.count * x.zero_point), factor, _single(y.zero_point))
        to_even = Epilogue(y.dtype, rounding=Float32Product(np.ones(1, _single)))

        def result(total: Expr) -> Expr:
            real = multiply_add(total.cast(FLOAT32), param(factor, FLOAT32), param(offset, FLOAT32))
            return apply_epilogue(real, to_even)

        return result

    def add(
        self, a: Affine, b: Affine, y: Affine, clamp: tuple[float, float], sign: int, shapes: tuple[Shape, Shape]
    ) -> Sum | Loops[Sum]:
        ratios = _ratio(a, y), _ratio(b, y)
        decline_unless(min(ratios) >= 2**-10 and max(ratios) < 256)
        shift = 21 - int(np.frexp(max(ratios))[1])
        first, second = round(float(ratios[0]) * 2**shift), sign * round(float(ratios[1]) * 2**shift)
        offset = 2 ** (shift - 1) - first * a.zero_point - second * b.zero_point
        return LinearSum(first, second, offset, shift, clamp, y.zero_point)

    def multiply(self, a: Affine, b: Affine, y: Affine) -> Rounding:
        return Float32Product(multiply_scale(a, b, y))

    def curve(self, operator: str, x: Affine, y: Affine) -> np.ndarray:
        real = x.real_values
        real = (
            (1 / (1 + np.exp(-real.astype(float)))).astype(_single)
            if operator == "LOGISTIC"
            else CURVES[operator](real)
        )
        return self._table(real, y)

    def square(self, x: Affine, y: Affine) -> np.ndarray | None:
        return self._table(x.real_values * x.real_values, y)

    def _table(self, real: np.ndarray, y: Affine) -> np.ndarray:
        stored = np.rint(self.processor.multiply_add(real, y.inverse_scale, _single(y.zero_point)))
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


def product_scales(layer: ProductLayer) -> np.ndarray:
    scales = _single(layer.x.scale) * layer.weight_scales / _single(layer.y.scale)
    decline_unless((layer.weight_scales >= np.finfo(_single).tiny).all() and (scales < 256).all())
    return scales


def multiply_scale(a: Affine, b: Affine, y: Affine) -> np.ndarray:
    scale = _single(a.scale) * _single(b.scale) / _single(y.scale)
    decline_unless(2**-16 <= scale < 256)
    return np.array([scale])


def _ratio(x: Affine, y: Affine) -> np.float32:
    return _single(x.scale) / _single(y.scale)


def _eight_bit_product(ratio: np.float32) -> FixedPoint:
    decline_unless(2**-8 <= abs(ratio) <= 128)
    return fixed_product(round(256 * float(ratio)), 8)
