"""The `examples` command."""

import argparse
import shutil
import sys

from ..checkout import EXAMPLES
from .printing import printable


def main(options: argparse.Namespace) -> None:
    if options.folder.exists():
        raise ValueError(f"{options.folder} exists already; name a new folder")
    files = [path for path in EXAMPLES.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    for path in files:  # without their permissions, since an installation may be read-only
        copy = options.folder / path.relative_to(EXAMPLES)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    print(f"copied the examples to {printable(options.folder)}", file=sys.stderr)
