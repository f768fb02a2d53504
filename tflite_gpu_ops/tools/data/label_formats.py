"""The forms in which people keep class names: lines, tables, and Python, JSON or YAML lists and mappings."""

import ast
import contextlib
import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml

Names = list[str] | dict[int, str]  # in their order, or by the numbers that the file gives them

_NUMBER = re.compile(r"\d{1,9}(?:\.0)?")
_MARKED = r"\s*(?:[,;:=|\t]|->|=>)\s*"
_SPACED = r"[.)]?\s+(?:-\s+)?"
_QUOTED_NUMBER = r"""["']?(?P<number>\d{1,9})["']?"""
_ATTACHED = (
    re.compile(r"[(\[#](?P<number>\d{1,9})[)\]:\s]++(?P<name>.+)"),
    re.compile(r"(?P<number>\d{1,9})[._)-](?P<name>\D.*)"),
    re.compile(r"(?P<name>.+)[(\[#](?P<number>\d{1,9})[)\]]?"),
)
_NAME_TITLES = re.compile(r"(?:(?:display|class|label|category)[ _]?)?name|label|class|category", re.IGNORECASE)
_INDEX_TITLES = re.compile(r"(?:(?:class|label|category)[ _]?)?(?:index|idx|id|number)", re.IGNORECASE)
_NAME_KEYS = "id2label", "names", "labels", "classes", "class_names", "label2id"
_PLACEHOLDERS = "n/a", "???", "unused", "unknown", "none", "-"
_MOST_TITLE_LINES = 2


class _Reading(NamedTuple):
    """One way to split each line into a number and a name. A line that does not split gives None."""

    pairs: list[tuple[int, str] | None]
    is_marked: bool  # by more than a space, which may as well be part of a name


def parse_names(text: str, classes: int) -> Names:
    """The names in a file's text. The number of classes tells indices from numbers that are part of a name."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) == classes and all(len(line) == 1 for line in lines):  # an alphabet may have brackets and commas
        return lines
    structure = _structure(text.strip())
    if structure is not None:
        return _from_structure(structure)
    lines = [line for line in lines if line.strip(",;")]
    if len(lines) == 1 < classes:
        return [cell for cell in _cells(lines[0], max(",;\t", key=lines[0].count)) if cell]
    return _from_lines(lines, classes)


def _structure(text: str) -> Any:
    """The list or mapping that the text spells, or None."""
    literal = re.sub(r"\A(?:#.*\n\s*)*(?:\w+\s*=\s*)?", "", text)
    if literal.startswith(("{", "[", "(")) and literal.endswith(("}", "]", ")")):
        for parse in json.loads, ast.literal_eval:
            with contextlib.suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                return parse(literal)
    is_list = all(line.startswith("- ") for line in text.splitlines() if line.strip())
    has_key = re.search(rf"^(?:{'|'.join(_NAME_KEYS)}):\s*+(?:[\[{{#]|- |(?<= )\d+:)", text, re.MULTILINE)
    if literal.startswith("{") or re.match(r"""\[\s*(?:["']|\n)""", literal) or is_list or has_key:
        try:
            # An alias repeats its anchor, so a short file could hold names without end.
            if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.BaseLoader)):
                raise ValueError("it has a YAML alias (*name); write the names out")
            return yaml.load(text, yaml.BaseLoader)  # which leaves "no" and "007" as text
        except (RecursionError, yaml.YAMLError):
            raise ValueError("it starts as a list or a mapping, but is not whole Python, JSON or YAML") from None
    return None


def _from_structure(structure: Any) -> Names:
    if isinstance(structure, dict):
        structure = next(
            (structure[key] for key in _NAME_KEYS if isinstance(structure.get(key), dict | list)), structure
        )
    if isinstance(structure, list | tuple):
        if all(isinstance(name, str | int | float) for name in structure):
            return [str(name) for name in structure]
    elif isinstance(structure, dict):
        # As in {0: "cat"}, or {"0": ["n02123045", "cat"]}, or {"cat": 0}.
        is_reversed = all(isinstance(key, str) and isinstance(value, int) for key, value in structure.items())
        for pairs in [structure.items()] * (not is_reversed) + [[(value, key) for key, value in structure.items()]]:
            if all(isinstance(number, int | str) and _NUMBER.fullmatch(str(number)) for number, _ in pairs):
                return _by_number([(int(float(number)), _joined(name)) for number, name in pairs])
    raise ValueError("it is neither a list of names, nor a mapping between names and class numbers")


def _joined(name: Any) -> str:
    parts = name if isinstance(name, list | tuple) else [name]
    if not all(isinstance(part, str | int | float) for part in parts):
        raise ValueError("its mapping holds something other than names")
    return " ".join(map(str, parts))


