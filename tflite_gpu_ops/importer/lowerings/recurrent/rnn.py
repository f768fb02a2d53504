"""The plain recurrent layers: the activation of a bias, and of products with the input and the last output."""

from dataclasses import replace

from ....ir.expr import FLOAT32, Expr
from ....ir.graph import Value
from ....ir.indexing import Shape
from ...builder import Builder, loaded
from ...checks import require
from ...table import FLOAT, lowers
from ..operands import require_type
from .activations import fused_activation
from .products import real_products
from .sequence import Cell, both_ways, scanned, steps_of

_INPUT, _WEIGHTS, _RECURRENT_WEIGHTS, _BIAS, _STATE, _AUXILIARY_INPUT, _AUXILIARY_WEIGHTS = range(7)
_TYPES = [("float32", weights, weights, "float32") for weights in ("float32", "int8", "uint8")]


@lowers("RNN", "RNNOptions", _TYPES)
@lowers("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNNOptions", _TYPES)
def rnn(b: Builder) -> None:
    require(len(b.operator.inputs) == 5, "it must have 5 inputs")
    b.define(_layer(b, False))


@lowers("BIDIRECTIONAL_SEQUENCE_RNN", "BidirectionalSequenceRNNOptions", _TYPES)
def bidirectional_rnn(b: Builder) -> None:
    """A second input without weights is the backward layer's own, but LiteRT reads it only if time is major."""
    has_weights, is_time_major = b.has(10), b.options["TimeMajor"]
    require(has_weights == b.has(11), "both directions or neither must have auxiliary weights")
    if has_weights and (is_time_major or b.tensor(1).type != "float32"):
        require(b.input(9).shape == b.input(0).shape, "LiteRT misreads an auxiliary input of another depth here")
    second = 9 if has_weights else None
    backward_input = 9 if b.has(9) and not has_weights and is_time_major else 0
    both_ways(b, _layer, [0, 1, 2, 3, 4, second, 10], [backward_input, 5, 6, 7, 8, second, 11])


def _layer(b: Builder, is_backward: bool) -> Value:
    steps = steps_of(b, is_backward)
    sources = {_WEIGHTS: _INPUT} | ({_AUXILIARY_WEIGHTS: _AUXILIARY_INPUT} if b.has(_AUXILIARY_WEIGHTS) else {})
    _check_shapes(b, steps.rows, sources)
    # LiteRT's two-way layer with quantized weights and time major goes over the sequence once for each of its steps.
    is_repeated = b.operator.name.startswith("BI") and steps.is_time_major and b.tensor(_WEIGHTS).type != "float32"
    rounds = steps.turns if is_repeated else 1
    b.limits.check("loop_turns", rounds * steps.turns, "the number of steps")
    activation = fused_activation(b)
    products = [real_products(b, b.input(source), [weights]) for weights, source in sources.items()]
    starts = b.fused(sum(map(loaded, products), b.load(_BIAS)), products[0].shape, FLOAT32)

    def step(start: Expr, output: Value) -> list[Value]:
        total = start + loaded(real_products(b, output, [_RECURRENT_WEIGHTS]))
        return [b.fused(activation(total), output.shape, output.dtype)]

    return scanned(b, replace(steps, rounds=rounds), [_STATE], Cell(starts, step))


def _check_shapes(b: Builder, rows: int, sources: dict[int, int]) -> None:
    units = b.input(_BIAS).operand.size
    require_type(b, FLOAT, _BIAS, _STATE, *sources.values())
    require_type(b, (b.tensor(_WEIGHTS).type,), _RECURRENT_WEIGHTS, *sources)
    needed: dict[int, Shape] = {_RECURRENT_WEIGHTS: (units, units), _BIAS: (units,), _STATE: (rows, units)}
    for weights, source in sources.items():
        depth = b.input(source).shape[-1]
        needed |= {weights: (units, depth), source: (*b.input(_INPUT).shape[:-1], depth)}
    for position, shape in needed.items():
        fits = b.input(position).shape == shape and 0 not in shape
        require(fits, f"{b.tensor(position).name!r} must have the shape {list(shape)}")
