"""Which of the model's classes a folder's name, or a number in the data, stands for."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .labels import starts_with_background

_WORDNET_ID = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class Classes:
    count: int
    labels: list[str] | None
    offset: int | None  # the user's

    def name(self, index: int) -> str:
        return self.labels[index] if self.labels else str(index)

    def of_folders(self, folders: Sequence[str]) -> list[int]:
        """By label, else by number, else in sorted order, as torchvision and Keras number them."""
        named, places = self._by_label(folders), {name: place for place, name in enumerate(sorted(folders))}
        rest = [name for name in folders if name not in named]
        if all(name.isdecimal() for name in rest):
            if not rest or (
                named and all(int(name) < self.count for name in rest) and not any(map(str.isdecimal, named))
            ):
                return [named[name] if name in named else int(name) for name in folders]
            if all(map(str.isdecimal, folders)):
                offset = self.offset_for({int(name) for name in folders})
                return [int(name) + offset for name in folders]
        if self.offset is None and self.labels and not all(map(_WORDNET_ID.fullmatch, folders)):
            raise ValueError(
                f"no label matches the folder {rest[0]!r}" + f" or {len(rest) - 1} more" * (len(rest) > 1) + "; rename "
                "it to a label or a class number, or pass --class-offset 0 to number the folders in sorted order"
            )
        if self.offset is None and len(folders) not in (self.count, self.count - self._has_background):
            raise ValueError(
                f"there are {len(folders)} folders and {self.count} classes, so their order does not say which is "
                "which; pass --labels that match them, or --class-offset (1 if the model adds a background class)"
            )
        offset = self.offset_for(range(len(folders)))
        return [places[name] + offset for name in folders]

    def offset_for(self, numbers: Collection[int]) -> int:
        low, high, offset = min(numbers), max(numbers), self.offset
        if offset is None and self._has_background and high < self.count - 1:
            if low == 0 and len(numbers) < self.count - 1:
                raise ValueError(
                    "the data has a class 0, which may be the model's background or its first real class; "
                    "pass --class-offset 0 or 1"
                )
            if low > 0:
                warnings.warn(
                    "class numbers are taken to count the background; if not, pass --class-offset 1", stacklevel=1
                )
            offset = int(low == 0)
        offset = -((low, high) == (1, self.count)) if offset is None else offset
        if low + offset < 0 or high + offset >= self.count:
            raise ValueError(
                f"the data has classes {low + offset} to {high + offset}, but the model 0 to {self.count - 1}"
            )
        return offset

    @property
    def _has_background(self) -> bool:
        return starts_with_background(self.labels, self.count)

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


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", name).casefold())) or name
