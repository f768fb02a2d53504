"""Turns the printer's text into a Triton function."""

import functools
import hashlib
import linecache
import re
from typing import Any

from . import functions


@functools.cache
def function_of(source: str) -> Any:
    """The text holds primitives and numbers alone, and never a name from a file."""
    filename = f"<generated {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    # Triton reads a function's source through `inspect`.
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    names = dict(vars(functions))
    exec(compile(source, filename, "exec"), names)
    return names["kernel" if "kernel" in names else re.findall(r"def (\w+)", source)[0]]
