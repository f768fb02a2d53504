"""What commands write: whole files, and tables."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path


def check_destination(path: Path | None, sources: Iterable[Path | None]) -> None:
    """Before the work, so that none is lost."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")
    if any(source and source.resolve() == path.resolve() for source in sources):
        raise ValueError(f"{path} is also an input; name another file to write")


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` only if the block ends well."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        yield Path(folder, path.name)
        os.replace(Path(folder, path.name), path)


def printable(text: object) -> str:
    """Names come from other people's files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A title that starts with ">" has its column set to the right."""
    cells = [[title.removeprefix(">") for title in header], *([*map(printable, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [f"{'>' if title.startswith('>') else '<'}{width}" for title, width in zip(header, widths, strict=True)]
    for row in cells:
        print("  ".join(map(format, row, forms)).rstrip())
