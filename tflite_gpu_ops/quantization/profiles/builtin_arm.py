"""LiteRT 2.4.1's builtin kernels on Linux aarch64, with no delegate and one thread."""

import math
from dataclasses import astuple, replace

import numpy as np

from ...ir.expr import FLOAT32, INT32, INT64, Expr, dtype_range, param, round_away
from ...ir.indexing import Shape, look_up
from ...ir.rounding import FixedPoint, Rounding, double_rounding, fixed_product, split, upward_rounding
from ...ir.stages import clamped, rounded
from ...ir.sums import Sum
from .. import fixed_point as fixed
from .. import libm, tables
from ..affine import Affine
from ..processors import ARM64
from .builtin import (
    Builtin,
    agree,
    dense_multipliers,
    fits_int16,
    int16_add,
    multiplies_int16_with_ruy,
    vector_sum,
)
from .layers import Caveat, Function, Loops, Pointwise, ProductLayer, Reduction, broadcast_run
from .reference import (
    REFERENCE,
    BilinearRounding,
    DynamicLayer,
    DynamicQuantMode,
    DynamicScaling,
    decline_unless,
    simplified_sum,
    staged_sum,
)

_single = np.float32


class BuiltinArm(Builtin):
    processor = ARM64

    def convolution(self, layer: ProductLayer) -> Rounding:
        is_dense = layer.operator == "FULLY_CONNECTED"
        scalings = split(dense_multipliers(layer) if is_dense else layer.multipliers)
        if _runs_on_ruy(layer):
            return upward_rounding(*scalings) if _is_matrix_by_vector(layer) else _ruy_rounding(*scalings)
        if layer.is_shuffled or layer.is_sparse:
            return double_rounding(*scalings)
        if loops := _convolution_loops(layer):
            return _by_channel(loops, layer)
        if _has_3x3_kernel(layer):
            return upward_rounding(scalings[0], np.minimum(scalings[1], 0))
        return REFERENCE.convolution(layer)

    def second_rounding(self, layer: ProductLayer) -> FixedPoint | None:
        """The 3x3 kernel shifts left only after its product."""
        left = split(layer.multipliers)[1].clip(0, 15)
        return fixed_product(2 << left, 1) if left.any() and _has_3x3_kernel(layer) else None

    def convolution_caveat(self, layer: ProductLayer) -> Caveat | None:
        if _runs_on_ruy(layer):
            return Caveat.CORE if not _is_matrix_by_vector(layer) and _may_overflow_pairs(layer) else None
        loops = _convolution_loops(layer)
        return Caveat.POSITION if loops and 0 < loops.in_vectors < loops.run else None

    def basic_lstm_gates(self, multiplier: float, rows: int, units: int, depth: int) -> FixedPoint:
        return (upward_rounding if _has_vector_kernel(rows, units, depth) else _ruy_rounding)(*split(multiplier))

    def dynamic_range(self, layer: DynamicLayer) -> tuple[DynamicQuantMode, DynamicScaling]:
        mode, scaling = super().dynamic_range(layer)
        return mode, DynamicScaling.JOINT_FUSED if layer.operator == "FULLY_CONNECTED" else scaling

    def quantize(self, y: Affine, size: int) -> Pointwise | Loops[Pointwise]:
        loops = super().quantize(y, size)
        return replace(loops, caveat=Caveat.POSITION) if isinstance(loops, Loops) else loops

    def requantize(self, x: Affine, y: Affine, size: int) -> FixedPoint | Loops[FixedPoint]:
        scalings = split(x.scale / y.scale)
        vector, scalar = upward_rounding(*scalings), double_rounding(*scalings)
        if not x.dtype.itemsize == y.dtype.itemsize == 1:
            return scalar
        if np.array_equal(y.stored(vector(x.centered_values)), y.stored(scalar(x.centered_values))):
            return scalar
        return Loops(vector, scalar, size, 16, Caveat.POSITION)

    def dequantize(self, x: Affine, size: int) -> Pointwise | Loops[Pointwise]:
        """Its vectors scale the zero point apart. No float is promised, so there is no caveat."""
        scalar = super().dequantize(x, size)
        if x.zero_point == 0 or isinstance(scalar, Loops):
            return scalar
        scale, offset = param(x.scale, FLOAT32), param(-x.zero_point * x.scale, FLOAT32)
        return Loops(lambda q: ARM64.multiply_add(q.cast(FLOAT32), scale, offset), scalar, size, 8)

    def add(
        self, a: Affine, b: Affine, y: Affine, clamp: tuple[float, float], sign: int, shapes: tuple[Shape, Shape]
    ) -> Sum | Loops[Sum]:
        if sign < 0:
            return super().add(a, b, y, clamp, sign, shapes)
        if y.dtype == np.int16:
            total = int16_add(a, b, y, clamp, shapes)
            return replace(total, caveat=Caveat.POSITION) if isinstance(total, Loops) else total
        run, has_fixed_operand = broadcast_run(*shapes)
        shifts_first = y.dtype == np.int8 and not has_fixed_operand
        scalar, vector = staged_sum(a, b, y, clamp, sign), vector_sum(a, b, y, clamp, shifts_first)
        decline_unless(fits_int16(scalar))
        if agree(scalar, vector):
            return simplified_sum(scalar, a, b, y, sign)
        sums = [simplified_sum(each, a, b, y, sign) for each in (vector, scalar)]
        return Loops(sums[0], sums[1], run, 16 if shifts_first else 8, Caveat.POSITION)

    def multiply(self, a: Affine, b: Affine, y: Affine) -> Rounding:
        """Its vectors of bytes wrap at 16 bits."""
        largest = np.abs(a.real_values).max() * np.abs(b.real_values).max() / y.scale
        decline_unless(y.dtype.itemsize > 1 or largest < 2**15 - 256)
        return super().multiply(a, b, y)

    def total(self, layer: Reduction) -> Function | Loops[Function]:
        if layer.operator == "SUM":
            return _float_sum(layer)
        is_over_image = layer.keeps_dims and len(layer.shape) == 4 and layer.axes == (-3, -2)
        return _image_mean(layer) if is_over_image and layer.y.dtype.itemsize == 1 else REFERENCE.total(layer)

    def softmax(self, x: Affine, y: Affine, beta: float) -> np.ndarray | Function:
        return _table_softmax(x, y, beta) if y.dtype == x.dtype else super().softmax(x, y, beta)

    def hard_swish(self, x: Affine, y: Affine, size: int) -> np.ndarray | Loops[np.ndarray]:
        vector, scalar = tables.hard_swish(x, y, as_neon=True), tables.hard_swish(x, y)
        return scalar if np.array_equal(vector, scalar) else Loops(vector, scalar, size, 8, Caveat.POSITION)

    def blend(self, dtype: np.dtype) -> BilinearRounding:
        return BilinearRounding.CONTRACTED if dtype == np.uint8 else super().blend(dtype)


