"""The arrays of an .npz file, read in parts so that memory does not grow with them."""

import math
import os
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

_DAMAGE = EOFError, ValueError, zipfile.BadZipFile, zlib.error


class ArrayStream:
    def __init__(self, path: Path, member: str) -> None:
        self._path, self._member = path, member
        self._files: dict[int, IO[bytes]] = {}  # by process, since forked ones would share a position
        file, npy = self._file(), np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._is_transposed, self.dtype = read_header(file)
        self._start = file.tell()

    def __str__(self) -> str:
        return f"{self._path}: the array {self._member.removesuffix('.npy')!r}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_files": {}}

    def rows(self, samples: range) -> np.ndarray:
        if self._is_transposed or self.dtype.hasobject:
            raise ValueError(f"{self} must hold plain values in C order; save np.ascontiguousarray of it")
        file, row_bytes = self._file(), math.prod(self.shape[1:]) * self.dtype.itemsize
        try:
            file.seek(self._start + samples.start * row_bytes)
            content = bytearray(file.read(len(samples) * row_bytes))
            return np.frombuffer(content, self.dtype).reshape(len(samples), *self.shape[1:])
        except _DAMAGE:
            raise ValueError(f"{self} is damaged") from None

    def _file(self) -> IO[bytes]:
        if os.getpid() not in self._files:
            with zipfile.ZipFile(self._path) as archive:
                self._files[os.getpid()] = archive.open(self._member)
        return self._files[os.getpid()]


def array_streams(path: Path) -> dict[str, ArrayStream]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy"): ArrayStream(path, name) for name in archive.namelist()}
    except _DAMAGE:
        raise ValueError(f"{path} is neither a folder nor a whole .npz file") from None
