"""A file's TFLITE_METADATA, and the text files in the zip that is appended to it."""

import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import ModelError
from .schema import metadata_generated as schema
from .schema import model_generated

_MAX_TEXT_BYTES = 2**24
_LABEL_FILES = schema.AssociatedFileType.TENSOR_AXIS_LABELS, schema.AssociatedFileType.TENSOR_VALUE_LABELS
_BAD_OFFSET = struct.error, AttributeError, LookupError, OverflowError, TypeError, ValueError
_BAD_ZIP = zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError


@dataclass(frozen=True)
class TensorMetadata:
    """What the metadata says of one input or output. The model takes (pixel - mean) / std, for pixels up to 255."""

    name: str
    mean: list[float] | None
    std: list[float] | None
    labels: list[str] | None = field(repr=False)  # the lines of its first file of labels
    holds_classes: bool  # the labels name its values, as a detector's do, and not the places along an axis
    sample_rate: int = 0  # of sound, in Hz; this and `channels` are 0 where they are not stated
    channels: int = 0


@dataclass(frozen=True)
class Metadata:
    """A file's TFLITE_METADATA. `labels`, `mean` and `std` are those of the first tensor that has them, or None."""

    name: str
    description: str
    inputs: tuple[TensorMetadata, ...]  # in the order of the model's; empty if it describes none
    outputs: tuple[TensorMetadata, ...]

    @property
    def labels(self) -> list[str] | None:
        return next((tensor.labels for tensor in self.outputs if tensor.labels), None)

    @property
    def mean(self) -> list[float] | None:
        return next((tensor.mean for tensor in self.inputs if tensor.mean), None)

    @property
    def std(self) -> list[float] | None:
        return next((tensor.std for tensor in self.inputs if tensor.std), None)

    def of_outputs(self, positions: Sequence[int | None]) -> "Metadata":
        """For a model whose outputs are these of the file's. None stands for a tensor that is not described."""
        described, blank = dict(enumerate(self.outputs)), TensorMetadata("", None, None, None, False)
        return replace(self, outputs=tuple(blank if n is None else described.get(n, blank) for n in positions))


class AppendedTexts:
    """The zip after the FlatBuffer, if there is one. It unpacks a bounded number of bytes in all."""

    def __init__(self, content: bytes) -> None:
        self._bytes_left = _MAX_TEXT_BYTES
        try:
            self._archive: zipfile.ZipFile | None = zipfile.ZipFile(io.BytesIO(content))
        except _BAD_ZIP:
            self._archive = None
        self.names = self._archive.namelist() if self._archive else []

    def read(self, name: str) -> str:
        assert self._archive is not None
        try:
            with self._archive.open(name) as member:
                content = member.read(self._bytes_left + 1)
        except _BAD_ZIP as error:
            raise ModelError(f"the file {name!r} inside the model is damaged") from error
        if len(content) > self._bytes_left:
            self._bytes_left = 0
            raise ModelError(f"the labels inside the model are past the limit of {_MAX_TEXT_BYTES:,} bytes")
        self._bytes_left -= len(content)
        return content.decode("utf-8-sig", errors="replace")


def read_metadata(content: bytes) -> Metadata | None:
    """The metadata of a file that `read_model` accepts. Damage here does not keep a model from loading."""
    try:
        model = model_generated.Model.GetRootAs(content)
        entry = next((x for x in _tables(model, "Metadata") if x.Name() == b"TFLITE_METADATA"), None)
        if entry is None:
            return None
        return _metadata(_buffer(model, entry.Buffer(), content), model.Subgraphs(0), AppendedTexts(content))
    except ModelError:
        raise
    except _BAD_OFFSET as error:
        raise ModelError("the model's TFLITE_METADATA is damaged") from error


def _buffer(model: Any, index: int, content: bytes) -> bytes:
    if index >= model.BuffersLength():
        raise IndexError(index)
    buffer = model.Buffers(index)
    if buffer.Offset() > 1:  # after the FlatBuffer
        return content[buffer.Offset() : buffer.Offset() + buffer.Size()]
    return buffer.DataAsNumpy().tobytes()


def _metadata(stored: bytes, subgraph: Any, texts: AppendedTexts) -> Metadata:
    if not schema.ModelMetadata.ModelMetadataBufferHasIdentifier(stored, 0):
        raise ValueError("it has no M001 identifier")
    root = schema.ModelMetadata.GetRootAs(stored)
    described = next(_tables(root, "SubgraphMetadata"), None)

    def side(name: str) -> tuple[TensorMetadata, ...]:
        count = getattr(described, f"{name}TensorMetadataLength")() if described else 0
        if count not in (0, getattr(subgraph, f"{name}sLength")()):
            raise ModelError(f"the model's TFLITE_METADATA describes another number of {name.lower()}s than it has")
        return tuple(_tensor(table, texts) for table in _tables(described, f"{name}TensorMetadata")) if count else ()

    return Metadata(_text(root.Name()), _text(root.Description()), side("Input"), side("Output"))


def _tensor(table: Any, texts: AppendedTexts) -> TensorMetadata:
    mean = std = None
    for unit in _tables(table, "ProcessUnits"):
        if unit.OptionsType() == schema.ProcessUnitOptions.NormalizationOptions:
            options = schema.NormalizationOptions()
            options.Init(unit.Options().Bytes, unit.Options().Pos)
            mean = options.MeanAsNumpy().tolist() if options.MeanLength() else [0.0]
            std = options.StdAsNumpy().tolist() if options.StdLength() else [1.0]
            break
    # Later files of labels are translations of the first.
    file = next((x for x in _tables(table, "AssociatedFiles") if x.Type() in _LABEL_FILES), None)
    labels = None
    if file and (name := _text(file.Name())) in texts.names:
        labels = [line.strip() for line in texts.read(name).rstrip().splitlines()]
    holds_classes = file is not None and file.Type() == schema.AssociatedFileType.TENSOR_VALUE_LABELS
    return TensorMetadata(_text(table.Name()), mean, std, labels, holds_classes, **_audio(table.Content()))


def _audio(content: Any) -> dict[str, Any]:
    if content is None or content.ContentPropertiesType() != schema.ContentProperties.AudioProperties:
        return {}
    audio = schema.AudioProperties()
    audio.Init(content.ContentProperties().Bytes, content.ContentProperties().Pos)
    return {"sample_rate": audio.SampleRate(), "channels": audio.Channels()}


def _tables(parent: Any, name: str) -> Iterator[Any]:
    return map(getattr(parent, name), range(getattr(parent, f"{name}Length")()))


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")
