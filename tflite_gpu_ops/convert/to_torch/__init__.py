"""From a .tflite file to a float module that needs only torch."""

from collections.abc import Sequence

import torch

from ...backends.reference import evaluate
from ...errors import ModelError
from ...importer import Importer
from ...ir.graph import Graph
from ...limits import Limits
from ...quantization.profiles import REFERENCE
from ...runtime.model import Model, Source, runner_of
from ...runtime.rows import PROBED_ROWS
from .dequantization import in_floats
from .interface import module_of


def to_torch(
    source: Source | Model, *, shapes: Sequence[Sequence[int]] | None = None, limits: Limits | None = None
) -> torch.fx.GraphModule:
    """A float32 module of plain torch operators and Parameters, which takes real values in the file's layout.

    It batches as a Model does. Other dynamic axes are fixed: at the file's sizes, or at `shapes`, one for each input.
    """
    model = source if isinstance(source, Model) else Model(source, backend="reference", limits=limits)
    runner = runner_of(model)
    if runner.file.changes_state:
        raise ModelError("only a feed-forward model converts, and this one keeps state between calls")
    sizes = [info.shape for info in model.inputs] if shapes is None else [tuple(shape) for shape in shapes]
    if len(sizes) != len(model.inputs) or not sizes:
        raise ValueError(f"the model has {len(model.inputs)} input(s); conversion needs some, and a shape for each")
    lowered = Importer(in_floats(runner.file), REFERENCE, runner.options.limits, evaluate).lower(0, sizes, {})
    if lowered.remaining:
        name = lowered.remaining[0].name
        raise ModelError(f"only a feed-forward model converts, and {name} depends on the data or is too long to unroll")
    outputs = tuple(lowered.tensors[index] for index in runner.file.subgraphs[0].outputs)
    graph = Graph(lowered.inputs, tuple(lowered.context.nodes), outputs).pruned()
    checker = runner.checkers[None]
    has_shorthand = checker.has_shorthand and all(x.shape[:1] == (1,) for x in (*graph.inputs, *outputs))
    if has_shorthand and checker.free:
        has_shorthand = runner.free_axis.is_batch(0, tuple(sizes), checker.free, PROBED_ROWS)
    return module_of(graph, [info.keyword for info in model.inputs], has_shorthand).eval()
