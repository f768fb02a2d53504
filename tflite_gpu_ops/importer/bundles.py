"""Finds a model's bytes: in a .tflite file, in a LiteRT-LM bundle (.litertlm) or in a MediaPipe one (.task)."""

import functools
import io
import lzma
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from flatbuffers import number_types
from flatbuffers.table import Table

from ..errors import ModelError
from ..limits import Limits
from .reader import HEAD_BYTES, check_identifier, is_model

_LITERT_LM = b"LITERTLM"
_ZIP = b"PK\x03\x04"
_MAIN_MODEL = "tf_lite_prefill_decode"
_MOST_HEADER_BYTES, _MOST_ENTRIES = 2**20, 256
_MODEL_SECTION, _STRING_VALUE = 3, 9  # in the enumerations of the LiteRT-LM header
_DAMAGE = zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, RuntimeError, TypeError, ValueError

Member = tuple[str, Callable[[], bytes]]


def read_content(path: str | os.PathLike, limits: Limits | None = None) -> bytes:
    """A model's bytes. A path may go on into a bundle, as in `hands.task/hand_detector.tflite`.

    A file that is no model is refused on its first few bytes, however long it is.
    """
    bundle = next((parent for parent in Path(path).parents if parent.is_file()), None)
    wanted = Path(path).relative_to(bundle).as_posix() if bundle else None
    with open(bundle or path, "rb") as file:
        head = file.read(HEAD_BYTES)
        if _is_bundle(head):
            seekable = file if file.seekable() else io.BytesIO(head + file.read())
            return _chosen(seekable, head, wanted, limits or Limits())
        if bundle:
            raise ModelError(f"{bundle} is neither a folder nor a bundle")
        check_identifier(head)
        # Joining the head to the rest holds the file twice, so only a pipe is read that way.
        return _read(file, 0, file.seek(0, os.SEEK_END)) if file.seekable() else head + file.read()


def unbundled(content: bytes, limits: Limits | None = None) -> bytes:
    """The main model of a bundle. Other bytes stay as they are."""
    head = content[:HEAD_BYTES]
    return _chosen(io.BytesIO(content), head, None, limits or Limits()) if _is_bundle(head) else content


def _is_bundle(head: bytes) -> bool:
    """Zeros in front of a zip align its members."""
    return not is_model(head) and (head.startswith(_LITERT_LM) or head.lstrip(b"\0").startswith(_ZIP))


def _chosen(file: IO[bytes], head: bytes, wanted: str | None, limits: Limits) -> bytes:
    is_litert_lm = head.startswith(_LITERT_LM)
    try:
        members = dict(_sections(file) if is_litert_lm else _zipped(file, limits, may_nest=True))
        return members[_choice(list(members), wanted)]()
    except ModelError:
        raise
    except _DAMAGE as error:
        kind = "LiteRT-LM" if is_litert_lm else "zip"
        raise ModelError(f"it is a {kind} bundle that is damaged or cut short") from error


def _choice(names: list[str], wanted: str | None) -> str:
    if not names:
        raise ModelError("not a .tflite file: it is a bundle that holds no model")
    if wanted is None and len(names) == 1:
        return names[0]
    for name in names:
        if name.lower() == (wanted or _MAIN_MODEL).lower():
            return name
    problem = "has several models" if wanted is None else f"has no model {wanted!r}"
    raise ModelError(f"the bundle {problem}; add a slash and one of these to its path: {', '.join(map(repr, names))}")


def _zipped(file: IO[bytes], limits: Limits, may_nest: bool) -> Iterator[Member]:
    """Members are told by their content, since those of a language model have no suffix."""
    archive = zipfile.ZipFile(file)
    unpacked = sum(info.file_size for info in archive.infolist() if info.compress_type != zipfile.ZIP_STORED)
    limits.check("total_bytes", unpacked, "the size of the bundle's compressed files")
    for info in archive.infolist():
        with archive.open(info) as member:
            head = member.read(HEAD_BYTES)
        if is_model(head):
            yield info.filename, functools.partial(_extracted, archive, info)
        elif may_nest and head.lstrip(b"\0").startswith(_ZIP) and info.filename.endswith(".task"):
            inner = _zipped(io.BytesIO(_extracted(archive, info)), limits, may_nest=False)
            yield from ((f"{info.filename}/{name}", read) for name, read in inner)


def _extracted(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    """Piece by piece, since `ZipFile.read` holds a large member twice."""
    with archive.open(info) as member:
        content = io.BytesIO()
        shutil.copyfileobj(member, content)
    return content.getvalue()


def _sections(file: IO[bytes]) -> Iterator[Member]:
    """The file starts with its mark, a version and the end of a FlatBuffer that lists its sections."""
    size = file.seek(0, os.SEEK_END)
    version, end = struct.unpack("<8xI12xQ", _read(file, 0, 32))
    if version != 1:
        raise ModelError(f"the bundle has LiteRT-LM's format {version}; only 1 is supported")
    if not 32 < end <= min(size, _MOST_HEADER_BYTES):
        raise ValueError("the header does not fit the file")
    header = _read(file, 32, end)
    names = set()
    for number, section in enumerate(_tables(_table(Table(header, *struct.unpack_from("<I", header)), 1), 0)):
        if _number(section, 3, number_types.Uint8Flags) != _MODEL_SECTION:
            continue
        start, stop = (_number(section, slot, number_types.Uint64Flags) for slot in (1, 2))
        if not start <= stop <= size:
            raise ValueError("a section does not fit the file")
        name = _model_type(section)
        name = name if name and name not in names else f"section_{number}"
        names.add(name)
        yield name, functools.partial(_read, file, start, stop)


def _read(file: IO[bytes], start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _model_type(section: Table) -> str | None:
    for item in _tables(section, 0):
        if _text(item, 0) == "model_type" and _number(item, 1, number_types.Uint8Flags) == _STRING_VALUE:
            return _text(_table(item, 2), 0)
    return None


def _field(table: Table, slot: int) -> int:
    """Its offset in the table, or 0 if it is absent."""
    return table.Offset(4 + 2 * slot)


def _number(table: Table, slot: int, kind: type) -> int:
    return table.GetSlot(4 + 2 * slot, 0, kind)


def _text(table: Table, slot: int) -> str:
    return table.String(table.Pos + _field(table, slot)).decode(errors="replace") if _field(table, slot) else ""


def _table(table: Table, slot: int) -> Table:
    if not _field(table, slot):
        raise ValueError("a table is missing")
    return Table(table.Bytes, table.Indirect(table.Pos + _field(table, slot)))


def _tables(table: Table, slot: int) -> list[Table]:
    if not (offset := _field(table, slot)):
        return []
    if (count := table.VectorLen(offset)) > _MOST_ENTRIES:
        raise ValueError("a list is too long")
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index)) for index in range(count)]
