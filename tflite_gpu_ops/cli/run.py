"""The `run` command."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..runtime.model import Model, load
from ..runtime.tensor_info import TensorInfo
from .arrays import write_arrays
from .labels import read_labels
from .samples import batches


def main(options: argparse.Namespace) -> None:
    if options.output:
        _check_destination(options.output, [options.model, *options.inputs, options.labels])
    model = load(
        options.model, options.device, options.backend, options.arithmetic, opencl_device=options.opencl_device
    )
    labels = options.labels and read_labels(options.labels, _classes(model))
    kept = []
    for names, inputs in batches(model.inputs, options):
        model.reset_state()
        result = model(*inputs)
        outputs = [y.cpu() if inputs else y.cpu()[None] for y in (result if isinstance(result, tuple) else [result])]
        if labels:
            for name, scores in zip(names, model.outputs[0].dequantize(outputs[0]).flatten(1), strict=True):
                print(f"{name}: {_top_classes(scores, labels, options.top)}")
        elif not options.output:
            for name, *sample in zip(names, *outputs, strict=True):
                print(f"{name}:", *map(_describe, model.outputs, sample), sep="\n  ")
        if options.output:
            kept.append(outputs)
    if options.output:
        write_arrays(options.output, _by_name(model.outputs, kept))
        print(f"saved {options.output}", file=sys.stderr)


def _check_destination(path: Path, sources: Sequence[Path | None]) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")
    if any(source and source.resolve() == path.resolve() for source in sources):
        raise ValueError(f"{path} is also an input; name another file for --output")


def _classes(model: Model) -> int:
    info = model.outputs[0]
    if math.prod(info.shape) != max(info.shape, default=1):
        raise ValueError(f"--labels needs a classifier, but output {info.name!r} has the shape {list(info.shape)}")
    return math.prod(info.shape)


def _top_classes(scores: torch.Tensor, labels: Sequence[str], count: int) -> str:
    """Of equal scores the lowest index comes first, as with argmax."""
    order = scores.argsort(descending=True, stable=True)[:count].tolist()
    return "; ".join(f"{labels[index]} (class {index}, score {scores[index]:.3g})" for index in order)


def _describe(info: TensorInfo, y: torch.Tensor) -> str:
    values = np.array2string(y.numpy().ravel(), threshold=16, edgeitems=5, precision=5, max_line_width=200)
    return f"{info.name} {y.numpy().dtype}{list(y.shape)} {values}"


def _by_name(infos: Sequence[TensorInfo], outputs: Sequence[Sequence[torch.Tensor]]) -> dict[str, np.ndarray]:
    """Samples take the place of an output's leading 1. Without one, several samples get an axis in front."""
    arrays = {}
    for position, (info, *parts) in enumerate(zip(infos, *outputs, strict=True)):
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"output {info.name!r} changes its shape between inputs; save them in separate runs")
        y = torch.cat(parts)
        name = info.name or f"output{position}"
        while name in arrays:
            name += f"_{position}"
        arrays[name] = (y[:, 0] if y.shape[1:2] == (1,) else y.squeeze(0)).numpy()
    return arrays
