"""The commands and their options."""

import argparse
import math
from dataclasses import fields
from pathlib import Path
from typing import Any

from .. import __version__
from ..limits import Limits
from .intermixed import CommandParser, Parser

PROGRAM = "tflite-gpu-ops"
_INTERPOLATIONS = "nearest", "bilinear", "bicubic", "box", "lanczos"
_PROFILES = "reference, xnnpack, xnnpack-arm, xnnpack-a53, builtin-arm, micro"  # importing them would take a second
_RESIZERS = "pillow", "tensorflow", "opencv"
_LIMITS = [field.name for field in fields(Limits)]


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog=PROGRAM,
        description="Run .tflite models with LiteRT's exact integers.",
        epilog=f"example: {PROGRAM} run model.tflite cat.jpg --labels labels.txt",
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=CommandParser)
    for name, summary, example, add_options in (
        ("run", "run a model on images or arrays", "cat.jpg --labels labels.txt", _run),
        ("eval", "measure accuracy and throughput", "photos --arithmetic reference xnnpack --output out.csv", _eval),
        ("verify", "find the first operator that differs from another runtime", "--plot errors.png", _verify),
        ("diagnose", "find the layers where quantizing lost accuracy", "photos --float float.tflite", _diagnose),
        ("repair", "bring a file closer to its float twin", "photos --float float.tflite --output new.tflite", _repair),
        ("inspect", "show a file's tensors, operators and plan", '--gpu "Adreno 740"', _inspect),
        ("bench", "time a model beside LiteRT and plain torch", "--batch-size 1 256", _bench),
        ("convert", "save the float network for torch or ONNX, or as source", "--output model.pt2", _convert),
    ):
        command = _add_command(commands, name, summary, f"model.tflite {example}")
        command.add_argument("model", type=Path, help="a .tflite file")
        add_options(command)
    summary = "run a Python script with this package in the place of LiteRT"
    usage = "%(prog)s [OPTION ...] (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]"
    _exec(_add_command(commands, "exec", summary, "--device cuda detect.py cat.jpg", usage=usage, takes_script=True))
    _add_command(commands, "devices", "list the CUDA and OpenCL devices, and what is missing to use each")
    _examples(_add_command(commands, "examples", "copy the example model, its pictures and scripts to a new folder"))
    return parser


def _add_command(commands: Any, name: str, summary: str, example: str = "", **settings: Any) -> argparse.ArgumentParser:
    return commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n  {PROGRAM} {name} {example}".rstrip(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **settings,
    )


def _run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", type=Path, nargs="*", help="images, .npy or .npz files (default: one input of zeros)")
    _add_label_options(parser)
    parser.add_argument("--top", type=_positive, default=3, metavar="K", help="classes to print (default: 3)")
    parser.add_argument("--output", type=Path, metavar="FILE", help=".npz for every output, or .png to draw the result")
    parser.add_argument("--json", action="store_true", help="print a record for each input, for a script")
    _add_input_options(parser)
    _add_model_options(parser)


