"""Prints names and tables."""

from collections.abc import Iterable, Sequence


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
