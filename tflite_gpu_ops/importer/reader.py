"""Reads the FlatBuffer once, so that damage shows here and nowhere later."""

import functools
import math
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import ModelError
from ..ir.packed import PackedArray
from ..limits import Limits
from .file import DTYPES, PACKED_BITS, Blocks, ModelFile, Operator, Quantization, Signature, Subgraph, Tensor
from .schema import model_generated as schema
from .sparse import described, stored_places


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


_TYPES = _names(schema.TensorType)
_QUANTIZATION_DETAILS = {1: "custom-quantized", 2: "blockwise-quantized", 3: "multi-axis-quantized"}
_OPERATORS = _names(schema.BuiltinOperator)
_OPTIONS = _names(schema.BuiltinOptions)
_MORE_OPTIONS = _names(schema.BuiltinOptions2)
HEAD_BYTES = 1024
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the model",
    b"<": "a web page; download the raw file instead",
}


def is_model(content: bytes) -> bool:
    return content[4:8] == b"TFL3"


def check_identifier(content: bytes) -> None:
    if not is_model(content):
        start = content[:HEAD_BYTES].lstrip(b"\xef\xbb\xbf\0 \t\r\n")
        unknown = f"something that starts with {content[:16]!r} and has no TFL3 identifier" if content else "empty"
        what = next((text for mark, text in _OTHER_FILES.items() if start.startswith(mark)), unknown)
        raise ModelError(f"not a .tflite file: it is {what}")


