"""The `verify` command."""

import argparse
import contextlib
import math
from pathlib import Path

from ..files import check_destination
from ..quantization.profiles import PROFILES
from ..runtime.model import Model
from ..tools import charts, compare
from ..tools.data.samples import batches
from ..tools.differences import Differences
from .options import open_model, preprocessing_of
from .printing import print_table, printable

_BAR_WIDTH = 20


def main(options: argparse.Namespace) -> int:
    other = options.against or ("tflite-micro" if options.arithmetic == "micro" else "litert")
    dump = Path(other) if other.lower().endswith(".npz") else None
    check_destination(options.plot, charts.SUFFIXES, [options.model, dump, *options.inputs])
    arithmetic = options.arithmetic or ("micro" if other.lower() == "tflite-micro" else "reference")
    model = open_model(options, arithmetic=arithmetic)
    named = (inputs for _, inputs in batches(model, options.inputs, preprocessing_of(options), options.batch_size))
    if dump:
        title = str(dump)
        differences = compare.compare_with_dump(model, dump, list(named) if options.inputs else [], options.tolerance)
    else:
        title, side = _other_side(other.lower(), model, arithmetic, options)
        inputs = named if options.inputs else compare.random_batches(model, options.samples, options.batch_size)
        differences = compare.compare(model, side, inputs, options.tolerance)
    title = printable(f"the {arithmetic} profile against {title}")
    if options.plot:
        charts.plot_differences(differences, title, options.plot)
    with contextlib.suppress(BrokenPipeError):  # the status is the verdict, even if the reader has seen enough
        _print_differences(differences, title)
    return int(differences.first is not None)


def _other_side(name: str, model: Model, arithmetic: str, options: argparse.Namespace) -> tuple[str, compare.Side]:
    if name in PROFILES:
        return f"the {name} profile", compare.model_side(open_model(options, arithmetic=name))
    if name == "litert":
        kernels = "XNNPACK" if arithmetic == "xnnpack" else "reference kernels"
        return f"LiteRT's {kernels}", compare.litert_side(model, arithmetic == "xnnpack")
    if name == "tflite-micro":
        return name, compare.micro_side(model)
    raise ValueError(f"--against is {name!r}; it must be litert, tflite-micro, {', '.join(PROFILES)} or an .npz file")


def _print_differences(differences: Differences, title: str) -> None:
    layers, first = differences.layers, differences.first
    worst = max(min(x.share, 1) for x in layers)
    if first is None:
        floats = f"; floats are within {worst:.2g} of their range" if any(x.is_float for x in layers) else ""
        print(f"{title}: all {len(layers)} tensors agree{floats}")
        return
    rows = []
    for x in layers:
        bar = "#" * math.ceil(_BAR_WIDTH * min(x.share, 1) / (worst or 1))
        rows.append(
            (x.position, x.operator, f"{x.differing / x.values:.3%}", f"{x.largest:.3g}", f"{x.share:.2g}", bar)
        )
    print_table([">#", "operator", ">differing", ">largest", ">of range", ""], rows)
    unit = "" if first.is_float else " step(s)"
    print(
        f"{title}: the first difference is in operator {first.position} ({printable(first.operator)}), tensor "
        f"{first.tensor!r}: {first.differing:,} of {first.values:,} values, by up to {first.largest:.3g}{unit}"
    )
    if any(x.largest for x in layers if x.position < first.position):
        print("Floats before it already differ within the tolerance, which may be the whole cause.")
