"""The `convert` command."""

import argparse
import sys

from ..runtime.model import Model
from ..tools.export import SUFFIXES, export
from ..tools.files import check_destination
from .printing import printable


def main(options: argparse.Namespace) -> None:
    check_destination(options.output, SUFFIXES, [options.model])
    examples = export(Model(options.model, backend="reference"), options.output, options.shape)
    takes = (f"{str(x.dtype).removeprefix('torch.')}[{', '.join(map(str, ('N', *x.shape[1:])))}]" for x in examples)
    print(f"saved {printable(options.output)}, which takes {' and '.join(takes)}", file=sys.stderr)
