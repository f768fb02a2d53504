"""Turns a subgraph into a graph for given input shapes. Shapes are inferred, as in LiteRT; declared ones may be stale.

Lowering stops at an operator whose shapes depend on the data, or whose control flow cannot batch. The rest is
lowered again for each sample, with its values as constants, which computes it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import ModelError
from ..ir.graph import Value
from ..ir.indexing import Shape
from ..limits import Limits
from ..passes.rewriting import Evaluate
from ..quantization.profiles import REFERENCE, DeclinedError, Profile
from .builder import Builder, literal
from .checks import BadValueError, NeedsValueError, known, require
from .context import Context, Visit
from .file import DTYPES, ModelFile, Operator
from .table import LOWERINGS, Function

# Loops with a known number of turns become straight code, up to this many operators more than the file has.
_MAX_UNROLLED_OPERATORS = 20_000

Arrays = Mapping[str, np.ndarray]
Overrides = Mapping[int, Function | None]  # other lowerings for the operators at these positions; None skips one


@dataclass(frozen=True)
class Lowered:
    context: Context
    subgraph: int
    inputs: tuple[Value, ...]
    tensors: dict[int, Value]  # by index in the file
    stop: int  # the number of operators that were lowered

    @property
    def remaining(self) -> tuple[Operator, ...]:
        return self.context.file.subgraphs[self.subgraph].operators[self.stop :]

    def finish(
        self, tensors: Mapping[int, np.ndarray], state: Arrays, wanted: Sequence[int]
    ) -> tuple[list[np.ndarray], Arrays]:
        """Computes the remaining operators for one sample. Gives the wanted tensors and the state."""
        old = self.context
        context = Context(old.file, old.profile, old.limits, old.evaluate, _call, old.initial_state, is_run=True)
        context.state = {name: literal(array) for name, array in state.items()}
        builder = Builder(context, self.subgraph)
        builder.values = self.tensors | {index: literal(array) for index, array in tensors.items()}
        for position, operator in enumerate(self.remaining, self.stop):
            _lower_operator(builder, position, operator)
        old.approximated |= context.approximated
        old.caveats |= context.caveats
        return [known(builder.value(index)) for index in wanted], {name: known(x) for name, x in context.state.items()}


class Importer:
    def __init__(
        self, file: ModelFile, profile: Profile, limits: Limits, evaluate: Evaluate, keeps_loops: bool = False
    ) -> None:
        self._blank = lambda initial: Context(file, profile, limits, evaluate, _call, initial, keeps_loops=keeps_loops)
        self.file, context = file, replace(self._blank({}), is_run=True)
        for index in file.initializers:
            try:
                _call(context, index, [])
            except BadValueError as error:
                raise ModelError(str(error)) from None
        self.initial_state = {name: known(value) for name, value in context.state.items()}

    def lower(
        self, index: int, shapes: Sequence[Shape], state_shapes: Mapping[str, Shape], visits: list[Visit] | None = None
    ) -> Lowered:
        """`visits` gains the operators as they are lowered, so it also tells how far a failure got."""
        context, subgraph = self._blank(self.initial_state), self.file.subgraphs[index]
        if visits is not None:
            context.visits = visits
        context.state_shapes.update(state_shapes)
        context.operators = -sum(len(each.operators) for each in self.file.subgraphs)
        builder = Builder(context, index)
        for tensor_index, shape in zip(subgraph.inputs, shapes, strict=True):
            tensor = subgraph.tensors[tensor_index]
            require(
                tensor.type in DTYPES and tensor.type != "resource",
                f"input {tensor.name!r} is {tensor.type}, which is not supported",
            )
            context.limits.check_tensor(f"input {tensor.name!r}", shape, tensor.dtype.itemsize)
            builder.values[tensor_index] = Value(shape, tensor.dtype)
        inputs = tuple(builder.values.values())
        for position, operator in enumerate(subgraph.operators):
            state, faults = dict(context.state), len(context.faults)
            try:
                _lower_operator(builder, position, operator)
            except NeedsValueError:
                context.state = {name: value for name, (value, _) in context.state_inputs.items()} | state
                del context.faults[faults:]
                return Lowered(context, index, inputs, builder.values, position)
        outputs = {output: builder.value(output) for output in subgraph.outputs}
        return Lowered(context, index, inputs, builder.values | outputs, len(subgraph.operators))


def _call(context: Context, index: int, arguments: Sequence[Value], instead: Overrides | None = None) -> list[Value]:
    require(0 <= index < len(context.file.subgraphs), f"subgraph {index} does not exist")
    builder = Builder(context, index)
    dtypes = [builder.subgraph.tensors[tensor].dtype for tensor in builder.subgraph.inputs]
    require(dtypes == [value.dtype for value in arguments], f"subgraph {index} takes other inputs than it is given")
    builder.values = dict(zip(builder.subgraph.inputs, arguments, strict=True))
    context.depth += 1
    context.limits.check("subgraph_depth", context.depth, "the depth of nested subgraphs")
    for position, operator in enumerate(builder.subgraph.operators):
        if function := (instead or {}).get(position, LOWERINGS[operator.name].function):
            _lower_operator(builder, position, operator, function)
    context.depth -= 1
    return [builder.value(output) for output in builder.subgraph.outputs]


def _lower_operator(b: Builder, position: int, operator: Operator, function: Function | None = None) -> None:
    context, lowering = b.context, LOWERINGS[operator.name]
    context.operators += 1
    if context.operators > _MAX_UNROLLED_OPERATORS and not context.is_run:
        raise NeedsValueError
    b.operator, b.profile, types = operator, context.profile, lowering.types_of(operator, b.subgraph)
    b.merged = []
    b.options = defaultdict(int, operator.options if operator.options_type == lowering.options_type else {})
    try:
        with np.errstate(all="ignore"):  # scales overflow in float32 as they do in the runtimes
            while not _tried(b, function or lowering.function, types):
                b.profile = b.profile.fallback
    except BadValueError:
        raise
    except ModelError as error:
        raise ModelError(f"operator {position} ({operator.name}): {error}") from error.__cause__
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"operator {position} ({operator.name}): its tensors and options do not fit together"
        ) from error
    if not context.is_run:
        outputs = [b.values[index] for index in operator.outputs if index in b.values]
        context.visits.append(Visit(operator, b.subgraph, list(map(b.values.get, operator.inputs)), outputs, b.merged))
    if b.profile is REFERENCE and context.profile is not REFERENCE:
        context.approximated.add(operator.name)


def _tried(b: Builder, function: Function, types: Sequence[str]) -> bool:
    """What a declined attempt added to the graph is never read, and is pruned."""
    if not b.profile.takes(b.operator.name, types):
        return False
    try:
        function(b)
    except DeclinedError:
        return False
    return True
