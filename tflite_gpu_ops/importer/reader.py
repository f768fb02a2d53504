"""Reads the FlatBuffer once, so that damage shows here and nowhere later."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Uint32Flags

from ..errors import ModelError
from ..limits import Limits
from .file import ModelFile, Operator, Quantization, Signature, Subgraph, Tensor


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


# The `tflite` package has an older schema than LiteRT. What it lacks is named here so that it can be refused.
_TYPES = _names(tflite.TensorType) | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_QUANTIZATION_DETAILS = {1: "custom-quantized", 2: "blockwise-quantized", 3: "multi-axis-quantized"}
_EXTERNAL_BUFFER_SLOT = 24
_QUANT_SPEC_SLOT = 14

_OPERATORS = _names(tflite.BuiltinOperator)
_OPTIONS = _names(tflite.BuiltinOptions)
PLAIN_TYPES = frozenset({"bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"})


def read_model(content: bytes, limits: Limits) -> ModelFile:
    if content[4:8] != b"TFL3":
        what = "it is empty" if not content else f"it starts with {content[:16]!r} and has no TFL3 identifier"
        raise ModelError(f"not a .tflite file: {what}")
    try:
        return _Reader(content, limits).model()
    except ModelError:
        raise
    except (struct.error, IndexError, OverflowError, TypeError, ValueError) as error:
        raise ModelError("the file is damaged or cut short: it points outside itself") from error


def _require(condition: bool, damage: str) -> None:
    if not condition:
        raise ModelError(f"the file is damaged: {damage}")


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _vector(table: Any, field: str, dtype: type) -> np.ndarray:
    return getattr(table, f"{field}AsNumpy")() if getattr(table, f"{field}Length")() else np.zeros(0, dtype)


@functools.cache
def _accessors(options_type: str) -> dict[str, Callable[[Any], Any]]:
    methods = vars(getattr(tflite, options_type))
    return {name: f for name, f in methods.items() if hasattr(f, "__code__") and f.__code__.co_argcount == 1}


class _Reader:
    def __init__(self, content: bytes, limits: Limits) -> None:
        self.content, self.limits = content, limits
        self.root = tflite.Model.GetRootAs(content)
        self.operator_count = 0

    def model(self) -> ModelFile:
        if self.root.Version() != 3:
            raise ModelError(f"the file has schema version {self.root.Version()}; only version 3 is supported")
        codes = [self.operator_name(code) for code in self.tables(self.root, "OperatorCodes")]
        subgraphs = tuple(self.subgraph(table, codes) for table in self.tables(self.root, "Subgraphs"))
        _require(len(subgraphs) > 0, "it has no subgraph")
        signatures = self.tables(self.root, "SignatureDefs")
        return ModelFile(subgraphs, {_text(s.SignatureKey()): self.signature(s, subgraphs) for s in signatures})

    def tables(self, parent: Any, field: str) -> list[Any]:
        count = getattr(parent, f"{field}Length")()
        _require(count * 4 <= len(self.content), f"it claims {count:,} {field}")
        return [getattr(parent, field)(index) for index in range(count)]

    def operator_name(self, code: Any) -> str:
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())  # many files set only the older field
        if number == tflite.BuiltinOperator.CUSTOM:
            return f"custom operator {_text(code.CustomCode())!r}"
        return _OPERATORS.get(number, f"builtin operator {number}")

    def subgraph(self, table: Any, codes: list[str]) -> Subgraph:
        self.operator_count += table.OperatorsLength()
        self.limits.check("operators", self.operator_count, "the number of operators")
        tensors = tuple(self.tensor(tensor) for tensor in self.tables(table, "Tensors"))
        operators = tuple(self.operator(op, codes, len(tensors)) for op in self.tables(table, "Operators"))
        inputs, outputs = (self.indices(table, field, 0, len(tensors)) for field in ("Inputs", "Outputs"))
        _require(len(set(inputs)) == len(inputs), "an input is listed twice")
        return Subgraph(tensors, operators, inputs, outputs)

    def indices(self, table: Any, field: str, lowest: int, count: int) -> tuple[int, ...]:
        indices = _vector(table, field, np.int32)
        _require(bool(((indices >= lowest) & (indices < count)).all()), "it names a tensor that does not exist")
        return tuple(indices.tolist())

    def operator(self, table: Any, codes: list[str], tensor_count: int) -> Operator:
        _require(table.OpcodeIndex() < len(codes), "an operator's code does not exist")
        name, options_type, options = codes[table.OpcodeIndex()], _OPTIONS.get(table.BuiltinOptionsType(), "NONE"), {}
        if options_type != "NONE" and (raw := table.BuiltinOptions()):
            typed = getattr(tflite, options_type)()
            typed.Init(raw.Bytes, raw.Pos)
            options = {field: read(typed) for field, read in _accessors(options_type).items()}
            if options_type == "FullyConnectedOptions" and raw.Offset(_QUANT_SPEC_SLOT):
                name += " with a quant_spec"
        inputs, outputs = (
            self.indices(table, "Inputs", -1, tensor_count),
            self.indices(table, "Outputs", 0, tensor_count),
        )
        return Operator(name, inputs, outputs, options_type, options)

    def tensor(self, table: Any) -> Tensor:
        name, kind = _text(table.Name()), self.tensor_type(table)
        self.limits.check("rank", table.ShapeLength(), f"the rank of tensor {name!r}")
        shape = tuple(_vector(table, "Shape", np.int32).tolist())
        _require(min(shape, default=0) >= 0, f"tensor {name!r} has the shape {list(shape)}")
        signature = _vector(table, "ShapeSignature", np.int32)[: len(shape)]
        data = None
        if kind in PLAIN_TYPES:
            self.limits.check_tensor(f"tensor {name!r}", shape, np.dtype(kind).itemsize)
            data = self.data(table.Buffer(), name, shape, np.dtype(kind))
        dynamic_axes = frozenset(np.flatnonzero(signature == -1).tolist())
        return Tensor(name, shape, dynamic_axes, kind, self.quantization(table.Quantization(), name, shape), data)

    def tensor_type(self, table: Any) -> str:
        details = table.Quantization().DetailsType() if table.Quantization() else 0
        external = table._tab.GetSlot(_EXTERNAL_BUFFER_SLOT, 0, Uint32Flags)
        words = [
            "externally stored" if external else "",
            "variable" if table.IsVariable() else "",
            "sparse" if table.Sparsity() else "",
            _QUANTIZATION_DETAILS.get(details, "specially quantized") if details else "",
            _TYPES.get(table.Type(), f"type {table.Type()}").lower(),
        ]
        return " ".join(filter(None, words))

    def data(self, index: int, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
        if index == 0:
            return None
        _require(index < self.root.BuffersLength(), f"the buffer of tensor {name!r} does not exist")
        buffer = self.root.Buffers(index)
        if buffer.Offset() > 1:  # stored after the FlatBuffer
            raw = np.frombuffer(self.content, np.uint8, buffer.Size(), buffer.Offset())
        else:
            raw = _vector(buffer, "Data", np.uint8)
        if not raw.size:
            return None
        needed = math.prod(shape) * dtype.itemsize
        _require(raw.size >= needed, f"tensor {name!r} needs {needed:,} bytes and has {raw.size:,}")
        return raw[:needed].view(dtype).reshape(shape)

    def quantization(self, table: Any, name: str, shape: tuple[int, ...]) -> Quantization | None:
        if not table or not table.ScaleLength():
            return None
        scales, zero_points = table.ScaleAsNumpy(), _vector(table, "ZeroPoint", np.int64)
        _require(zero_points.size in (1, scales.size), f"tensor {name!r} has unequal numbers of scales and zero points")
        # Some converters leave a filter's axis on its rank-1 bias.
        axis = table.QuantizedDimension() if scales.size > 1 and len(shape) > 1 else 0
        fits = scales.size == 1 or (0 <= axis < len(shape) and shape[axis] == scales.size)
        _require(fits, f"tensor {name!r} has {scales.size} scales on axis {axis} of {list(shape)}")
        return Quantization(scales, np.broadcast_to(zero_points, scales.shape), axis)

    def signature(self, table: Any, subgraphs: tuple[Subgraph, ...]) -> Signature:
        index = table.SubgraphIndex()
        _require(index < len(subgraphs), "a signature's subgraph does not exist")
        inputs = {_text(entry.Name()): entry.TensorIndex() for entry in self.tables(table, "Inputs")}
        _require(set(inputs.values()) <= set(subgraphs[index].inputs), "a signature names an input that does not exist")
        return Signature(index, inputs)
