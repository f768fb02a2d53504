"""Parsers that take options anywhere among a command's files."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from .printing import printable

_NUMBER = r"[-+]?[\d.]+(e[-+]?\d+)?"
# What a later value of each option that takes a list looks like. Anything else ends the list.
_LISTS = {
    "--arithmetic": r"(reference|xnnpack|builtin|micro)(-arm|-a53)?(,.*)?",
    "--arrays": r"(?!-|.*\.(npz|tflite)$).*",
    "--categories": r"(?!-|.*\.tflite$|.*[/\\]).*",
    "--outputs": r"(?!-|.*\.tflite$).*",
    **dict.fromkeys(("--batch-size", "--mean", "--shape", "--std"), _NUMBER),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


class CommandParser(Parser):
    _is_parsing = False

    def __init__(self, *, takes_script: bool = False, **settings: Any) -> None:
        super().__init__(**settings)
        self._takes_script = takes_script

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._takes_script:
            return self._parse_up_to_script(args, namespace)
        if self._is_parsing:  # Python before 3.12.8 comes back here for each of its two passes
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(self._lists_last(args), namespace)
        finally:
            self._is_parsing = False

    def _parse_up_to_script(self, words: Sequence[str], namespace: Any) -> Any:
        """argparse never sees the script's own arguments, since it would read some as abbreviations of ours."""
        start = 0
        while start < len(words) and re.match(r"--.|-[^-mc]", words[start]):
            start += 1 if "=" in words[start] else 2
        namespace, unknown = super().parse_known_args(words[:start], namespace)
        namespace.script = words[start:]
        if not unknown and namespace.script in ([], ["--"], ["-m"], ["-c"]):
            self.error("name a script, or -m and a module")
        return namespace, unknown

    def _lists_last(self, words: Sequence[str]) -> list[str]:
        """Moves options that take a list behind the files, since argparse would take the files into the list."""
        patterns = {x.option_strings[0]: _LISTS[x.option_strings[0]] for x in self._actions if x.nargs == "+"}
        end = words.index("--") if "--" in words else len(words)
        others: list[str] = []
        lists: list[str] = []
        pattern, is_first = None, False
        for word in words[:end]:
            # A whole option, such as --output, is no abbreviation of a longer one.
            may_be_short = len(word) > 2 and word not in self._option_string_actions
            if opened := [patterns[x] for x in patterns if x == word or (may_be_short and x.startswith(word))]:
                pattern, is_first = opened[0], True
                lists.append(word)
            elif pattern and (re.fullmatch(pattern, word, re.IGNORECASE) or (is_first and not word.startswith("-"))):
                is_first = False
                lists.append(word)
            else:
                pattern = None
                others.append(word)
        # What follows "--" is a file even if it starts with a dash. Some versions of argparse forget that here.
        return [*others, *(f"./{word}" if word.startswith("-") else word for word in words[end + 1 :]), *lists]
