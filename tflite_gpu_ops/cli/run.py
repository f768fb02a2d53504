"""The `run` command."""

import argparse
import sys
from collections.abc import Sequence

import numpy as np
import torch

from ..runtime.tensor_info import TensorInfo
from ..tools.data.arrays import write_arrays
from ..tools.data.labels import read_labels
from ..tools.data.samples import batches
from ..tools.models import as_tuple, class_count, open_model
from .printing import check_destination, printable


def main(options: argparse.Namespace) -> None:
    check_destination(options.output, [options.model, *options.inputs, options.labels])
    model = open_model(options)
    labels = options.labels and read_labels(options.labels, class_count(model, "--labels"), options.class_offset)
    kept = []
    for names, inputs in batches(model.inputs, options):
        model.reset_state()
        outputs = [y.cpu() if inputs else y.cpu()[None] for y in as_tuple(model(*inputs))]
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


def _top_classes(scores: torch.Tensor, labels: Sequence[str], count: int) -> str:
    """Of equal scores the lowest index comes first, as with argmax."""
    order = scores.argsort(descending=True, stable=True)[:count].tolist()
    return "; ".join(f"{printable(labels[index])} (class {index}, score {scores[index]:.3g})" for index in order)


def _describe(info: TensorInfo, y: torch.Tensor) -> str:
    values = np.array2string(y.numpy().ravel(), threshold=16, edgeitems=5, precision=5, max_line_width=200)
    return f"{printable(info.name)} {y.numpy().dtype}{list(y.shape)} {values}"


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
