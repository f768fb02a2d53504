"""Finds the steps that are a function of one byte and its channel, such as a batch norm, and tabulates them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .epilogue import values_by_byte
from .expansion import expanded
from .expr import INT32, Expr, param
from .indexing import affine, dense_axes, flat, index, load, pick, size_of, store, substituted, terms_of
from .operations import ConcatSlice, Fused, Move, Operand, Problem
from .regions import loads_in, reduced_axes
from .sums import LinearSum

_BYTES = np.int8, np.uint8


@dataclass(frozen=True, eq=False)
class ByteFunction:
    """`value` depends on the load `x`, on `channel` and on constants. A residual may be added to it."""

    problem: Problem
    value: Expr
    x: Expr
    channel: Expr
    source: ConcatSlice  # where the channels lie in x's tensor
    residual: Expr | None = None
    total: LinearSum | None = None

    @property
    def positions(self) -> list[int]:
        """Of x and of any residual, among the inputs."""
        return [read.value[0] for read in (self.x, self.residual) if read is not None]

    def tables(self, evaluate: Callable[[Problem, Sequence[np.ndarray]], list[np.ndarray]]) -> np.ndarray:
        """[256, channels], without the residual."""
        byte, dtype = index((self.channel.value.label[0] - 1,), 256), self.problem.output.dtype
        (value,) = substituted([self.value], {self.x: pick(values_by_byte(self.x.dtype).astype(self.x.dtype), byte)})
        region = Fused("tables", (store(0, flat([byte, self.channel]), value.cast(dtype)),))
        constants = [np.zeros(0, x.dtype) if x.constant is None else x.constant for x in self.problem.inputs]
        inputs = tuple(Operand(x.shape, x.dtype, shared=True) for x in constants)
        return evaluate(Problem(region, inputs, (Operand((256, self.source.run), dtype),)), constants)[0]


def byte_function(problem: Problem) -> ByteFunction | None:
    dtype, size = problem.output.dtype, problem.output.size
    op = expanded(problem) if dtype in _BYTES and isinstance(problem.operation, Fused | Move) else None
    if not op or len(op.stores) > 1 or reduced_axes(op.stores):
        return None
    place, value = op.stores[0].args
    if not (axes := dense_axes(place)):
        return None
    if (function := _of_one_byte(value, axes, problem)) or not (addition := _linear_sum(value)):
        return function
    total, a, b = addition
    residuals = {load(position, dtype, size, place) for position, x in enumerate(problem.inputs) if not x.shared}
    for term, other, each in (a, b, total), (b, a, total.swapped()):
        if other in residuals and term.is_within(dtype) and (function := _of_one_byte(term, axes, problem)):
            return replace(function, residual=other, total=each)
    return None


def _of_one_byte(value: Expr, axes: list[Expr], problem: Problem) -> ByteFunction | None:
    """The byte may come from a slice of channels."""
    reads = [read for read in loads_in([value]) if problem.inputs[read.value[0]].constant is None]
    if len(reads) != 1 or reads[0].dtype not in _BYTES or problem.inputs[reads[0].value[0]].shared:
        return None
    (x,), (*outer, channel) = reads, axes
    (place, *mask), (pitch, rest) = x.args, divmod(x.value[1], size_of(outer))
    source = ConcatSlice(channel.value.size, pitch, terms_of(place)[1])
    if mask or rest or place is not affine([(flat(outer), pitch), (channel, 1)], source.start):
        return None
    (without_x,) = substituted([value], {x: param(0, x.dtype)})
    return ByteFunction(problem, value, x, channel, source) if without_x.free <= {channel} else None


def _linear_sum(value: Expr) -> tuple[LinearSum, Expr, Expr] | None:
    """The record and the two terms, if `value` is what stages.py makes of a LinearSum."""
    products, numbers = _peeled(value, "minimum", "maximum", "add", "shift_right", "add")
    if not numbers or products.op != "add" or products.dtype != INT32:
        return None
    (a, first), (b, second) = (_peeled(product, "multiply") for product in products.args)
    high, low, zero_point, shift, offset = numbers
    return (LinearSum(first[0], second[0], offset, shift, (low, high), zero_point), a, b) if first and second else None


def _peeled(value: Expr, *operations: str) -> tuple[Expr, list[int]]:
    """What lies within these operations on int32, outermost first, and the param of each. None match, or all."""
    numbers = []
    for operation in operations:
        value = _uncast(value)
        if value.op != operation or value.dtype != INT32 or value.args[1].op != "param":
            return value, []
        numbers.append(int(value.args[1].number))
        value = value.args[0]
    return _uncast(value), numbers


def _uncast(value: Expr) -> Expr:
    """Without a cast that changes no value."""
    is_exact = value.op == "cast" and not value.is_float and value.args[0].is_within(value.dtype)
    return value.args[0] if is_exact else value