def read_model(content: bytes, limits: Limits) -> ModelFile:
    check_identifier(content)
    try:
        return _Reader(content, limits).model()
    except ModelError:
        raise
    except (struct.error, AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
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
    methods = vars(getattr(schema, options_type))
    return {name: f for name, f in methods.items() if hasattr(f, "__code__") and f.__code__.co_argcount == 1}


def _with_details(tensor: Tensor, table: Any, tensors: list[Tensor]) -> Tensor:
    """Details that cannot be read become part of the type, so that operators refuse it by name."""
    details = table.DetailsType() if table else schema.QuantizationDetails.NONE
    if details == schema.QuantizationDetails.NONE:
        return tensor
    is_stored = tensor.stored is not None and tensor.type in ("int8", *PACKED_BITS) and tensor.shape
    if details == schema.QuantizationDetails.BlockwiseQuantization and is_stored:
        blockwise = schema.BlockwiseQuantization()
        blockwise.Init(table.Details().Bytes, table.Details().Pos)
        if blocks := _blocks(tensor, blockwise, tensors):
            return replace(tensor, quantization=None, blocks=blocks)
    return replace(tensor, type=f"{_QUANTIZATION_DETAILS.get(details, 'specially quantized')} {tensor.type}")


def _blocks(tensor: Tensor, table: Any, tensors: list[Tensor]) -> Blocks | None:
    """None unless blocks lie along the last axis. LiteRT reads zero points only beside a block shape."""
    shape = _vector(table, "BlockShape", np.int32).tolist()
    *others, size = shape or [table.BlockSize()]
    if any(other != 1 for other in others) or (table.ZeroPoints() >= 0 and not shape):
        return None
    _require(size > 0 and tensor.shape[-1] % size == 0, f"blocks of {size} do not fit tensor {tensor.name!r}")

    def factors(index: int, what: str, types: tuple[str, ...]) -> np.ndarray:
        _require(0 <= index < len(tensors), f"the {what} of tensor {tensor.name!r} do not exist")
        data, count = tensors[index].data, math.prod(tensor.shape) // size
        if data is None or tensors[index].type not in types or data.size != count:
            raise ModelError(f"tensor {tensor.name!r} needs {count:,} constant {what} of {' or '.join(types)}")
        return data.ravel()

    scales = factors(table.Scales(), "scales", ("float16", "float32"))
    if table.ZeroPoints() < 0:
        return Blocks(size, scales, None, bool(shape))
    return Blocks(size, scales, factors(table.ZeroPoints(), "zero points", ("int8", "int16", "int32")), True)


class _Reader:
    def __init__(self, content: bytes, limits: Limits) -> None:
        self.content, self.limits = content, limits
        self.root = schema.Model.GetRootAs(content)
        self.packed: dict[tuple, PackedArray] = {}  # signatures name the same buffers
        self.operator_count = self.entry_count = self.made_bytes = 0

    def model(self) -> ModelFile:
        if self.root.Version() != 3:
            raise ModelError(f"the file has schema version {self.root.Version()}; only version 3 is supported")
        codes = [(self.operator_name(code), code.Version()) for code in self.tables(self.root, "OperatorCodes")]
        subgraphs = tuple(self.subgraph(table, codes) for table in self.tables(self.root, "Subgraphs"))
        _require(len(subgraphs) > 0, "it has no subgraph")
        signatures = self.tables(self.root, "SignatureDefs")
        return ModelFile(subgraphs, {_text(s.SignatureKey()): self.signature(s, subgraphs) for s in signatures})

    def tables(self, parent: Any, field: str) -> list[Any]:
        count = getattr(parent, f"{field}Length")()
        self.count_entries(count, field)
        return [getattr(parent, field)(index) for index in range(count)]

    def count_entries(self, count: int, field: str) -> None:
        """Each takes four bytes. Counting them all stops a file that lists the same ones over and over."""
        self.entry_count += count
        _require(self.entry_count <= len(self.content), f"it claims {count:,} {field}")

    def operator_name(self, code: Any) -> str:
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())  # a file may set only one of them
        if number == schema.BuiltinOperator.CUSTOM:
            return f"custom operator {_text(code.CustomCode())!r}"
        return _OPERATORS.get(number, f"builtin operator {number}")

    def subgraph(self, table: Any, codes: list[tuple[str, int]]) -> Subgraph:
        self.operator_count += table.OperatorsLength()
        self.limits.check("operators", self.operator_count, "the number of operators")
        tables = self.tables(table, "Tensors")
        bare = list(map(self.tensor, tables))
        tensors = tuple(
            _with_details(tensor, each.Quantization(), bare) for tensor, each in zip(bare, tables, strict=True)
        )
        operators = tuple(self.operator(op, codes, len(tensors)) for op in self.tables(table, "Operators"))
        inputs, outputs = (self.indices(table, field, 0, len(tensors)) for field in ("Inputs", "Outputs"))
        _require(len(set(inputs)) == len(inputs), "an input is listed twice")
        self.check_sizes(tensors, operators)
        return Subgraph(tensors, operators, inputs, outputs)

    def check_sizes(self, tensors: tuple[Tensor, ...], operators: tuple[Operator, ...]) -> None:
        """The file's size bounds what it stores, and dequantized weights are checked only if they are unpacked."""
        weights = {index for operator in operators if operator.name == "DEQUANTIZE" for index in operator.outputs}
        for index, tensor in enumerate(tensors):
            is_bounded = tensor.stored is not None or index in weights
            if tensor.type in DTYPES and (tensor.is_variable or not is_bounded):
                self.limits.check_tensor(f"tensor {tensor.name!r}", tensor.shape, tensor.dtype.itemsize)

    def indices(self, table: Any, field: str, lowest: int, count: int) -> tuple[int, ...]:
        indices = _vector(table, field, np.int32)
        self.count_entries(len(indices), field)
        _require(bool(((indices >= lowest) & (indices < count)).all()), "it names a tensor that does not exist")
        return tuple(indices.tolist())

    def operator(self, table: Any, codes: list[tuple[str, int]], tensor_count: int) -> Operator:
        _require(table.OpcodeIndex() < len(codes), "an operator's code does not exist")
        name, version = codes[table.OpcodeIndex()]
        options = {}
        options_type, raw = _OPTIONS.get(table.BuiltinOptionsType(), "NONE"), table.BuiltinOptions()
        if options_type == "NONE":
            options_type, raw = _MORE_OPTIONS.get(table.BuiltinOptions2Type(), "NONE"), table.BuiltinOptions2()
        if options_type != "NONE" and raw:
            typed = getattr(schema, options_type)()
            typed.Init(raw.Bytes, raw.Pos)
            options = {field: read(typed) for field, read in _accessors(options_type).items()}
            if options_type == "FullyConnectedOptions" and not typed.QuantSpecIsNone():
                name += " with a quant_spec"
        inputs, outputs, intermediates = (
            self.indices(table, field, lowest, tensor_count)
            for field, lowest in (("Inputs", -1), ("Outputs", 0), ("Intermediates", 0))
        )
        custom = self.stored_bytes(
            table, "CustomOptions", table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize()
        )
        self.count_made(custom.size)
        return Operator(name, inputs, outputs, options_type, options, custom.tobytes(), intermediates, version)

    def tensor(self, table: Any) -> Tensor:
        name, kind = _text(table.Name()), self.tensor_type(table)
        self.limits.check("rank", table.ShapeLength(), f"the rank of tensor {name!r}")
        shape = tuple(_vector(table, "Shape", np.int32).tolist())
        _require(min(shape, default=0) >= 0, f"tensor {name!r} has the shape {list(shape)}")
        signature = _vector(table, "ShapeSignature", np.int32)[: len(shape)]
        data = self.data(table, name, shape, kind) if kind in DTYPES else None
        dynamic_axes = frozenset(np.flatnonzero(signature == -1).tolist())
        quantization = self.quantization(table.Quantization(), name, shape)
        sparsity = described(table.Sparsity()) if data is not None and table.Sparsity() else {}
        return Tensor(name, shape, dynamic_axes, kind, quantization, data, table.IsVariable(), sparsity)

    def tensor_type(self, table: Any) -> str:
        kind = _TYPES.get(table.Type(), f"type {table.Type()}").lower()
        return f"externally stored {kind}" if table.ExternalBuffer() else kind

    def data(self, table: Any, name: str, shape: tuple[int, ...], kind: str) -> np.ndarray | PackedArray | None:
        raw, sparsity, dtype = self.buffer(table, name), table.Sparsity(), DTYPES[kind]
        if table.Buffer() == 0 or not (raw.size or sparsity):
            return None
        if sparsity or 0 in shape:
            self.limits.check_tensor(f"tensor {name!r}", shape, dtype.itemsize)
        if sparsity or kind == "bool":
            self.count_made(math.prod(shape) * dtype.itemsize)
        places = stored_places(sparsity, shape) if sparsity else None
        count, bits = math.prod(shape) if places is None else len(places), PACKED_BITS.get(kind, 8 * dtype.itemsize)
        needed = -(-count * bits // 8)
        _require(raw.size >= needed, f"tensor {name!r} needs {needed:,} bytes and has {raw.size:,}")
        values = raw[:needed] != 0 if kind == "bool" else raw[:needed].view(dtype)
        if places is None and bits < 8:
            return self.packed.setdefault((table.Buffer(), bits, shape), PackedArray(values, bits, shape, dtype))
        if places is None:
            return values.reshape(shape)
        dense = np.zeros(shape, dtype)
        dense.flat[places] = PackedArray(values, bits, (count,), dtype).array
        return dense

    def buffer(self, table: Any, name: str) -> np.ndarray:
        if table.Buffer() == 0:
            return np.zeros(0, np.uint8)
        _require(table.Buffer() < self.root.BuffersLength(), f"the buffer of tensor {name!r} does not exist")
        buffer = self.root.Buffers(table.Buffer())
        return self.stored_bytes(buffer, "Data", buffer.Offset(), buffer.Size())

    def stored_bytes(self, table: Any, field: str, offset: int, size: int) -> np.ndarray:
        """With an offset they come after the FlatBuffer."""
        return np.frombuffer(self.content, np.uint8, size, offset) if offset > 1 else _vector(table, field, np.uint8)

    def count_made(self, size: int) -> None:
        self.made_bytes += size
        self.limits.check("total_bytes", self.made_bytes, "the size of the unpacked constants")

    def quantization(self, table: Any, name: str, shape: tuple[int, ...]) -> Quantization | None:
        if not table or not table.ScaleLength():
            return None
        scales, zero_points = table.ScaleAsNumpy(), _vector(table, "ZeroPoint", np.int64)
        _require(zero_points.size in (1, scales.size), f"tensor {name!r} has unequal numbers of scales and zero points")
        # Some converters leave a filter's axis on its rank-1 bias.
        axis = table.QuantizedDimension() if scales.size > 1 and len(shape) > 1 else 0
        fits = scales.size == 1 or (0 <= axis < len(shape) and shape[axis] == scales.size)
        _require(fits, f"tensor {name!r} has {scales.size} scales on axis {axis} of {list(shape)}")
        return Quantization(scales, np.broadcast_to(zero_points, scales.shape), axis, table.QuantizedDimension())

    def signature(self, table: Any, subgraphs: tuple[Subgraph, ...]) -> Signature:
        index = table.SubgraphIndex()
        _require(index < len(subgraphs), "a signature's subgraph does not exist")
        inputs, outputs = (
            {_text(entry.Name()): entry.TensorIndex() for entry in self.tables(table, side)}
            for side in ("Inputs", "Outputs")
        )
        _require(set(inputs.values()) <= set(subgraphs[index].inputs), "a signature names an input that does not exist")
        count = len(subgraphs[index].tensors)
        _require(max(outputs.values(), default=-1) < count, "a signature names an output that does not exist")
        return Signature(index, inputs, outputs)
