"""Writes a file whole or not at all, and never over what its writer reads."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def check_destination(path: Path | None, suffixes: Sequence[str], sources: Iterable[Path | None]) -> None:
    """Refuses a path before the work is done, so that none is lost. A name with no extension promises no format."""
    if path is None:
        return
    check_not_read(path, sources)
    target = Path(os.path.realpath(path))
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if target.is_symlink():
        raise ValueError(f"cannot write {path}: it is a link that leads back to itself")
    if path.suffix and path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {path}: this command writes {' or '.join(suffixes)}, not {path.suffix}")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"cannot write {path}: it is read-only")
    if _is_stream(path):
        return
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: its folder does not exist")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise ValueError(f"cannot write {path}: its folder is read-only")


def check_not_read(path: Path, sources: Iterable[Path | None]) -> None:
    """Compares files and not their names, since links and letter case give one file several."""
    if path.exists() and any(source and os.path.exists(source) and path.samefile(source) for source in sources):
        raise ValueError(f"{path} is also an input; name another file to write")


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Gives a file whose bytes reach `path`, or the target of that link, only if the block ends well."""
    try:
        with _sent(path) if _is_stream(path) else _swapped_in(Path(os.path.realpath(path))) as file:
            yield file
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which must be written to and not replaced."""
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def _sent(path: Path) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with path.open("wb") as stream:
            shutil.copyfileobj(file, stream)


@contextlib.contextmanager
def _swapped_in(target: Path) -> Iterator[BinaryIO]:
    # The folder is private, so nobody reads the new file before it has the permissions of the old one.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as folder:
        partial = Path(folder, target.name)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            _copy_permissions(target, partial)
        os.replace(partial, target)


def _copy_permissions(old: Path, new: Path) -> None:
    before = old.stat()
    if hasattr(os, "chown"):
        for owner, group in (-1, before.st_gid), (before.st_uid, -1):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(new, owner, group)
    shutil.copystat(old, new)  # with its access control list
    os.utime(new)
    if new.stat().st_gid != before.st_gid:  # what the old group could do is not for another
        new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)
