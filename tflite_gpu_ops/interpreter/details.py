"""Tensors and operators, described with LiteRT's keys and types."""

import copy
from typing import Any

import numpy as np

from ..importer import Subgraph, Tensor
from ..importer.file import DTYPES
from ..ir.indexing import Shape

Details = dict[str, Any]


def tensor_details(tensor: Tensor, index: int, shape: Shape, compresses_zero_points: bool) -> Details:
    stored = tensor.quantization
    scales = np.array(stored.scales if stored else (), np.float32)
    zero_points = np.array(stored.zero_points if stored else (), np.int32)
    if compresses_zero_points and len(set(zero_points)) == 1:
        zero_points = zero_points[:1]
    signature = [-1 if axis in tensor.dynamic_axes else size for axis, size in enumerate(tensor.shape)]
    return {
        "name": tensor.name,
        "index": index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(signature if tensor.dynamic_axes else shape, np.int32),
        "dtype": _scalar_type(tensor),
        "quantization": (float(scales[0]), int(zero_points[0])) if len(scales) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": stored.stated_axis if stored else 0,
            "block_size": 0,
        },
        "sparsity_parameters": copy.deepcopy(tensor.sparsity),
    }


def operator_details(subgraph: Subgraph, index: int) -> Details:
    operator = subgraph.operators[index]
    return {
        "index": index,
        "op_name": operator.name.removeprefix("custom operator ").strip("'"),
        "inputs": np.array(operator.inputs, np.int32),
        "outputs": np.array(operator.outputs, np.int32),
        "operand_types": [_scalar_type(subgraph.tensors[i]) for i in operator.inputs if i >= 0],
        "result_types": [_scalar_type(subgraph.tensors[i]) for i in operator.outputs],
    }


def _scalar_type(tensor: Tensor) -> type:
    return tensor.dtype.type if tensor.type in DTYPES and tensor.type != "resource" else np.object_
