"""Compiled kernels on disk. A warm start needs neither compiler, and does not even import them."""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

_FORMAT = "kernels-1"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_locks: dict[str, threading.Lock] = {}


def cache_folder() -> Path:
    if named := os.environ.get("TFLITE_GPU_OPS_CACHE"):
        return Path(named, _FORMAT)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tflite-gpu-ops", _FORMAT)


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """`description` must hold everything that the result depends on. A damaged entry is built again."""
    key = hashlib.sha256(description.encode()).hexdigest()
    path = cache_folder() / key
    with _locks.setdefault(key, threading.Lock()):  # layers of one shape wait for the first of them
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
                return stored[_CHECKSUM_BYTES:]
        content = build()
        with contextlib.suppress(OSError):  # a read-only or full disk only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(hashlib.sha256(content).digest() + content)
            os.replace(file.name, path)
        return content


@functools.cache
def fingerprint(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
