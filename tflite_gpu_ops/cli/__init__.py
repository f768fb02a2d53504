"""The command line. Parsing imports no torch, so that --help and usage errors are instant."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from ..errors import BackendError
from .parser import PROGRAM, make_parser
from .printing import printable


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments, argparse.Namespace(owns_process=arguments is None))
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    status = None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(
                f"{PROGRAM}: warning: {printable(message)}", file=sys.stderr
            )
            status = import_module(f"{__name__}.{options.command}").main(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (BackendError, OSError, ValueError) as error:
        print(f"{PROGRAM}: error: {printable(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status or 0
