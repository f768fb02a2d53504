"""Options and scales that no lowering computes with, but that a file can get wrong.

LiteRT refuses such a file, or gives it a meaning that its tensors do not state. To run it would be to drop a field.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ModelError
from .checks import require
from .file import Operator, Subgraph, Tensor
from .schema.model_generated import ActivationFunctionType, LSTMKernelType, MirrorPadMode, TensorType


@dataclass(frozen=True)
class Use:
    """An operator with its tensors. Absent inputs are left out, and absent options read as zeros."""

    name: str
    options: defaultdict[str, Any]
    inputs: dict[int, Tensor]
    outputs: list[Tensor]


Check = Callable[[Use], None]
_CHECKS: defaultdict[str, list[Check]] = defaultdict(list)


def check_consistent(subgraph: Subgraph) -> None:
    for index, tensor in enumerate(subgraph.tensors):
        if tensor.is_variable:  # it starts from zero, and only operators write it
            require(index not in subgraph.inputs, f"input {tensor.name!r} is a variable, which is not supported")
            require(tensor.data is None or not tensor.data.any(), f"variable {tensor.name!r} cannot have stored values")
    for position, operator in enumerate(subgraph.operators):
        try:
            for check in _CHECKS.get(operator.name, ()):
                check(_use(operator, subgraph))
        except ModelError as error:
            raise ModelError(f"operator {position} ({operator.name}): {error}") from None


def _use(operator: Operator, subgraph: Subgraph) -> Use:
    inputs = {position: subgraph.tensors[index] for position, index in enumerate(operator.inputs) if index >= 0}
    outputs = [subgraph.tensors[index] for index in operator.outputs]
    return Use(operator.name, defaultdict(int, operator.options), inputs, outputs)


def _checks(operators: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        for name in operators.split():
            _CHECKS[name].append(check)
        return check

    return register


@_checks("CONCATENATION L2_NORMALIZATION")
def _has_no_activation(use: Use) -> None:
    require(use.options["FusedActivationFunction"] == ActivationFunctionType.NONE, "it cannot have a fused activation")


@_checks("MUL")
def _complex_product_has_no_activation(use: Use) -> None:
    if use.outputs[0].type == "complex64":
        _has_no_activation(use)


@_checks("SVDF")
def _integer_activation_is_known(use: Use) -> None:
    """The runtimes apply none. Converters write RELU, which the result's range implies."""
    is_known = use.options["FusedActivationFunction"] in (ActivationFunctionType.NONE, ActivationFunctionType.RELU)
    require(is_known or use.outputs[0].type == "float32", "in integers, its fused activation must be RELU")


@_checks("PACK")
def _counts_its_inputs(use: Use) -> None:
    count = use.options["ValuesCount"]
    require(count in (0, len(use.inputs)), f"its options count {count} inputs, and it has {len(use.inputs)}")


@_checks("SPLIT SPLIT_V UNPACK")
def _counts_its_outputs(use: Use) -> None:
    count = use.options["Num" if use.name == "UNPACK" else "NumSplits"]
    require(count in (0, len(use.outputs)), f"its options count {count} outputs, and it has {len(use.outputs)}")


@_checks("ARG_MAX ARG_MIN SHAPE")
def _names_its_result_type(use: Use) -> None:
    stated = use.options["OutType" if use.name == "SHAPE" else "OutputType"]
    require(_is_unset_or_type_of(stated, use.outputs[0]), f"its options name another type than {use.outputs[0].type}")


@_checks("UNIQUE")
def _names_its_index_type(use: Use) -> None:
    stated = "int64" if use.options["IdxOutType"] == TensorType.INT64 else "int32"
    require([y.type for y in use.outputs[1:]] == [stated], f"by its options, its second result must be {stated}")


@_checks("MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM")
def _has_a_seed(use: Use) -> None:
    is_seeded = use.options["Seed"] % 2**32 or use.options["Seed2"] % 2**32
    require(is_seeded, "it has no seed, so LiteRT takes one from the system, and there are no results to agree with")


