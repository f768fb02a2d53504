"""Rewrites a quantized file as a float one."""

import math
from dataclasses import replace

import numpy as np

from ...importer import ModelFile, Subgraph, Tensor
from ...importer.builder import ACTIVATIONS
from ...importer.checks import affine, require
from ...importer.file import Operator
from ...importer.schema.model_generated import ActivationFunctionType

_OPERANDS = {  # the positions of the input and the bias; the weights are at 1
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 2)),
    "TRANSPOSE_CONV": (2, 3),
}
_ON_STORED_VALUES = {
    *("BITCAST", "BITWISE_XOR", "CAST", "FLOOR_DIV", "FLOOR_MOD", "LSH_PROJECTION", "MATRIX_DIAG", "NEG"),
    *("REDUCE_WINDOW", "RIGHT_SHIFT", "SCATTER_ND", "STABLEHLO_ADD", "STABLEHLO_AND", "STABLEHLO_MULTIPLY"),
    *("STABLEHLO_REDUCE_WINDOW", "STABLEHLO_SHIFT_LEFT"),
}
_BOUNDED = "LOGISTIC", "SOFTMAX", "TANH"
_GROWING = "ADD", "DIV", "MUL", "SQUARED_DIFFERENCE", "SUB", "SUM"  # they can leave their inputs' range


def in_floats(file: ModelFile) -> ModelFile:
    """Results still saturate where the quantized ones do, since converters drop a ReLU that the range implies."""
    return replace(file, subgraphs=tuple(map(_subgraph, file.subgraphs)))


def _subgraph(subgraph: Subgraph) -> Subgraph:
    old, tensors, operators = subgraph.tensors, list(map(_real, subgraph.tensors)), []
    for operator in subgraph.operators:
        _check(operator, old)
        if bounds := _saturation(operator, old):
            tensors[operator.outputs[0]] = replace(tensors[operator.outputs[0]], bounds=bounds)
            operator = replace(operator, options=operator.options | {"FusedActivationFunction": 0})
        operator = _with_real_operands(operator, old, tensors)
        # From floats to floats, a DEQUANTIZE changes nothing.
        operators.append(replace(operator, name="DEQUANTIZE") if operator.name == "QUANTIZE" else operator)
    return replace(subgraph, tensors=tuple(tensors), operators=tuple(operators))


def _check(operator: Operator, tensors: tuple[Tensor, ...]) -> None:
    require(not operator.options.get("WeightsFormat"), "shuffled weights do not convert")
    for tensor in (tensors[index] for index in (*operator.inputs, *operator.outputs) if index >= 0):
        if operator.name in _ON_STORED_VALUES and tensor.is_quantized:
            is_plain = (affine(tensor).scale, affine(tensor).zero_point) == (1, 0)
            require(is_plain, f"{operator.name} ignores the scale of {tensor.name!r}, so it has no float form")
        require(operator.name != "QUANTIZE" or tensor.type != "int32", "a QUANTIZE of int32 has no float form")


def _real(tensor: Tensor, stored: np.ndarray | None = None) -> Tensor:
    if tensor.blocks:
        return replace(tensor, type="float32", blocks=None, stored=tensor.dequantized.array)
    stored, parameters = tensor.data if stored is None else stored, tensor.quantization
    is_weights = stored is not None and tensor.type in ("int2", "int4", "int8", "uint8", "int16")
    if parameters is None or not (tensor.is_quantized or is_weights):
        return tensor
    if stored is not None:
        scales, zero_points = parameters.broadcastable(stored.ndim)
        stored = np.asarray((stored - zero_points) * scales, "f4")
    return replace(tensor, type="float32", quantization=None, stored=stored)


def _with_real_operands(operator: Operator, old: tuple[Tensor, ...], tensors: list[Tensor]) -> Operator:
    """As in the kernels, a bias has the scale of the products, and bytes beside a float input are signed."""
    if operator.name not in _OPERANDS:
        return operator
    (x_at, bias_at), inputs = _OPERANDS[operator.name], list(operator.inputs)
    x, weights = old[inputs[x_at]], old[inputs[1]]
    if weights.quantization is None:
        return operator
    if x.type == "float32" and weights.type == "uint8" and weights.data is not None:
        centred = replace(weights.quantization, zero_points=np.zeros_like(weights.quantization.zero_points))
        tensors[inputs[1]] = _real(replace(weights, quantization=centred), weights.data.view(np.int8))
    if x.type != "float32" and bias_at < len(inputs) and inputs[bias_at] >= 0:
        bias, scales = old[inputs[bias_at]], affine(x, True).scale * weights.quantization.scales.astype(np.float64)
        require(bias.data is not None, f"the quantized bias {bias.name!r} is no constant, so it does not convert")
        real = (np.asarray(bias.data).ravel() * scales).astype(np.float32)
        inputs[bias_at] = len(tensors)  # layers with other scales may share the stored one
        tensors.append(replace(bias, type="float32", shape=real.shape, quantization=None, stored=real))
    return replace(operator, inputs=tuple(inputs))


def _saturation(operator: Operator, tensors: tuple[Tensor, ...]) -> tuple[float, float] | None:
    if not operator.outputs or operator.name in _BOUNDED or not (own := quantized_range(tensors[operator.outputs[0]])):
        return None
    ranges = {
        quantized_range(tensors[index]) for index in operator.inputs if index >= 0 and tensors[index].is_quantized
    }
    if ranges == {own} and operator.name not in _GROWING:
        return None
    activation = operator.options.get("FusedActivationFunction", ActivationFunctionType.NONE)
    low, high = ACTIVATIONS.get(activation, (-math.inf, math.inf))
    return max(own[0], low), min(own[1], high)


def quantized_range(tensor: Tensor) -> tuple[float, float] | None:
    """The real values that a tensor with one scale can hold."""
    if not tensor.is_quantized or tensor.quantization is None or tensor.quantization.scales.size > 1:
        return None
    scale, zero_point, limits = affine(tensor).scale, affine(tensor).zero_point, np.iinfo(tensor.dtype)
    return scale * (limits.min - zero_point), scale * (limits.max - zero_point)