def _eval(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("others", type=Path, nargs="*", metavar="model", help="more files, for one table")
    parser.add_argument("data", type=Path, help="class folders, a folder of annotated images, or an .npz file")
    parser.add_argument("--annotations", type=Path, metavar="PATH", help="COCO's .json, or a folder of .txt or masks")
    parser.add_argument("--categories", nargs="+", metavar="NAME", help="the classes of a detector to score")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the confusions, or precision and recall")
    _add_label_options(parser)
    parser.add_argument("--arrays", nargs="+", metavar="NAME", help="of an .npz: one for each input, then the classes")
    parser.add_argument("--output", type=Path, metavar="FILE", help="save predictions: .csv, or COCO's .json")
    parser.add_argument("--workers", type=_whole, metavar="N", help="processes that read (default: by the cores)")
    parser.add_argument("--json", action="store_true", help="print the totals for a script")
    _add_input_options(parser)
    profiles = {"nargs": "+", "action": "extend", "default": None, "help": f"{_PROFILES}, or several"}
    _add_model_options(parser, arithmetic=profiles)


def _verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", type=Path, nargs="*", help="images or arrays (default: the dump's, or random ones)")
    parser.add_argument(
        "--against",
        metavar="OTHER",
        help="litert, tflite-micro, a profile, a DUMP.npz or a float twin (default: the profile's runtime)",
    )
    parser.add_argument("--identify", action="store_true", help="rank every profile by its agreement with the dump")
    parser.add_argument("--samples", type=_positive, default=4, metavar="N", help="random inputs to try (default: 4)")
    parser.add_argument("--tolerance", type=_finite, default=1e-4, help="for floats, as a share of their range (1e-4)")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the error by layer")
    _add_input_options(parser)
    _add_model_options(parser, arithmetic={"default": None}, batch_size={"default": 4, "help": "samples a call (4)"})


def _diagnose(parser: argparse.ArgumentParser) -> None:
    _add_twin_options(parser, is_required=False)
    parser.add_argument("--top", type=_positive, default=15, metavar="K", help="layers to print (default: 15)")
    parser.add_argument("--json", action="store_true", help="print it all for a script")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the error by layer")
    _add_input_options(parser)
    _add_model_options(parser, batch_size={"help": "the most samples a call (default: 64)"})


def _repair(parser: argparse.ArgumentParser) -> None:
    _add_twin_options(parser, is_required=True)
    parser.add_argument("--output", type=Path, required=True, metavar="NEW.tflite", help="written only if it is better")
    parser.add_argument("--overwrite", action="store_true", help="let --output be the model itself")
    parser.add_argument("--steps", type=_whole, default=200, metavar="N", help="of distilling, at most (default: 200)")
    parser.add_argument("--max-samples", type=_positive, default=4096, metavar="N", help="drawn from the data (4096)")
    _add_input_options(parser)
    _add_model_options(parser, batch_size={"default": 32, "help": "samples a step (default: 32)"})


def _add_twin_options(parser: argparse.ArgumentParser, is_required: bool) -> None:
    parser.add_argument("data", type=Path, help="a folder of pictures, or an .npy or .npz file")
    words = "the float network: a .tflite file, or a torch module as FILE.pt2 or FILE.py:NAME"
    parser.add_argument("--float", dest="twin", required=is_required, metavar="TWIN", help=words)


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", metavar="NAME", help="show what TFLite's delegate would choose on this GPU")
    parser.add_argument("--compute-units", type=_positive, metavar="N", help="of that GPU; block sizes depend on it")
    parser.add_argument("--json", action="store_true", help="print it all for a script")
    _add_model_options(parser, batch_size={"default": 1, "help": "for the plan (default: 1)"})


def _bench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=_finite, default=0.5, help="spent on each figure (default: 0.5)")
    parser.add_argument("--compile", action="store_true", help="put the torch network through torch.compile")
    sizes = {"nargs": "+", "default": None, "help": "to time (default: 1 16, and 256 on a GPU)"}
    _add_model_options(parser, batch_size=sizes)


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help=".pt2, .onnx, or .py with a .safetensors beside it"
    )
    parser.add_argument("--nchw", action="store_true", help="take and give images with their channels first")
    parser.add_argument(
        "--outputs", nargs="+", action="extend", metavar="NAME", help="stop at these tensors: names, indices or logits"
    )
    parser.add_argument(
        "--shape", type=_positive, nargs="+", action="append", metavar="SIZE", help="of each input with dynamic axes"
    )
    _add_file_options(parser)


def _exec(parser: argparse.ArgumentParser) -> None:
    arithmetic = {"default": None, "help": "whose bits to give (default: those of the kernels that the script picks)"}
    group = _add_load_options(parser, arithmetic=arithmetic, backend={"default": None}, precision={"default": None})
    _add_limit_option(group)


def _examples(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=Path("examples"), help="to make (default: examples)")


