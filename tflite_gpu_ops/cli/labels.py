"""Files of class names."""

import re
from pathlib import Path

_NUMBERED = re.compile(r"(\d+)\s*[\s,;:]\s*(.+)")


def read_labels(path: Path, classes: int) -> list[str]:
    """One name on each line, or lines such as "3 cat" and "3,cat", which may stand under a title or a header."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the labels are not UTF-8 text") from None
    names = [line for line in lines if line.strip(",;")]
    if numbered := _numbered(names):
        if max(numbered) >= classes:
            raise ValueError(f"{path} names class {max(numbered)}, but the model's classes are 0 to {classes - 1}")
        return [numbered.get(index, f"class {index}") for index in range(classes)]
    if len(names) == classes:
        return names
    hint = {1: "; is one line a title?", -1: "; does the model have a background class?"}.get(len(names) - classes, "")
    raise ValueError(f"{path} has {len(names)} labels, but the model has {classes} classes{hint}")


def _numbered(lines: list[str]) -> dict[int, str]:
    """Empty unless the numbers are indices. Names such as "20 km/h" only look numbered, and do not start at 0 or 1."""
    matches = [_NUMBERED.fullmatch(line) for line in lines]
    first = next((position for position, match in enumerate(matches[:3]) if match), len(matches))
    numbered = {int(match[1]): match[2].strip('"') for match in matches[first:] if match}
    return numbered if len(numbered) == len(lines) - first > 1 and min(numbered) <= 1 else {}