@_checks("CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
def _names_its_bias_type(use: Use) -> None:
    stated, bias = use.options["QuantizedBiasType"], use.inputs.get(3 if use.name == "TRANSPOSE_CONV" else 2)
    if use.outputs[0].type == "int16":
        require(stated in (0, TensorType.INT32, TensorType.INT64), "its quantized_bias_type must be int32 or int64")
        require(bias is None or _is_unset_or_type_of(stated, bias), "its quantized_bias_type is not that of its bias")


def _is_unset_or_type_of(stated: int, tensor: Tensor) -> bool:
    return stated in (0, getattr(TensorType, tensor.type.upper(), None))


@_checks("BIDIRECTIONAL_SEQUENCE_LSTM LSTM UNIDIRECTIONAL_SEQUENCE_LSTM")
def _is_a_known_cell(use: Use) -> None:
    kernel = use.options["KernelType"]
    require(kernel in (LSTMKernelType.FULL, LSTMKernelType.BASIC), f"kernel type {kernel} is neither FULL nor BASIC")
    require(use.options["CellClip"] >= 0 and use.options["ProjClip"] >= 0, "its clips must not be negative")


@_checks("MIRROR_PAD")
def _has_a_known_mode(use: Use) -> None:
    mode = use.options["Mode"]
    require(mode in (MirrorPadMode.REFLECT, MirrorPadMode.SYMMETRIC), f"mode {mode} is neither REFLECT nor SYMMETRIC")


@_checks("RESIZE_BILINEAR")
def _has_one_alignment(use: Use) -> None:
    has_both = use.options["AlignCorners"] and use.options["HalfPixelCenters"]
    require(not has_both, "align_corners and half_pixel_centers exclude each other")


@_checks("ONE_HOT")
def _has_a_known_axis(use: Use) -> None:
    require(use.options["Axis"] >= -1, "its axis must be -1 or count from the front")


# The inputs whose stored values these operators copy. LiteRT lets other operators copy them into any scale.
_COPIED = {
    **dict.fromkeys(("BATCH_TO_SPACE_ND", "EXPAND_DIMS", "MIRROR_PAD", "SPACE_TO_BATCH_ND", "UNPACK"), slice(0, 1)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), slice(0, 1)),
    **dict.fromkeys(("CONCATENATION", "PACK"), slice(None)),
    "FILL": slice(1, 2),
    "PADV2": slice(2, 3),
}


@_checks(" ".join(_COPIED))
def _keeps_the_scale(use: Use) -> None:
    if use.name == "CONCATENATION" and use.outputs[0].type != "int8":
        return  # uint8 is rescaled, and LiteRT copies int16 whatever its scale
    tensors = [*list(use.inputs.values())[_COPIED[use.name]], *use.outputs]
    kinds = {_scale_and_zero_point(tensor) for tensor in tensors if tensor.is_quantized}
    require(len(kinds) <= 1, "its inputs and outputs must have one scale and zero point")


@_checks("ADD CONCATENATION MAX_POOL_2D PAD REDUCE_PROD SUB UNIDIRECTIONAL_SEQUENCE_LSTM")
def _has_scales_at_both_ends(use: Use) -> None:
    source, result = use.inputs[0], use.outputs[0]
    if use.name != "MAX_POOL_2D" or use.options["FusedActivationFunction"]:
        require(
            source.is_quantized == result.is_quantized, f"only one of {source.name!r} and {result.name!r} has a scale"
        )


@_checks("BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN RNN UNIDIRECTIONAL_SEQUENCE_RNN")
@_checks("LSTM PAD SVDF UNIDIRECTIONAL_SEQUENCE_LSTM")
def _has_one_scale_for_each_tensor(use: Use) -> None:
    for tensor in (*use.inputs.values(), *use.outputs):
        has_one = not tensor.is_quantized or tensor.quantization is None or tensor.quantization.scales.size == 1
        require(has_one, f"tensor {tensor.name!r} must have one scale, not one for each channel")


# The scale and zero point that these operators write in, by the types of their input and result.
_FIXED_RESULTS = {
    ("L2_NORMALIZATION", "int8", "int8"): (2**-7, 0),
    ("L2_NORMALIZATION", "uint8", "uint8"): (2**-7, 128),
    ("LOGISTIC", "int16", "int16"): (2**-15, 0),
    ("LOG_SOFTMAX", "int8", "int8"): (2**-4, 127),
    ("LOG_SOFTMAX", "uint8", "uint8"): (2**-4, 255),
    ("SOFTMAX", "int8", "int8"): (2**-8, -128),
    ("SOFTMAX", "int16", "int16"): (2**-15, 0),
    ("TANH", "int16", "int16"): (2**-15, 0),
}


@_checks("L2_NORMALIZATION LOGISTIC LOG_SOFTMAX SOFTMAX TANH")
def _has_its_fixed_scale(use: Use) -> None:
    result = use.outputs[0]
    if result.is_quantized and (needed := _FIXED_RESULTS.get((use.name, use.inputs[0].type, result.type))):
        scale, zero_point = _scale_and_zero_point(result)
        fits = math.isclose(scale, needed[0], rel_tol=1e-3) and zero_point == needed[1]
        require(fits, f"{result.name!r} must have the scale {needed[0]} and the zero point {needed[1]}")


@_checks("ADD CONCATENATION LOGISTIC SUB TANH")
def _int16_is_symmetric(use: Use) -> None:
    for tensor in (*use.inputs.values(), *use.outputs):
        if tensor.type == "int16":
            _require_symmetric(tensor)


@_checks("EMBEDDING_LOOKUP")
def _table_is_symmetric(use: Use) -> None:
    if use.outputs[0].type == "float32" and use.inputs[1].type != "uint8":
        _require_symmetric(use.inputs[1])


def _require_symmetric(tensor: Tensor) -> None:
    is_symmetric = tensor.quantization is None or not np.any(tensor.quantization.zero_points)
    require(is_symmetric, f"{tensor.name!r} must have the zero point 0")


def _scale_and_zero_point(tensor: Tensor) -> tuple[float, int]:
    assert tensor.quantization is not None
    return float(tensor.quantization.scales[0]), int(tensor.quantization.zero_points[0])
