"""A model as the float graph that is converted, with what its callers see of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.reference import evaluate
from ...errors import ModelError
from ...importer import Importer
from ...importer.context import Visit
from ...ir.graph import Graph, Value
from ...ir.indexing import Shape
from ...quantization.profiles import REFERENCE
from ...runtime.model import Model, runner_of
from ...runtime.rows import PROBED_ROWS
from .dequantization import in_floats

_ON_IMAGES = "CONV", "POOL_2D", "RESIZE_", "SPACE_TO_", "_TO_SPACE", "Convolution"  # parts of operators' names
_REORDERING = "BATCH_MATMUL", "RESHAPE", "STABLEHLO_COMPOSITE", "TRANSPOSE", "IF", "WHILE"


@dataclass(frozen=True)
class Network:
    graph: Graph
    visits: Sequence[Visit]
    input_names: Sequence[str]
    output_names: Sequence[str]
    has_shorthand: bool  # the batch takes the place of a leading 1
    channels_first: frozenset[Value]  # the inputs and outputs that are NCHW for the caller, and NHWC in the graph

    def sample_shape(self, value: Value) -> Shape:
        """Of an input or an output, as the caller has it."""
        shape = self.graph_shape(value)
        return (*shape[:-3], shape[-1], *shape[-3:-1]) if value in self.channels_first else shape

    def graph_shape(self, value: Value) -> Shape:
        return value.shape[1:] if self.has_shorthand else value.shape


def network_of(model: Model, shapes: Sequence[Sequence[int]] | None, nchw: bool) -> Network:
    runner = runner_of(model)
    if runner.file.changes_state:
        raise ModelError("only a feed-forward model converts, and this one keeps state between calls")
    sizes = [info.shape for info in model.inputs] if shapes is None else [tuple(shape) for shape in shapes]
    if len(sizes) != len(model.inputs) or not sizes:
        raise ValueError(f"the model has {len(model.inputs)} input(s); conversion needs some, and a shape for each")
    lowered = Importer(in_floats(runner.file), REFERENCE, runner.options.limits, evaluate).lower(runner.main, sizes, {})
    if lowered.remaining:
        name = lowered.remaining[0].name
        raise ModelError(f"only a feed-forward model converts, and {name} depends on the data or is too long to unroll")
    outputs = tuple(lowered.tensors[index] for index in runner.subgraph.outputs)
    graph = Graph(lowered.inputs, tuple(lowered.context.nodes), outputs).pruned()
    checker = runner.checkers[None]
    has_shorthand = checker.has_shorthand and all(x.shape[:1] == (1,) for x in (*graph.inputs, *outputs))
    if has_shorthand and checker.free:
        has_shorthand = runner.free_axis.is_batch(runner.main, tuple(sizes), checker.free, PROBED_ROWS)
    visits = lowered.context.visits
    input_names, output_names = ([info.keyword for info in side] for side in (model.inputs, model.outputs))
    channels_first = _images(graph, visits) if nchw else frozenset()
    return Network(graph, visits, input_names, output_names, has_shorthand, channels_first)


def _images(graph: Graph, visits: Sequence[Visit]) -> frozenset[Value]:
    """The inputs and outputs that are NHWC. An input with four axes is, unless the file moves its channels last."""
    if not any(len(x.shape) == 4 for x in graph.inputs):
        raise ValueError("nchw needs an input with four axes, and this model has none")
    alike: defaultdict[Value, list[Value]] = defaultdict(list)
    nhwc, nchw = [], []
    for visit in visits:
        values = [x for x in (*visit.inputs, *visit.outputs) if x and len(x.shape) == 4 and x.constant is None]
        name = visit.operator.name
        if any(part in name for part in _ON_IMAGES):
            nhwc += values
        elif name == "TRANSPOSE" and _integers(visit.input(1)) == [0, 2, 3, 1]:
            nchw += values[:1]
        elif name not in _REORDERING:
            for x in values:
                alike[x] += values
    first = _spread(nchw, alike) - _spread(nhwc, alike)
    last = _spread([*nhwc, *(x for x in graph.inputs if len(x.shape) == 4 and x not in first)], alike)
    return frozenset(last.intersection((*graph.inputs, *graph.outputs)))


def _integers(value: Value) -> list[int]:
    return [] if value.constant is None else value.constant.ravel().tolist()


def _spread(seeds: Sequence[Value], alike: defaultdict[Value, list[Value]]) -> set[Value]:
    pending, found = list(seeds), set()
    while pending:
        if (x := pending.pop()) not in found:
            found.add(x)
            pending += alike[x]
    return found
