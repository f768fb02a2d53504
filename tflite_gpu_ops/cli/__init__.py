"""The command line. Parsing imports no torch, so that --help and usage errors are instant."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ..errors import BackendError

_PROGRAM = "tflite-gpu-ops"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"{_PROGRAM}: warning: {message}", file=sys.stderr)
            import_module(f"{__name__}.{options.command}").main(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (BackendError, OSError, ValueError) as error:
        print(f"{_PROGRAM}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_PROGRAM, description="Run .tflite models with LiteRT's exact integers.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a model on images or arrays")
    run.add_argument("model", type=Path, help="a .tflite file")
    run.add_argument("inputs", type=Path, nargs="*", help="images, .npy or .npz files (default: one input of zeros)")
    run.add_argument("--labels", type=Path, metavar="FILE", help="one class name on each line; prints the top classes")
    run.add_argument("--top", type=_positive, default=3, metavar="K", help="classes to print (default: 3)")
    run.add_argument("--output", type=Path, metavar="FILE.npz", help="save every output, by name")
    run.add_argument("--quantize", action="store_true", help="arrays hold real values: quantize them for the model")
    run.add_argument(
        "--pixel-range",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="the real values of pixels (default: the whole range of an 8-bit input, otherwise 0 1)",
    )
    _add_model_options(run)
    commands.add_parser("devices", help="list the CUDA and OpenCL devices, and what is missing to use each")
    return parser


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, help="cpu, cuda or cuda:N (default: the best one present)")
    parser.add_argument("--backend", type=str.lower, default="auto", help="auto, cuda, triton, opencl or reference")
    parser.add_argument("--opencl-device", metavar="LABEL", help="as `devices` lists it, or part of its name")
    parser.add_argument("--arithmetic", type=str.lower, default="reference", help="the runtime whose bits to give")
    parser.add_argument("--batch-size", type=_positive, default=64, metavar="N", help="samples a call (default: 64)")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
