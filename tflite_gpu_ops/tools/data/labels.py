"""Class names, from a file or from the zip that is appended to a model."""

import re
import zipfile
import zlib
from pathlib import Path

_NUMBERED = re.compile(r"(\d+)\s*[\s,;:]\s*(.+)")
_BACKGROUNDS = "background", "dummy", "???", "unlabeled"
_IMAGENET_WITH_BACKGROUND = 1001
_MAX_EMBEDDED_BYTES = 2**24


def read_labels(path: Path, classes: int, offset: int | None = None) -> list[str]:
    return _parsed(path.read_bytes(), str(path), classes, offset)


def embedded_labels(model: Path, classes: int, offset: int | None) -> list[str] | None:
    """The first text file that fits. Others may be vocabularies or translations."""
    try:
        with zipfile.ZipFile(model) as archive:
            members = (x for x in archive.infolist() if x.filename.lower().endswith((".txt", ".csv")))
            texts = {x.filename: archive.read(x) for x in members if x.file_size <= _MAX_EMBEDDED_BYTES}
    except (zipfile.BadZipFile, zlib.error):
        return None
    for name, content in texts.items():
        try:
            return _parsed(content, name, classes, offset)
        except ValueError:
            continue
    return None


def starts_with_background(labels: list[str] | None, classes: int) -> bool:
    return _is_background(labels[0]) if labels else classes == _IMAGENET_WITH_BACKGROUND


def _is_background(name: str) -> bool:
    return name.strip("_ ").lower() in _BACKGROUNDS


def _parsed(content: bytes, source: str, classes: int, offset: int | None) -> list[str]:
    """One name on each line, or lines such as "3 cat" and "3,cat", which may stand under a title or a header."""
    try:
        lines = [line.strip() for line in content.decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise ValueError(f"{source}: the labels are not UTF-8 text") from None
    names = [line for line in lines if line.strip(",;")]
    if numbered := _numbered(names):
        first, last = min(numbered), max(numbered)
        is_unbroken = len(numbered) == last - first + 1
        if not (is_unbroken and len(numbered) in (classes - (first == 0), classes, classes + 1)):
            if last >= classes:
                raise ValueError(f"{source} names class {last}, but the model's classes are 0 to {classes - 1}")
            return [numbered.get(n, f"class {n}" if n or not is_unbroken else "background") for n in range(classes)]
        names = [name for _, name in sorted(numbered.items())]
    if len(names) == classes + 1 and _is_background(names[0]):
        return names[1:]
    if len(names) == classes - 1 and offset == 0:
        return [*names, f"class {classes - 1}"]
    if len(names) == classes - 1 and (
        offset == 1 or (classes == _IMAGENET_WITH_BACKGROUND and not _is_background(names[0]))
    ):
        return ["background", *names]
    if len(names) == classes:
        return names
    hints = {1: "; is one line a title?", -1: "; if its first is a background class, pass --class-offset 1"}
    raise ValueError(
        f"{source} has {len(names)} labels, but the model has {classes} classes{hints.get(len(names) - classes, '')}"
    )


def _numbered(lines: list[str]) -> dict[int, str]:
    """Empty unless the numbers are indices. Names such as "20 km/h" only look numbered, and do not start at 0 or 1."""
    matches = [_NUMBERED.fullmatch(line) for line in lines]
    first = next((position for position, match in enumerate(matches[:3]) if match), len(matches))
    numbered = {int(match[1]): match[2].strip('"') for match in matches[first:] if match}
    return numbered if len(numbered) == len(lines) - first > 1 and min(numbered) <= 1 else {}
