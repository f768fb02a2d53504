"""Which of the model's classes a folder's name, or a number in the data, stands for."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .labels import is_background, starts_with_background

_WORDNET_ID = re.compile(r"n\d{8}")
_NO_CLASSES = "tmp", "temp", "__pycache__", "lost+found", "new folder", "untitled folder", "test", "val", "validation"


class Numbering(NamedTuple):
    classes: list[int]
    doubt: int = 0  # another offset that the data's numbers would allow, if any
    is_assumed: bool = False  # from the names' sorted order, which the user did not ask for


@dataclass(frozen=True)
class Classes:
    count: int
    labels: list[str] | None
    offset: int | None  # the user's

    def name(self, index: int) -> str:
        return self.labels[index] if self.labels else str(index)

    def of_folders(self, folders: Sequence[str], empty: Sequence[str] = ()) -> Numbering:
        """By label, else by number, else in sorted order. `empty` are other folders, which hold no sample."""
        named = self._by_label(folders)
        rest = [name for name in folders if name not in named]
        if not rest:
            return Numbering([named[name] for name in folders])
        if all(map(str.isdecimal, folders)):
            if self.offset is None and any(int(name) != index for name, index in named.items()):
                raise ValueError(
                    f"the folder {next(iter(named))!r} is a label and {rest[0]!r} is none; "
                    "if all are class numbers, pass --class-offset"
                )
            return self.of_numbers([int(name) for name in folders])
        strangers = [name for name in rest if not (name.isdecimal() and int(name) < self.count)]
        if named and not strangers and not any(map(str.isdecimal, named)):
            return Numbering([named[name] if name in named else int(name) for name in folders])
        if named or (self.labels and self.offset is None and not any(map(_WORDNET_ID.fullmatch, folders))):
            raise ValueError(self._unmatched(strangers or rest, may_sort=not named))
        return Numbering(self._in_sorted_order(folders, empty), is_assumed=self.offset is None)

    def of_numbers(self, numbers: Sequence[int]) -> Numbering:
        """They are the model's own, but for a whole set that leaves out its background."""
        low, high, offset, doubt = min(numbers), max(numbers), self.offset, 0
        if offset is None and (low, high) == (1, self.count):
            raise ValueError(
                f"the data has classes 1 to {high}, but the model 0 to {high - 1}; if 1 is its first class, pass "
                f"--class-offset -1, and if {high} stands for 0, number that anew"
            )
        if offset is None and self._has_background and high < self.count - 1:
            if low == 0 and len(set(numbers)) < self.count - 1:
                raise ValueError(
                    "the data has a class 0, which may be the model's background or its first real class; "
                    "pass --class-offset 0 or 1"
                )
            if low > 0:
                warnings.warn(
                    "class numbers are taken to count the background; if not, pass --class-offset 1", stacklevel=1
                )
            offset, doubt = (1, 0) if low == 0 else (0, 1)
        elif offset is None:
            offset, doubt = 0, -1 if low > 0 and not self._has_background else 0
        if low + offset < 0 or high + offset >= self.count:
            raise ValueError(
                f"the data has classes {low + offset} to {high + offset}, but the model 0 to {self.count - 1}"
            )
        return Numbering([number + offset for number in numbers], doubt)

    @property
    def _has_background(self) -> bool:
        return starts_with_background(self.labels, self.count)

    def _unmatched(self, names: Sequence[str], may_sort: bool) -> str:
        message = f"no label matches the folder {names[0]!r}"
        if len(names) > 1:
            message += f" or {len(names) - 1} more"
        message += "; rename it to a label or a class number, or move it away"
        if may_sort:
            message += ". With a folder for each class, --class-offset numbers them in sorted order"
        return message

    def _in_sorted_order(self, folders: Sequence[str], empty: Sequence[str]) -> list[int]:
        """As torchvision and Keras number them. One folder too many or too few would shift all that follow it."""
        ordered = sorted(folders)
        if stray := _stray(ordered):
            raise ValueError(f"the folder {stray!r} does not look like a class; move it away, or pass --labels with it")
        offset = int(self._has_background and not is_background(ordered[0])) if self.offset is None else self.offset
        if offset < 0 or len(ordered) + offset != self.count:
            advice = "name them by class number, or pass --labels that match them"
            if empty:
                advice = f"{empty[0]!r} has no images and is not counted; {advice}"
            elif self.offset is None and len(ordered) == self.count - 1:
                advice += ", or --class-offset 1 if the model adds a background class"
            classes = f"{self.count} classes" + (f" (with an offset of {offset})" if offset else "")
            raise ValueError(
                f"there are {len(ordered)} folders and {classes}, so their order does not say which is which; {advice}"
            )
        places = {name: place for place, name in enumerate(ordered, offset)}
        return [places[name] for name in folders]

    def _by_label(self, folders: Sequence[str]) -> dict[str, int]:
        """The closest kind of match decides: the very label, then its words, then one of its synonyms."""
        exact, whole, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
        for index, label in enumerate(self.labels or ()):
            exact[label].add(index)
            whole[_words(label)].add(index)
            for part in re.split(r",|(?<=^n\d{8})\s", label):
                synonyms[_words(part)].add(index)
        found: dict[str, int] = {}
        for name in folders:
            bare = _words(re.sub(r"^n?\d+[\s._-]+", "", name))
            matches = exact[name] or whole[_words(name)] or synonyms[_words(name)] or whole[bare] or synonyms[bare]
            if len(matches) > 1:
                classes = " and ".join(map(str, sorted(matches)))
                raise ValueError(
                    f"the folder {name!r} matches the labels of classes {classes}; rename it to its number"
                )
            if matches:
                (found[name],) = matches
        return found


def _stray(folders: Sequence[str]) -> str | None:
    """A folder with the name of a scratch folder or a split, or one among WordNet ids or numbers that is neither."""
    for is_usual in _WORDNET_ID.fullmatch, str.isdecimal:
        others = [name for name in folders if not (is_usual(name) or is_background(name))]
        if others and 2 * len(others) < len(folders):
            return others[0]
    return next((name for name in folders if name.lower() in _NO_CLASSES), None)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", name).casefold())) or name
