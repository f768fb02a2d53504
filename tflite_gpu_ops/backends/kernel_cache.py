"""Compiled kernels on disk. A warm start compiles nothing, and does not even import Triton."""

import contextlib
import functools
import hashlib
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diskcache

_FORMAT = "kernels-2"
_MAX_BYTES = 2**30  # past this, the oldest entries go
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_locks: "weakref.WeakValueDictionary[str, threading.Lock]" = weakref.WeakValueDictionary()
_guard = threading.Lock()


def cache_folder() -> Path:
    if named := os.environ.get("TFLITE_GPU_OPS_CACHE"):
        return Path(named, _FORMAT)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tflite-gpu-ops", _FORMAT)


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """`description` must hold everything that the result depends on. A damaged entry is built again."""
    key = hashlib.sha256(description.encode()).hexdigest()
    with _guard:
        lock = _locks.setdefault(key, threading.Lock())
    with lock:  # layers of one shape wait for the first of them
        with _best_effort():
            stored = _store().get(key) or b""
            if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
                return stored[_CHECKSUM_BYTES:]
        content = build()
        with _best_effort():
            _store().set(key, hashlib.sha256(content).digest() + content)
        return content


@functools.cache
def fingerprint(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _BytesOnly(diskcache.Disk):
    """diskcache would unpickle an entry that is marked as a pickle. Here it is a miss."""

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> bytes | None:
        return value if isinstance(value, bytes) else None


def _store() -> diskcache.Cache:
    with _guard:
        return _opened(cache_folder())


@functools.lru_cache(1)
def _opened(folder: Path) -> diskcache.Cache:
    """All entries lie in the database, which SQLite keeps whole across processes and crashes."""
    return diskcache.Cache(folder, timeout=5, disk=_BytesOnly, size_limit=_MAX_BYTES, disk_min_file_size=_MAX_BYTES)


@contextlib.contextmanager
def _best_effort() -> Iterator[None]:
    """A read-only, full or busy disk only costs time, and a damaged database starts anew."""
    try:
        yield
    except (OSError, sqlite3.OperationalError, diskcache.Timeout):
        pass
    except sqlite3.DatabaseError:
        _opened.cache_clear()
        for file in cache_folder().glob(f"{diskcache.core.DBNAME}*"):
            with contextlib.suppress(OSError):
                file.unlink()
