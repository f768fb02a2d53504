"""The `inspect` command."""

import argparse
import json
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..runtime.model import Model, runner_of
from ..selectors import GpuInfo, Vendor
from ..tools.summary import delegate_choices, summarize
from .options import limits_of, open_model
from .printing import print_table, printable


def main(options: argparse.Namespace) -> None:
    try:
        model, refusal = open_model(options), None
        plan = [vars(step) for step in model.steps(options.batch_size)]
    except ModelError as error:
        model, refusal, plan = None, str(error), []
    try:
        facts = summarize(_content(options.model, model), model, limits_of(options), options.signature)
        facts |= {"refusal": refusal, "plan": plan}
    except (ModelError, OSError):
        raise ModelError(refusal) from None
    if options.gpu:
        gpu = _gpu(options)
        facts["delegate"] = {"vendor": gpu.vendor, "layers": delegate_choices(model, gpu) if model and plan else []}
    if options.json:
        print(json.dumps(facts, indent=2))
    else:
        _print_file(facts)
        _print_choices(facts, options, runner_of(model).placement.where if model else "")


def _content(path: Path, model: Model | None) -> bytes:
    if model:
        return runner_of(model).content
    with path.open("rb") as file:
        start = file.read(8)
        return start + file.read() if start[4:] == b"TFL3" else start


def _gpu(options: argparse.Namespace) -> GpuInfo:
    gpu = GpuInfo(name=options.gpu, compute_units=options.compute_units)
    if gpu.vendor == Vendor.UNKNOWN:
        warnings.warn(f"{options.gpu!r} names no known vendor, so the rules for unknown GPUs apply", stacklevel=1)
    if gpu.vendor == Vendor.APPLE:
        return GpuInfo(name=options.gpu, compute_units=options.compute_units, api="metal", metal_version="3.0")
    return gpu


def _print_file(facts: dict[str, Any]) -> None:
    print(
        f"{facts['file_bytes']:,} bytes, with {facts['weights']:,} constants in {facts['weight_bytes']:,} bytes; "
        f"{len(facts['operators']):,} operators and {facts['multiply_adds']:,} multiply-adds\n"
    )
    tensors = [(side[:-1], tensor) for side in ("inputs", "outputs") for tensor in facts[side]]
    print_table(
        ["", "name", "type", "shape", ">scale", ">zero point"],
        (
            (side, x["name"], x["dtype"], x["shape_signature"], _few(x["scales"]), _few(x["zero_points"]))
            for side, x in tensors
        ),
    )
    for name, signature in facts["signatures"].items():
        print(printable(f"signature {name}: {', '.join(signature['inputs'])} -> {', '.join(signature['outputs'])}"))
    kinds, products = Counter((x["name"], x["types"]) for x in facts["operators"]), Counter[tuple]()
    for x in facts["operators"]:
        products[x["name"], x["types"]] += x["multiply_adds"]
    print()
    print_table(
        ["operator", "types", ">count", ">multiply-adds"],
        ((*kind, count, f"{products[kind]:,}" if products[kind] else "") for kind, count in kinds.most_common()),
    )


def _print_choices(facts: dict[str, Any], options: argparse.Namespace, where: str) -> None:
    if facts["refusal"]:
        print("\nIt cannot run here, so there is no plan.")
        print(*map(printable, [f"  unsupported: {x}" for x in facts["unsupported"]] or [facts["refusal"]]), sep="\n")
        return
    print(f"\nThe plan on {where} for a batch of {options.batch_size}:")
    rows = (
        (n, "+".join(x["operators"]), f"{x['backend']}.{x['kernel']}", x["why"]) for n, x in enumerate(facts["plan"])
    )
    print_table([">#", "operators", "kernel", "why"], rows)
    if delegate := facts.get("delegate"):
        gpu = f"{printable(options.gpu)} (vendor {delegate['vendor']})"
        print(f"\nWhat TFLite's GPU delegate would choose on {gpu}, in float32:")
        layers = (("+".join(x["operators"]), x["shape"], x["kernel"] or "-", x["tuning"]) for x in delegate["layers"])
        print_table(["operators", "result", "kernel", "tuning"], layers)


def _few(values: list[float]) -> str:
    return f"{len(values)} values" if len(values) > 1 else "".join(f"{value:.7g}" for value in values)
