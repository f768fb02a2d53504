"""Writes small .tflite files with LiteRT's schema. The example and the tests both use it."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, DTypeLike

# An operator's table of options has its name, as LeakyReluOptions does, or is listed here.
_OPTION_TABLES = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys(("MEAN", "SUM", *(f"REDUCE_{x}" for x in ("ALL", "ANY", "MAX", "MIN", "PROD"))), "ReducerOptions"),
    "BATCH_MATMUL": "BatchMatMulOptions",
    "L2_NORMALIZATION": "L2NormOptions",
}
_TABLES_BY_LETTERS = {name.upper(): name for name in vars(schema.BuiltinOptions)}
# Versions that have all the features used here.
_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 6}
_VERSIONS |= dict.fromkeys(("ADD", "AVERAGE_POOL_2D", "BROADCAST_TO", "MAX_POOL_2D", "MEAN", "SOFTMAX"), 2)
_ENUMERATIONS = {"padding": schema.Padding, "fusedActivationFunction": schema.ActivationFunctionType}


class ModelWriter:
    """Tensors are named by their index. They and the operators go to the latest subgraph."""

    def __init__(self) -> None:
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
        self.add_subgraph()

    def add_subgraph(self) -> None:
        self.subgraph = schema.SubGraphT(tensors=[], operators=[])
        self.model.subgraphs.append(self.subgraph)

    def tensor(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        scale: ArrayLike | None = None,
        zero_point: ArrayLike = 0,
        axis: int = 0,
        name: str | None = None,
    ) -> int:
        """A size of -1 marks a dynamic axis."""
        index = len(self.subgraph.tensors)
        tensor = schema.TensorT(name=name or f"tensor{index}", shape=[abs(size) for size in shape])
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        tensor.shapeSignature = list(shape) if -1 in shape else None
        if scale is not None:
            scales = np.array(scale, np.float32, ndmin=1)
            zero_points = np.broadcast_to(zero_point, scales.shape).astype(np.int64)
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zero_points)
            tensor.quantization.quantizedDimension = axis
        self.subgraph.tensors.append(tensor)
        return index

    def constant(
        self, data: np.ndarray, scale: ArrayLike | None = None, zero_point: ArrayLike = 0, axis: int = 0
    ) -> int:
        index = self.tensor(data.shape, data.dtype, scale, zero_point, axis)
        self.subgraph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        return index

    def operator(self, name: str, inputs: Sequence[int], output: Any, **options: Any) -> Any:
        """`output` is a tensor or a list. Options have the schema's names; a padding or an activation is a word."""
        number = getattr(schema.BuiltinOperator, name)
        table = _OPTION_TABLES.get(name) or _TABLES_BY_LETTERS.get(name.replace("_", "") + "OPTIONS")
        outputs = output if isinstance(output, list) else [output]
        operator = schema.OperatorT(opcodeIndex=len(self.model.operatorCodes), inputs=list(inputs), outputs=outputs)
        code = schema.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=min(number, 127))
        code.version = _VERSIONS.get(name, 1)
        if table:
            values = {k: getattr(_ENUMERATIONS[k], v) if k in _ENUMERATIONS else v for k, v in options.items()}
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(schema, f"{table}T")(**values)
        self.model.operatorCodes.append(code)
        self.subgraph.operators.append(operator)
        return output

    def custom(self, name: str, inputs: Sequence[int], outputs: list[int], options: bytes = b"") -> list[int]:
        self.operator("CUSTOM", inputs, outputs)
        self.model.operatorCodes[-1].customCode = name
        self.subgraph.operators[-1].customOptions = list(options)
        return outputs

    def connect(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self.subgraph.inputs, self.subgraph.outputs = list(inputs), list(outputs)

    def signature(self, name: str, inputs: dict[str, int], outputs: dict[str, int]) -> None:
        maps = ([schema.TensorMapT(key, index) for key, index in side.items()] for side in (inputs, outputs))
        signature = schema.SignatureDefT(*maps, signatureKey=name, subgraphIndex=len(self.model.subgraphs) - 1)
        self.model.signatureDefs = [*(self.model.signatureDefs or []), signature]

    def content(self) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