def _by_number(pairs: Sequence[tuple[int, str]]) -> dict[int, str]:
    for number, count in Counter(number for number, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it gives the number {number} to {count} names")
    return dict(pairs)


def _from_lines(lines: list[str], classes: int) -> Names:
    """Takes the reading whose numbers are most like class numbers. Without any, each line is a name."""
    readings = [reading for reading in _readings(lines) if _has_indices(reading, classes)]
    if not readings:
        lines = [_unquoted(line) for line in lines]
        return _by_attached_number(lines) or lines
    pairs = max(readings, key=lambda reading: _likeness(reading, classes)).pairs
    titles = next(position for position, pair in enumerate(pairs) if pair)
    for position, (line, pair) in enumerate(zip(lines, pairs, strict=True)):
        if pair is None and (position > titles or position >= _MOST_TITLE_LINES):
            raise ValueError(f"most lines have a class number, but not {line[:80]!r}")
    return _by_number([pair for pair in pairs if pair])


def _by_attached_number(lines: list[str]) -> dict[int, str] | None:
    """As in "cat (3)" or "3_cat". Such a number may be part of a name, so only a whole set out of order is an index."""
    for pattern in _ATTACHED:
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        pairs = [(int(match["number"]), match["name"].strip()) for match in matches]
        numbers = [number for number, _ in pairs]
        is_whole = sorted(numbers) in (list(range(len(lines))), list(range(1, len(lines) + 1)))
        # Folders named so are classes in the order of their text, with "10_j" before "2_b".
        is_listing = lines == sorted(lines) and all(line[0].isdecimal() for line in lines)
        is_named = len({name.casefold().removesuffix("s") for _, name in pairs}) == len(pairs)
        if is_whole and is_named and numbers != sorted(numbers) and not is_listing:
            return dict(pairs)
    return None


def _readings(lines: list[str]) -> Iterator[_Reading]:
    """Of equally good ones, the first is taken."""
    yield from _titled_columns(lines)
    for separator in _MARKED, _SPACED:
        leading = re.compile(rf"{_QUOTED_NUMBER}{separator}(?P<name>.+)")
        # The trailing form is matched backwards, which takes one try for each line.
        mirrored = re.compile(rf"[,;]*{_QUOTED_NUMBER}{separator.replace('->|=>', '>-|>=')}(?P<name>.+)")
        for pattern, step in (leading, 1), (mirrored, -1):
            matches = (pattern.fullmatch(line[::step]) for line in lines)
            pairs = [(int(x["number"][::step]), _unquoted(x["name"][::step])) if x else None for x in matches]
            yield _Reading(pairs, separator == _MARKED)


def _titled_columns(lines: list[str]) -> Iterator[_Reading]:
    """A table whose header says which column has the names, and which the numbers."""
    for start, header in enumerate(lines[:_MOST_TITLE_LINES]):
        delimiter = max(",;\t|", key=header.count)
        titles = _cells(header, delimiter)
        indices = [n for n, title in enumerate(titles) if _INDEX_TITLES.fullmatch(title)]
        names = [n for n, title in enumerate(titles) if _NAME_TITLES.fullmatch(title)]
        if not names or len(titles) < 2:
            continue
        rows = [_cells(line, delimiter) for line in lines[start + 1 :]]
        if any(len(row) != len(titles) for row in rows):
            continue
        name = max(names, key=lambda n: ("display" in titles[n].lower(), "name" in titles[n].lower()))
        for index in indices or [n for n in range(len(titles)) if n != name]:
            pairs = [(int(float(row[index])), row[name]) if _NUMBER.fullmatch(row[index]) else None for row in rows]
            yield _Reading([*[None] * (start + 1), *pairs], True)


def _has_indices(reading: _Reading, classes: int) -> bool:
    """Names such as "20 km/h", "7 people" and "Boeing 747" only look numbered."""
    pairs = [pair for pair in reading.pairs if pair]
    numbers = [number for number, _ in pairs]
    if len(pairs) < 2 or 2 * len(pairs) < len(reading.pairs):
        return False
    if reading.is_marked:
        return min(numbers) <= 1 or max(numbers) < classes
    words = Counter(name.casefold().removesuffix("s") for _, name in pairs if name.casefold() not in _PLACEHOLDERS)
    is_counted = 2 * sum(count for count in words.values() if count > 1) >= len(pairs)
    if is_counted or min(numbers) > 1:
        return False
    if len(reading.pairs) != classes:
        return True
    # With a line for each class, the lines are names unless the numbers are a whole set, or would move one.
    in_order = numbers == sorted(numbers)
    is_whole = sorted(numbers) == list(range(min(numbers), min(numbers) + classes))
    return is_whole or not (in_order or max(numbers) > classes or 4 * len(set(numbers)) <= 3 * len(numbers))


def _likeness(reading: _Reading, classes: int) -> tuple[bool, ...]:
    numbers = [pair[0] for pair in reading.pairs if pair]
    is_distinct = len(set(numbers)) == len(numbers)
    is_unbroken = is_distinct and max(numbers) - min(numbers) + 1 == len(numbers)
    return is_distinct, max(numbers) <= classes, is_unbroken, reading.is_marked, min(numbers) == 0


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [_unquoted(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise ValueError(f"it is no table: {error}") from None


def _unquoted(name: str) -> str:
    name = name.strip().rstrip(",;").rstrip() or name.strip()
    if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'":
        return name[1:-1].replace('""', '"')
    return name
