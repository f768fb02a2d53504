"""Saves a model as a float torch program that loads without this package."""

import io
from collections.abc import Sequence
from pathlib import Path

import torch

from ..convert.to_torch import to_torch
from ..runtime.model import Model
from .files import whole_file

SUFFIXES = (".pt2",)


def export(model: Model, path: Path, shapes: Sequence[Sequence[int]] | None = None) -> tuple[torch.Tensor, ...]:
    """Gives the example inputs that it was exported with. Their first axis is the batch, which is free."""
    module = to_torch(model, shapes=shapes).requires_grad_(False)
    examples = tuple(
        torch.zeros(2, *shape, dtype=torch.float32 if info.scale else info.dtype)
        for info, shape in zip(model.inputs, module.meta["sample_shapes"], strict=True)
    )
    program = torch.export.export(module, examples, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * len(examples))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has the paths of the user's environment
    content = io.BytesIO()  # torch's writer aborts the process when a write fails
    torch.export.save(program, content)
    with whole_file(path) as file:
        file.write(content.getbuffer())
    return examples
