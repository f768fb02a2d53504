"""Writes new values for a .tflite file's constants, and leaves every other byte as it is."""

import bisect
import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np

from ..errors import ModelError
from ..importer import read_model
from ..importer.file import PACKED_BITS, Tensor
from ..importer.schema import model_generated as schema
from ..limits import Limits

# Fields, by their numbers in the schema's tables.
_TENSOR_BUFFER = 2
_BUFFER_DATA, _BUFFER_OFFSET = 0, 1
_LARGE_OPTIONS_OFFSET = 9
_MODEL_BUFFERS, _MODEL_FIELDS = 4, 10
_ALIGNMENT = 64


def with_constants(content: bytes, subgraph: int, values: Mapping[int, np.ndarray], limits: Limits) -> bytes:
    """The file with these stored values for dense tensors of a subgraph, by their indices.

    Values are written over the old ones. A tensor that shares those with anything else gets a buffer of its own.
    """
    tensors = read_model(content, limits).subgraphs[subgraph].tensors
    root, result = schema.Model.GetRootAs(content), bytearray(content)
    tables = root.Subgraphs(subgraph)
    starts, ends = map(sorted, zip(*_stored_spans(root), strict=True)) if values else ([], [])
    added: list[bytes] = []
    for index, array in values.items():
        if np.array_equal(array, np.asarray(tensors[index].data)):
            continue
        table, data = tables.Tensors(index), _packed(array, tensors[index])
        start, _ = _span(root.Buffers(table.Buffer()))
        readers = bisect.bisect_left(starts, start + len(data)) - bisect.bisect_right(ends, start)
        if readers == 1:
            result[start : start + len(data)] = data
        else:
            struct.pack_into("<I", result, _place(table, _TENSOR_BUFFER), root.BuffersLength() + len(added))
            added.append(data)
    return _with_buffers(result, added) if added else bytes(result)


def _packed(array: np.ndarray, tensor: Tensor) -> bytes:
    if tensor.type not in PACKED_BITS:
        return array.astype(tensor.dtype).tobytes()
    bits = np.unpackbits(array.astype(np.uint8).reshape(-1, 1), 1, PACKED_BITS[tensor.type], "little")
    return np.packbits(bits, bitorder="little").tobytes()


def _tables(parent: Any, field: str) -> list[Any]:
    return [getattr(parent, field)(index) for index in range(getattr(parent, f"{field}Length")())]


def _place(table: Any, field: int) -> int:
    """Where in the file a field is, or 0 if the table lacks it."""
    offset = table._tab.Offset(4 + 2 * field)
    return offset and table._tab.Pos + offset


def _span(buffer: Any) -> tuple[int, int]:
    """With an offset, the bytes come after the FlatBuffer."""
    if buffer.Offset() > 1:
        return buffer.Offset(), buffer.Offset() + buffer.Size()
    place = _place(buffer, _BUFFER_DATA)
    start = place and buffer._tab.Indirect(place) + 4
    return start, start + buffer.DataLength()


def _stored_spans(root: Any) -> list[tuple[int, int]]:
    """One for each tensor or piece of metadata that has bytes. Two buffers may also name the same ones."""
    tensors = (tensor for subgraph in _tables(root, "Subgraphs") for tensor in _tables(subgraph, "Tensors"))
    numbers = [x.Buffer() for x in itertools.chain(tensors, _tables(root, "Metadata"))]
    numbers += _tables(root, "MetadataBuffer")
    spans = (_span(root.Buffers(number)) for number in numbers if 0 < number < root.BuffersLength())
    return [(start, end) for start, end in spans if start < end]


def _with_buffers(content: bytearray, added: Sequence[bytes]) -> bytes:
    """A FlatBuffer's offsets all point forwards, so a new root in front of the file can take over its tables."""
    root = schema.Model.GetRootAs(content)
    vtable = root._tab.Pos - struct.unpack_from("<i", content, root._tab.Pos)[0]
    fields = [n for n in range(1, struct.unpack_from("<H", content, vtable)[0] // 2 - 2) if _place(root, n)]
    if max(fields) >= _MODEL_FIELDS:
        raise ModelError("the file has shared buffers and fields of a newer schema, so it cannot be rewritten")
    builder = flatbuffers.Builder()
    # The builder counts back from its end, where the old file will begin. So those tables have negative offsets.
    buffers = [-table._tab.Pos for table in _tables(root, "Buffers")]
    for data in added:
        builder.Prep(_ALIGNMENT, len(data))
        vector = builder.CreateByteVector(data)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, vector)
        buffers.append(schema.BufferEnd(builder))
    schema.ModelStartBuffersVector(builder, len(buffers))
    for offset in reversed(buffers):
        builder.PrependUOffsetTRelative(offset)
    offsets = {n: -root._tab.Indirect(_place(root, n)) for n in fields} | {_MODEL_BUFFERS: builder.EndVector()}
    schema.ModelStart(builder)
    schema.ModelAddVersion(builder, root.Version())
    for field, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(field, offset, 0)
    builder.Finish(schema.ModelEnd(builder), b"TFL3")
    head = bytes(builder.Output())
    _move_absolute_offsets(root, content, len(head))
    return head + content


def _move_absolute_offsets(root: Any, content: bytearray, distance: int) -> None:
    operators = (operator for subgraph in _tables(root, "Subgraphs") for operator in _tables(subgraph, "Operators"))
    places = {_place(x, _BUFFER_OFFSET) for x in _tables(root, "Buffers") if x.Offset() > 1}
    places |= {_place(x, _LARGE_OPTIONS_OFFSET) for x in operators if x.LargeCustomOptionsOffset() > 1}
    for place in places:
        struct.pack_into("<Q", content, place, struct.unpack_from("<Q", content, place)[0] + distance)