def _runs_on_ruy(layer: ProductLayer) -> bool:
    """Whether the matrix product also rounds. TRANSPOSE_CONV takes only sums from it."""
    if layer.operator == "FULLY_CONNECTED":
        is_plain = layer.x.dtype != np.int16 and not (layer.is_sparse or layer.is_shuffled)
        return is_plain or multiplies_int16_with_ruy(layer)
    is_grouped = layer.window is not None and layer.window.channels > layer.weight_shape[3]
    return layer.operator == "CONV_2D" and not is_grouped and _is_optimized(layer)


def _is_optimized(layer: ProductLayer) -> bool:
    return layer.x.dtype != np.int16 or (layer.is_centered and not layer.is_wide)


def _is_matrix_by_vector(layer: ProductLayer) -> bool:
    units, *filter_shape = layer.weight_shape
    rows = math.prod(layer.result_shape[:-1])
    return layer.x.dtype != np.int16 and _has_vector_kernel(rows, units, math.prod(filter_shape))


def _has_vector_kernel(rows: int, units: int, depth: int) -> bool:
    """LiteRT has a kernel of its own for such a product, in place of ruy's."""
    return rows == 1 and units >= 4 and depth >= 8


def _ruy_rounding(multiplier: np.ndarray, exponent: np.ndarray) -> FixedPoint:
    """It rounds once. It shifts right by a bit at least, and makes up for that by a left shift."""
    right = np.maximum(-exponent, 1)
    return replace(fixed_product(multiplier, 31 + right), left=exponent + right)


def _may_overflow_pairs(layer: ProductLayer) -> bool:
    """Cores without dot products add two products in 16 bits, which overflows if all four factors are the lowest byte.

    The two are 8 apart in a block of 16.
    """
    if layer.x.dtype == np.int16 or layer.weight_type not in ("int8", "uint8"):
        return False
    if (weights := layer.read_weights()) is None:
        return True
    rows = weights.reshape(len(weights), -1)
    is_lowest = np.pad(rows == dtype_range(rows.dtype)[0], [(0, 0), (0, -rows.shape[1] % 16)])
    return bool(is_lowest.reshape(-1, 2, 8).all(1).any())


