"""The `convert` command."""

import argparse
import sys

import torch

from ..convert.to_torch import to_torch
from ..runtime.model import Model
from .printing import check_destination, whole_file


def main(options: argparse.Namespace) -> None:
    check_destination(options.output, [options.model])
    model = Model(options.model, backend="reference")
    module = to_torch(model, shapes=options.shape).requires_grad_(False)
    examples = tuple(
        torch.zeros(2, *shape, dtype=torch.float32 if info.scale else info.dtype)
        for info, shape in zip(model.inputs, module.meta["sample_shapes"], strict=True)
    )
    program = torch.export.export(module, examples, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * len(examples))
    with whole_file(options.output) as path, path.open("wb") as file:
        torch.export.save(program, file)
    takes = (f"{str(x.dtype).removeprefix('torch.')}[{', '.join(map(str, ('N', *x.shape[1:])))}]" for x in examples)
    print(f"saved {options.output}, which takes {' and '.join(takes)}", file=sys.stderr)
