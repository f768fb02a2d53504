"""Makes each operator of a file into a file of its own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ...backends.reference import evaluate
from ...errors import ModelError
from ...importer import Importer, Lowered, ModelFile, Subgraph, Tensor
from ...importer.file import Operator
from ...ir.graph import Graph, Value
from ...ir.indexing import Shape
from ...limits import Limits
from ...quantization.profiles import Profile
from ...runtime.runner import Runner

_EMPTY = Subgraph((), (), (), ())


@dataclass(frozen=True, eq=False)
class Layer:
    """An operator that depends on the model's inputs. Tensors go by their indices in the whole file."""

    position: int  # among the subgraph's operators
    operator: Operator
    tensors: Mapping[int, Tensor]  # at the shapes of this run, and stored if they are constant
    file: ModelFile
    subgraph: int
    limits: Limits

    @property
    def inputs(self) -> tuple[int, ...]:
        """Those that are not constant, once each."""
        return tuple(dict.fromkeys(n for n in self.operator.inputs if n >= 0 and self.tensors[n].stored is None))

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.operator.outputs

    @property
    def result(self) -> Tensor:
        return self.tensors[self.outputs[0]]

    def alone(self, more_inputs: Collection[int] = ()) -> ModelFile:
        """Its subgraph has only this operator. `more_inputs` are constants that become inputs, after the others."""
        places = {index: place for place, index in enumerate(self.tensors)} | {-1: -1}
        inputs, outputs, intermediates, all_inputs = (
            tuple(places[index] for index in indices)
            for indices in (
                self.operator.inputs,
                self.outputs,
                self.operator.intermediates,
                (*self.inputs, *more_inputs),
            )
        )
        operator = replace(self.operator, inputs=inputs, outputs=outputs, intermediates=intermediates)
        tensors = tuple(replace(x, stored=None) if n in more_inputs else x for n, x in self.tensors.items())
        calls = any("Subgraph" in name for name in operator.options)
        subgraphs = [each if calls else _EMPTY for each in self.file.subgraphs]
        subgraphs[self.subgraph] = Subgraph(tensors, (operator,), all_inputs, outputs)
        return ModelFile(tuple(subgraphs), {})

    def lowered(self, file: ModelFile, profile: Profile) -> tuple[Graph, Lowered]:
        """Of what `alone` gave, perhaps rewritten. The graph's outputs end with a flag for each fault."""
        subgraph = file.subgraphs[self.subgraph]
        shapes = [subgraph.tensors[index].shape for index in subgraph.inputs]
        lowered = Importer(file, profile, self.limits, evaluate).lower(self.subgraph, shapes, {})
        _check_lowered(lowered)
        outputs = *(lowered.tensors[index] for index in subgraph.outputs), *(x.flag for x in lowered.context.faults)
        return Graph(lowered.inputs, tuple(lowered.context.nodes), outputs).pruned(), lowered


def check_feed_forward(file: ModelFile, who: str) -> None:
    if file.changes_state:
        raise ModelError(f"{who} needs a feed-forward model, and this one keeps state between calls")


def split(runner: Runner, shapes: tuple[Shape, ...]) -> tuple[list[Layer], dict[int, Tensor]]:
    """The layers for inputs of these shapes, and all tensors as the layers have them."""
    lowered, subgraph = runner.entry(runner.main, shapes).lowered, runner.subgraph
    _check_lowered(lowered)
    tensors = dict(enumerate(subgraph.tensors))
    tensors |= {index: _resolved(tensors[index], value) for index, value in lowered.tensors.items()}
    layers = []
    for position, operator in enumerate(subgraph.operators):
        if any(tensors[index].stored is None for index in operator.outputs):
            own = {n: tensors[n] for n in (*operator.inputs, *operator.outputs, *operator.intermediates) if n >= 0}
            own |= {index: replace(own[index], stored=None) for index in operator.outputs}
            layers.append(Layer(position, operator, own, runner.file, runner.main, runner.options.limits))
    return layers, tensors


def _resolved(tensor: Tensor, value: Value) -> Tensor:
    stored = value.constant if tensor.stored is None else tensor.stored
    return replace(tensor, shape=value.shape, dynamic_axes=frozenset(), stored=stored)


def _check_lowered(lowered: Lowered) -> None:
    if lowered.remaining:
        name = lowered.remaining[0].name
        raise ModelError(f"the model is not feed-forward: {name} depends on the data or is too long to unroll")