def _convolution_loops(layer: ProductLayer) -> Loops[FixedPoint] | None:
    """Of the kernels that round their sums in a pass of its own."""
    is_general_depthwise = (layer.operator, layer.x.dtype) == ("DEPTHWISE_CONV_2D", np.int8)
    is_general_depthwise = is_general_depthwise and not _has_3x3_kernel(layer)
    if not (is_general_depthwise or (layer.operator == "TRANSPOSE_CONV" and _is_optimized(layer))):
        return None
    scalings = split(layer.multipliers)
    run, lanes = (math.prod(layer.result_shape), 16) if layer.x.dtype == np.uint8 else (layer.result_shape[-1], 8)
    return Loops(upward_rounding(*scalings), double_rounding(*scalings), run, lanes)


def _by_channel(loops: Loops[FixedPoint], layer: ProductLayer) -> FixedPoint:
    """A run that is longer than a pixel rounds as its vectors do."""
    if loops.in_vectors == 0:
        return loops.scalar
    if loops.in_vectors == loops.run or loops.run != layer.result_shape[-1]:
        return loops.vector
    is_in_vector = np.arange(layer.weight_shape[0]) % loops.run < loops.in_vectors
    fields = zip(astuple(loops.vector), astuple(loops.scalar), strict=True)
    return FixedPoint(*(np.where(is_in_vector, vector, scalar) for vector, scalar in fields))


def _has_3x3_kernel(layer: ProductLayer) -> bool:
    """LiteRT's Fast3x3FilterKernelSupported."""
    window = layer.window
    if layer.operator != "DEPTHWISE_CONV_2D" or layer.x.dtype == np.int16 or window is None:
        return False
    stride, pad = window.stride_y, window.pad_top
    is_plain = (window.kernel_height, window.kernel_width, window.dilation_y, window.dilation_x) == (3, 3, 1, 1)
    is_square = (window.stride_x, window.pad_left) == (stride, pad) and stride <= 2 and pad <= 1
    has_whole_vectors = window.channels == window.out_channels and window.channels % 8 == 0
    sizes = (window.out_height, window.height), (window.out_width, window.width)
    stays_inside = all((out - 1) * stride - pad + 3 <= size + pad for out, size in sizes)
    is_thin = pad == 1 and (window.height == 1) != (window.width == 1)
    shifts_left = layer.x.dtype == np.uint8 and split(layer.multipliers)[1][0] > 0
    return is_plain and is_square and has_whole_vectors and stays_inside and not (is_thin or shifts_left)


def _float_sum(layer: Reduction) -> Function:
    x, y = layer.x, layer.y
    ratio = _single(x.scale) / _single(y.scale)
    offset = _single(-x.zero_point) * ratio * _single(layer.count)

    def result(total: Expr) -> Expr:
        real = ARM64.multiply_add(total.cast(FLOAT32), param(ratio, FLOAT32), param(offset, FLOAT32))
        return _stored(ARM64.to_int32(round_away(real)), y.zero_point, y)

    return result


def _image_mean(layer: Reduction) -> Function | Loops[Function]:
    """Threads share out the channels, and each ends its share with scalar code."""
    x, y = layer.x, layer.y
    scaled_zero = _single(x.zero_point) * _single(x.scale) / _single(y.scale)
    offset = y.zero_point - int(scaled_zero + _single(0.5 if scaled_zero > 0 else -0.5))
    scalings = split(_single(x.scale) / (_single(layer.count) * _single(y.scale)))

    def mean(rounding: FixedPoint) -> Function:
        return lambda total: _stored(rounded(total, rounding), offset, y)

    scalar, channels = mean(double_rounding(*scalings)), layer.shape[3]
    if x.dtype == np.uint8 or scalings[1][0] >= 0 or channels < 16:  # only negative ties differ
        return scalar
    return Loops(mean(upward_rounding(*scalings)), scalar, channels, 16, Caveat.THREADS)


def _table_softmax(x: Affine, y: Affine, beta: float) -> Function:
    """The exponentials have 16 bits. The reciprocal of their sum is a float32, which becomes a multiplier."""
    exponentials = libm.expf(_single(x.scale) * _single(beta) * -np.arange(256, dtype=_single)) * _single(65535)
    table = np.floor(exponentials.astype(np.float64) + 0.5).astype(INT32)

    def result(q: Expr) -> Expr:
        terms = look_up(table, q.amax(-1) - q)
        bits = (1 / (terms.sum(-1).cast(FLOAT32) * param(y.scale, FLOAT32))).view(INT32).cast(INT64)
        multiplier, exponent = ((bits & (2**23 - 1)) + 2**23) << 7, (bits >> 23) - 126
        return _stored(fixed.rescaled(terms.cast(INT64), multiplier, exponent), y.zero_point, y)

    return result


def _stored(steps: Expr, offset: int, y: Affine) -> Expr:
    return clamped(steps + param(offset, INT32), dtype_range(y.dtype), y.dtype)