def _add_label_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task", type=str.lower, help="classification, detection or segmentation (default: the model's)"
    )
    parser.add_argument("--labels", type=Path, metavar="FILE", help="class names (default: those inside the model)")
    parser.add_argument(
        "--scores", metavar="OUTPUT", help="the output that has the classes' scores, by name or position"
    )
    parser.add_argument(
        "--class-offset", type=int, metavar="N", help="the model's number for your class 0: 1 if it adds a background"
    )
    group = parser.add_argument_group("detection")
    group.add_argument("--layout", type=str.lower, help="ssd, yolov5, yolov8 or end-to-end (default: by the outputs)")
    group.add_argument("--min-score", type=float, metavar="S", help="drop fainter boxes (YOLO: 0.25; in eval 0.001)")
    group.add_argument("--max-overlap", type=float, metavar="IOU", help="for suppressing YOLO's boxes (default: 0.7)")


def _add_input_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs")
    group.add_argument("--quantize", action="store_true", help="arrays hold real values: quantize them for the model")
    group.add_argument("--crop", type=_share, metavar="SHARE", help="keep the centre, such as 0.875 (default: stretch)")
    group.add_argument(
        "--letterbox", action=argparse.BooleanOptionalAction, help="keep all, between grey bars (default: for YOLO)"
    )
    group.add_argument(
        "--size", type=_positive, nargs=2, metavar=("HEIGHT", "WIDTH"), help="for a model of free size (default: as is)"
    )
    group.add_argument("--background", default="black", metavar="COLOUR", help="behind transparent pixels (black)")
    group.add_argument("--resize", type=str.lower, choices=_RESIZERS, default="pillow", help="whose resizing (pillow)")
    group.add_argument("--decode", type=str.lower, choices=["cpu", "gpu"], default="cpu", help="where, for JPEGs (cpu)")
    group.add_argument("--interpolation", type=str.lower, choices=_INTERPOLATIONS, default="bilinear")
    group.add_argument(
        "--pixel-range",
        type=_finite,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="the real values of pixels (default: by the metadata, else the whole range of an 8-bit input, else 0 1)",
    )
    group.add_argument("--mean", type=_finite, nargs="+", help="one, or one for each channel, such as 0.5 or 127.5")
    group.add_argument("--std", type=_finite, nargs="+", help="on the same scale as the mean")
    group.add_argument("--features", type=Path, metavar="MODEL", help="turns frames of sound into the model's input")
    group.add_argument("--frame-step", type=_finite, metavar="MS", help="from one of its frames to the next")
    group.add_argument("--sample-rate", type=_positive, metavar="HZ", help="the model's, which clips are resampled to")


def _add_model_options(parser: argparse.ArgumentParser, **changes: dict[str, Any]) -> None:
    group = _add_load_options(parser, **changes)
    batch_size: dict[str, Any] = {"default": 64, "help": "samples a call (default: 64)"}
    group.add_argument("--batch-size", type=_positive, metavar="N", **batch_size | changes.get("batch_size", {}))
    _add_file_options(group)


def _add_load_options(parser: argparse.ArgumentParser, **changes: dict[str, Any]) -> argparse._ArgumentGroup:
    options: dict[str, dict[str, Any]] = {
        "device": {"help": "cpu, cuda or cuda:N (default: the best one present)"},
        "backend": {"default": "auto", "help": "auto, cuda, triton, opencl or reference"},
        "opencl_device": {"metavar": "LABEL", "help": "as `devices` lists it, or part of its name"},
        "arithmetic": {"default": "reference", "help": f"whose bits to give: {_PROFILES}"},
        "precision": {"default": "float32", "help": "of float tensors: float32, or float16, which is faster on a GPU"},
    }
    group = parser.add_argument_group("model")
    for name, settings in options.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=str.lower, **settings | changes.get(name, {}))
    return group


def _add_file_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--signature", metavar="NAME", help="the one to use, of a file that has several")
    _add_limit_option(parser)


def _add_limit_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--limit", type=_limit, action="append", default=[], metavar="NAME=VALUE", help=f"of {', '.join(_LIMITS)}"
    )


def _limit(text: str) -> tuple[str, int]:
    name, equals, value = text.partition("=")
    name = name.replace("-", "_")
    if not equals or name not in _LIMITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE with one of the names {', '.join(_LIMITS)}")
    return name, _whole(value)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _finite(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")
    return number


def _share(text: str) -> float:
    if not 0 < _finite(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most 1")
    return float(text)
