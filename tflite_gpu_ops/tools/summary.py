"""The facts that `inspect` shows, as plain values. A file need only be readable."""

import contextlib
import math
from typing import Any

import numpy as np

from .. import selectors
from ..backends.reference import evaluate
from ..backends.vendor_rules import VendorRules
from ..errors import ModelError
from ..importer import Subgraph, Tensor, read_model
from ..importer.file import Operator, Signature
from ..importer.table import unsupported_operators
from ..ir.graph import Node
from ..ir.indexing import Shape
from ..ir.operations import Convolution, DynamicConvolution, FcFcAdd, Softmax
from ..limits import Limits
from ..passes import Capabilities
from ..runtime.interface import subgraph_of
from ..runtime.model import Model, runner_of
from ..runtime.tensor_info import keywords


def summarize(content: bytes, model: Model | None, limits: Limits, signature: str | None = None) -> dict[str, Any]:
    file, inferred = read_model(content, limits), {}
    shown = subgraph_of(file, signature)
    main = file.subgraphs[shown]
    with contextlib.suppress(ModelError):
        inferred = runner_of(model).declared_entry.lowered.tensors if model else {}
    shapes = [[tensor.shape for tensor in subgraph.tensors] for subgraph in file.subgraphs]
    for index, value in inferred.items():
        shapes[shown][index] = value.shape
    operators = [
        {"subgraph": number, "index": position, **_operator(operator, subgraph, shapes[number])}
        for number, subgraph in enumerate(file.subgraphs)
        for position, operator in enumerate(subgraph.operators)
    ]
    constants = [x.packed for subgraph in file.subgraphs for x in subgraph.tensors if x.stored is not None]
    # By address, since tensors may share a buffer.
    stored = {x.codes.ctypes.data: x for x in constants}
    return {
        "file_bytes": len(content),
        "weights": sum(x.size for x in stored.values()),
        "weight_bytes": sum(x.codes.nbytes for x in stored.values()),
        "multiply_adds": sum(operator["multiply_adds"] for operator in operators),
        "inputs": [_tensor(main.tensors[index], index, shapes[shown][index]) for index in main.inputs],
        "outputs": [_tensor(main.tensors[index], index, shapes[shown][index]) for index in main.outputs],
        "signatures": {name: _signature(x, file.subgraphs[x.subgraph]) for name, x in file.signatures.items()},
        "operators": operators,
        "unsupported": unsupported_operators(file),
    }


def delegate_choices(model: Model, gpu: selectors.GpuInfo) -> list[dict[str, Any]]:
    rules = VendorRules(gpu)
    nodes = runner_of(model).declared_entry.graph(Capabilities(evaluate, rules.fuses_fc_fc_add)).nodes
    return [
        {"operators": node.operators, "shape": list(node.output.shape), **_choice(node, rules)}
        for node in nodes
        if node.problem
    ]


def _choice(node: Node, rules: VendorRules) -> dict[str, Any]:
    assert node.problem is not None
    kernel, tuning = rules.describe(node.problem, 1), ""
    match node.operation:
        case Convolution() | DynamicConvolution() as op if node.operators[0] == "CONV_2D" and not op.is_depthwise:
            kernel = rules.convolution(op, node.problem, 1)
            if kernel == selectors.ConvolutionKernel.GENERIC:
                params = rules.generic_params(op.window, op.groups, np.dtype(np.float32), 1, 0)
                tuning = f"work group {params.work_group}, block {params.block}, {params.weight_storage} weights"
        case Softmax(width=width) if kernel == "softmax_1x1":
            tuning = f"work group {selectors.softmax_work_group(rules.gpu, channels=width)}"
        case FcFcAdd():
            tuning = f"work group {selectors.fc_fc_add_work_group(rules.gpu)}"
    return {"kernel": kernel, "tuning": tuning}


def _signature(signature: Signature, subgraph: Subgraph) -> dict[str, Any]:
    sides = {"inputs": (signature.inputs, subgraph.inputs), "outputs": (signature.outputs, subgraph.outputs)}
    return {"subgraph": signature.subgraph} | {
        side: dict(zip(keywords(names, indices, subgraph), indices, strict=True))
        for side, (names, indices) in sides.items()
    }


def _tensor(tensor: Tensor, index: int, shape: Shape) -> dict[str, Any]:
    stored = tensor.quantization
    return {
        "name": tensor.name,
        "index": index,
        "dtype": tensor.type,
        "shape": list(shape),
        "shape_signature": [-1 if axis in tensor.dynamic_axes else size for axis, size in enumerate(shape)],
        "scales": np.nan_to_num(stored.scales).tolist() if stored else [],
        "zero_points": stored.zero_points.tolist() if stored else [],
    }


def _operator(operator: Operator, subgraph: Subgraph, shapes: list[Shape]) -> dict[str, Any]:
    inputs, outputs = ([subgraph.tensors[i] for i in side if i >= 0] for side in (operator.inputs, operator.outputs))
    types = ("/".join(dict.fromkeys(map(_kind, side))) for side in (inputs, outputs))
    count = 0
    with contextlib.suppress(IndexError):  # a file that cannot run may lack an operand
        count = _multiply_adds(
            operator, [shapes[i] if i >= 0 else (0,) for i in operator.inputs], shapes[operator.outputs[0]]
        )
    return {
        "name": operator.name,
        "types": " -> ".join(types),
        "inputs": operator.inputs,
        "outputs": operator.outputs,
        "output_shapes": [shapes[index] for index in operator.outputs],
        "multiply_adds": count,
    }


def _kind(tensor: Tensor) -> str:
    by_channel = tensor.is_quantized and tensor.quantization and tensor.quantization.scales.size > 1
    return f"{tensor.type} by channel" if by_channel else tensor.type


def _multiply_adds(operator: Operator, inputs: list[Shape], result: Shape) -> int:
    match operator.name:
        case "CONV_2D" | "FULLY_CONNECTED":
            return math.prod(result) * math.prod(inputs[1][1:])
        case "DEPTHWISE_CONV_2D":
            return math.prod(result) * math.prod(inputs[1][:3])
        case "TRANSPOSE_CONV" | "custom operator 'Convolution2DTransposeBias'":
            return math.prod(inputs[2 * (operator.name == "TRANSPOSE_CONV")][:3]) * math.prod(inputs[1])
        case "BATCH_MATMUL":
            return math.prod(result) * inputs[0][-2 if operator.options.get("AdjX") else -1]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM" | "LSTM":
            return math.prod(inputs[0][:-1]) * sum(math.prod(x) for x in inputs[1:17] if len(x) == 2)
        case "SVDF":
            return inputs[0][0] * (math.prod(inputs[1]) + math.prod(inputs[2]))
    return 0
