"""tflite-micro's portable kernels, as of 0.dev20261023182759."""

from collections.abc import Sequence

import numpy as np

from ...ir.rounding import Rounding
from .. import libm, tables
from ..affine import Affine
from .floats import FloatRules, Scan
from .layers import ProductLayer
from .reference import (
    UNDELEGATED,
    BlockwiseLayer,
    DeclinedError,
    DynamicLayer,
    DynamicQuantMode,
    DynamicScaling,
    Feature,
    Profile,
    decline_unless,
    integer_rounding,
)

_MISSING_BUILTINS = """
ATAN2 BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN BITCAST BITWISE_XOR BUCKETIZE COMPLEX_ABS CONV_3D
CONV_3D_TRANSPOSE DENSIFY DILATE EMBEDDING_LOOKUP_SPARSE FAKE_QUANT GELU HASHTABLE_LOOKUP IMAG
LOCAL_RESPONSE_NORMALIZATION LSH_PROJECTION LSTM MATRIX_DIAG MATRIX_SET_DIAG MULTINOMIAL ONE_HOT POW RANGE RANK REAL
REDUCE_ANY REDUCE_PROD REDUCE_WINDOW RELU_0_TO_1 RELU_N1_TO_1 REVERSE_SEQUENCE RFFT2D RIGHT_SHIFT RNN SCATTER_ND
SEGMENT_SUM SELECT SIGN SPARSE_TO_DENSE TILE TOPK_V2 UNIDIRECTIONAL_SEQUENCE_RNN UNIQUE WHERE
"""
_MISSING = {
    *_MISSING_BUILTINS.split(),
    "custom operator 'AudioSpectrogram'",
    "custom operator 'Convolution2DTransposeBias'",
    "custom operator 'Mfcc'",
    "custom operator 'aeq.hadamard_rotation'",
}
_MISSING_FAMILIES = "NON_MAX_SUPPRESSION_", "RANDOM_", "STABLEHLO_", "UNSORTED_SEGMENT_"
# By the type of the data, the operators that refuse it or give other results than their formula. uint8 is apart.
_WITHOUT_INT8 = {"EXP", "FLOOR_DIV", "FLOOR_MOD", "LOG", "NEG", "SPACE_TO_BATCH_ND", "SQRT"}
_FOR_INT8_ALONE = {
    *("ARG_MAX", "ARG_MIN", "BATCH_TO_SPACE_ND", "CUMSUM", "DEPTH_TO_SPACE", "GATHER", "GATHER_ND", "MIRROR_PAD"),
    *("REDUCE_MAX", "REDUCE_MIN", "RESIZE_BILINEAR", "RSQRT", "SPACE_TO_DEPTH", *_WITHOUT_INT8),
}
_FOR_QUANTIZED_ALONE = {"ABS", "ADD_N", "EXPAND_DIMS", "MEAN", "SELECT_V2", "SUM", "TRANSPOSE", *_FOR_INT8_ALONE}
_REFUSALS = {
    "int8": _WITHOUT_INT8,
    "int16": {"DIV", "EQUAL", "FILL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL", *_FOR_INT8_ALONE},
    "int32": _FOR_QUANTIZED_ALONE,
    "int64": {"ADD", "CAST", "FILL", "MUL", "PAD", "PADV2", "SLICE", "STRIDED_SLICE", "SUB", *_FOR_QUANTIZED_ALONE},
    "bool": {"DYNAMIC_UPDATE_SLICE", "FILL", "UNPACK", *_FOR_QUANTIZED_ALONE},
}


class Micro(Profile):
    has_table_lstm = True
    floats = FloatRules(
        sums_finite=False,
        casts_nan_to_zero=True,
        activates_nan_to_high=True,
        arg_scan=Scan.FROM_FIRST,
        whole_scan=Scan.FROM_FINITE,
    )
    lacks = frozenset(Feature) - UNDELEGATED - {Feature.GAPS_IN_A_SAME_TRANSPOSED_CONVOLUTION}

    def takes(self, operator: str, types: Sequence[str]) -> bool:
        if "uint8" in types:
            return operator == "DEQUANTIZE" or (operator == "QUANTIZE" and {*types} == {"int8", "uint8"})
        if operator in _MISSING or operator.startswith(_MISSING_FAMILIES) or ("int4" in types and "int16" in types):
            return False
        if "int2" in types or "float16" in types:
            return False
        if operator in ("ARG_MAX", "ARG_MIN", "CAST", "GATHER") and "int64" in types:
            return False
        return not types or operator not in _REFUSALS.get(types[operator == "SELECT_V2"], ())

    def check_weights(self, operator: str, dtype: str, zero_point: int, axis: int, scales: int) -> None:
        decline_unless((operator, dtype) != ("FULLY_CONNECTED", "int4") or scales == 1)

    def convolution(self, layer: ProductLayer) -> Rounding:
        if (
            layer.x.dtype == np.int16
            and not layer.is_wide
            and layer.operator in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
        ):
            raise DeclinedError  # it reads an int32 bias as int64
        return integer_rounding(layer)

    def dynamic_range(self, layer: DynamicLayer) -> tuple[DynamicQuantMode, DynamicScaling]:
        raise DeclinedError

    def blockwise(self, layer: BlockwiseLayer, scales: np.ndarray) -> tuple[DynamicQuantMode, np.ndarray]:
        raise DeclinedError

    def curve(self, operator: str, x: Affine, y: Affine) -> np.ndarray:
        if operator == "ELU":
            return self.sampled(lambda real: np.where(real < 0, libm.expf(real) - 1, real), x, y)
        return tables.fixed_point_curve(operator == "TANH", x) if x.dtype == np.int8 else super().curve(operator, x, y)

    def relu(self, operator: str, x: Affine, y: Affine, low: float, high: float) -> np.ndarray:
        if operator == "RELU6":  # it ignores the result's scale
            return x.stored(x.centered_values, (x.zero_point, self.activation_bound(high, x)))
        return super().relu(operator, x, y, low, high)
