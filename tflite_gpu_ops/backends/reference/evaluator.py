"""Evaluates expressions in torch.

A node's tensor has the samples and then a dimension for every axis, of size 1 where the node does not vary along it.
"""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...ir.expr import INT32, INT64, REDUCTIONS, Expr, Table, walk_until
from ...ir.indexing import affine, axes_in, dense_axes, size_of, terms_of
from ...tensors import torch_dtype
from ..kernel import Launch
from ..primitives import primitive_of

Tensor = torch.Tensor
Inputs = Mapping[Any, Tensor]  # by the keys that the loads name
# It gets the inputs, and the tensors of the nodes that it needs.
Step = Callable[..., Tensor]
_WITH_OUT = {
    "add",
    "subtract",
    "multiply",
    "divide",
    "maximum",
    "minimum",
    "and",
    "or",
    "xor",
    "shift_left",
    "shift_right",
}
_WITH_OUT |= {"clip", "rint", "exp", "sigmoid", "tanh"}
_MOST_KNOWN = 2**16  # values of a node that is computed once and kept


class Evaluator:
    """An input leads with the samples, or with 1 if all share it. Those that are `spare` may be overwritten."""

    is_recorded = False  # its tensors are torch.fx proxies, which have no strides and must not be overwritten

    def __init__(
        self,
        roots: Sequence[Expr],
        constant: Callable[[np.ndarray], Tensor],
        axes: Sequence[Expr] = (),
        spare: Container[Any] = (),
    ) -> None:
        self._roots, self._constant = roots, constant
        self._axes = list(axes) or axes_in(roots)
        self._dimensions = {axis: dimension for dimension, axis in enumerate(self._axes, 1)}
        planned = functools.cache(self._planned)
        nodes = walk_until(roots, (), lambda node: planned(node)[1])
        last_uses = {x: node for node in nodes for x in planned(node)[1]} | dict.fromkeys(roots)
        viewed = {node.args[0] for node in nodes if node.op == "bitcast"}
        self._known: dict[Expr, Tensor] = {}
        self._steps, self._plain_steps = [], []
        for node in nodes:
            step, needs = planned(node)
            if self._is_known(node, needs):
                self._known[node] = step({}, *(self._known[x] for x in needs))
                continue
            self._plain_steps.append((node, step, needs))
            dead = [x for x in dict.fromkeys(needs) if last_uses[x] is node and x not in self._known]
            reusable = (x for x in dead if x not in viewed and _is_own(x, spare) and x.free == node.free)
            if not self.is_recorded and node.op in _WITH_OUT and (x := next(reusable, None)) is not None:
                step = functools.partial(_overwriting, step, [each is x for each in needs].index(True))
            self._steps.append((node, step, needs, dead))

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        values = dict(self._known)
        for node, step, needs, dead in self._steps:
            values[node] = step(inputs, *[values[x] for x in needs])
            for x in dead:
                del values[x]
        return [values[root] for root in self._roots]

    def bound(self, inputs: Inputs) -> tuple[list[Launch], list[Tensor]]:
        """For inputs that are overwritten again and again: launches that update the results, and those results.

        Every node keeps its tensor, so a view is made only once.
        """
        values, launches = dict(self._known), list[Launch]()
        for node, step, needs in self._plain_steps:
            operands = [values[x] for x in needs]
            values[node] = y = step(inputs, *operands)
            if _storage(y) in map(_storage, (*inputs.values(), *operands)):
                continue
            if node.op == "cast":
                launches.append(functools.partial(y.copy_, operands[0]))
            elif node.op in _WITH_OUT:
                launches.append(functools.partial(step, inputs, *operands, out=y))
            else:
                launches.append(functools.partial(_recomputed, y, step, inputs, *operands))
        return launches, [values[root] for root in self._roots]

    def view(self, size: int, place: Expr) -> Callable[[Tensor], Tensor]:
        """Of a tensor at a place that is a sum of axes. Negative strides make a copy."""
        strides, start = terms_of(place)
        sizes = self._sizes(place)
        if self._is_in_order(place, size):
            return lambda x: x.reshape(-1, *sizes)
        if not strides:
            return lambda x: x.reshape(-1, size)[:, start].reshape(-1, *sizes)
        backwards = [axis for axis in strides if strides[axis] < 0]
        first = start + sum((axis.value.size - 1) * strides[axis] for axis in backwards)
        steps = size, *(abs(strides.get(axis, 0)) for axis in self._axes)
        flipped = [self._dimensions[axis] for axis in backwards]

        def strided(x: Tensor) -> Tensor:
            view = x.as_strided((x.numel() // size, *sizes), steps, x.storage_offset() + first)
            return view.flip(flipped) if flipped else view

        return strided

    def function(self, node: Expr) -> Callable[..., Tensor]:
        """Of the tensors of the node's operands."""
        match node.op:
            case "cast":
                return lambda x: x.to(torch_dtype(node.dtype), copy=not self.is_recorded)
            case "bitcast":
                return lambda x: x.view(torch_dtype(node.dtype))
            case "affine":
                return functools.partial(_affine, _index_dtype(node), *node.value)
            case "floor_divide":
                return lambda x: x // node.value
            case "modulo":
                return lambda x: x % node.value
            case "within":
                return lambda x: (x >= 0) & (x < node.value)
        return primitive_of(node).torch

    def summed(self, terms: Tensor, dimensions: list[int]) -> Tensor:
        """Floats are summed in float64, so that their order does not show."""
        return terms.sum(dimensions, True, dtype=torch.float64 if terms.is_floating_point() else None).to(terms.dtype)

    def _planned(self, node: Expr) -> tuple[Step, tuple[Expr, ...]]:
        if node.op in ("constant", "param", "index"):
            array = (
                np.arange(node.value.size, dtype=_index_dtype(node)).reshape(1, *self._sizes(node))
                if node.free
                else np.array(node.number)
            )
            tensor = self._constant(array)
            return lambda _: tensor, ()
        if node.op == "load":
            return self._planned_load(node)
        if node.op in REDUCTIONS:
            return lambda _, terms: self._reduced(node, terms), node.args[:1]
        if not self.is_recorded and (clamp := _as_clamp(node)):
            x, low, high = clamp
            return lambda _, x, **out: torch.clamp(x, low, high, **out), (x,)
        if not self.is_recorded and node.op == "select" and node.dtype.kind == "u" and node.dtype.itemsize > 1:
            return lambda _, *operands: _where_unsigned(*operands), node.args
        function = self.function(node)
        return lambda _, *operands, **out: function(*operands, **out), node.args

    def _is_known(self, node: Expr, needs: Sequence[Expr]) -> bool:
        is_input = node.op == "load" and not isinstance(node.value[0], Table)
        is_small = not needs or size_of(node.free) <= _MOST_KNOWN
        return not (self.is_recorded or is_input) and is_small and all(x in self._known for x in needs)

    def _planned_load(self, node: Expr) -> tuple[Step, tuple[Expr, ...]]:
        (source, size), (place, *mask) = node.value, node.args
        table = self._constant(source.array[None]) if isinstance(source, Table) else None

        def tensor(inputs: Inputs) -> Tensor:
            return inputs[source] if table is None else table

        is_strided = not mask and all(atom.op == "index" for atom in terms_of(place)[0])
        if is_strided and (not self.is_recorded or not place.free or self._is_in_order(place, size)):
            view = self.view(size, place)
            return lambda inputs: self.widened(node, view(tensor(inputs))), ()
        run, row = self._rows(place, size)
        shape = size // size_of(run), *(axis.value.size for axis in run)
        outer = self._sizes(row)[: len(self._axes) - len(run)]

        def gathered(inputs: Inputs, at: Any) -> Tensor:
            x, at = tensor(inputs).reshape(-1, *shape[1:]), at.clamp(0, shape[0] - 1) if mask else at
            if table is None and (self.is_recorded or x.shape[0] > shape[0]):
                firsts = torch.arange(0, x.shape[0], shape[0], device=x.device)  # of each sample's rows
                at = firsts.reshape(-1, 1) + at.reshape(-1, math.prod(outer))
            rows = _rows_at(x, at.reshape(-1), node.dtype)
            return self.widened(node, rows.reshape(-1, *outer, *shape[1:]))

        return gathered, (row,)

    def widened(self, node: Expr, loaded: Tensor) -> Tensor:
        """Floats may be stored in 16 bits."""
        return loaded.float() if node.is_float and loaded.itemsize == 2 else loaded

    def _rows(self, place: Expr, size: int) -> tuple[list[Expr], Expr]:
        """The last axes along which a gather takes whole rows, and which row it takes."""
        (terms, start), run = terms_of(place), list[Expr]()
        for axis in reversed(self._axes):
            others = {atom: k for atom, k in terms.items() if atom is not axis}
            length = axis.value.size
            is_whole = not any(number % length for number in (*others.values(), start, size))
            if terms.get(axis) != 1 or not is_whole or any(axis in atom.free for atom in others):
                break
            terms, start, size = {atom: k // length for atom, k in others.items()}, start // length, size // length
            run.insert(0, axis)
        return run, affine(terms.items(), start)

    def _reduced(self, node: Expr, terms: Any) -> Tensor:
        over = frozenset().union(*(x.free for x in node.args[1:]))
        dimensions = sorted(self._dimensions[axis] for axis in over)
        if not over <= node.args[0].free:
            terms = self._ranked(node.args[0], terms).expand(
                -1, *(x.value.size if x in over else -1 for x in self._axes)
            )
        if node.op == "sum":
            return self.summed(terms, dimensions)
        if node.op == "product":
            return functools.reduce(lambda x, at: x.prod(at, True), dimensions, terms).to(terms.dtype)
        return (torch.amax if node.op == "largest" else torch.amin)(terms, dimensions, True)

    def _sizes(self, node: Expr) -> list[int]:
        return [axis.value.size if axis in node.free else 1 for axis in self._axes]

    def _ranked(self, node: Expr, x: Tensor) -> Tensor:
        """A number has no dimensions until it needs them."""
        return x if node.free else x.reshape(-1, *self._sizes(node))

    def _is_in_order(self, place: Expr, size: int) -> bool:
        axes = dense_axes(place)
        if axes is None or size_of(axes) != size:
            return False
        dimensions = [self._dimensions[axis] for axis in axes]
        return dimensions == sorted(dimensions)


def _where_unsigned(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """torch 2.11 has no `where` for unsigned types wider than a byte."""
    signed = getattr(torch, f"int{8 * a.itemsize}")
    return torch.where(condition, a.view(signed), b.view(signed)).view(a.dtype)


def _rows_at(x: Tensor, at: Tensor, dtype: np.dtype) -> Tensor:
    """torch selects from no vector of uint16 or uint32."""
    if dtype.kind != "u" or dtype.itemsize == 1:
        return x.index_select(0, at)
    return x.view(torch_dtype(np.dtype(f"i{dtype.itemsize}"))).index_select(0, at).view(torch_dtype(dtype))


def _is_own(node: Expr, spare: Container[Any]) -> bool:
    """Whether no one else sees the node's tensor."""
    return node.value[0] in spare if node.op == "load" else node.op != "bitcast"


def _overwriting(step: Step, position: int, inputs: Inputs, *operands: Tensor) -> Tensor:
    """On a CPU a new tensor costs about as much as the arithmetic."""
    out = operands[position]
    dtype, samples = out.dtype, out.shape[:1]
    for x in operands:
        if x is not out and (x.dtype is not dtype or x.shape[:1] > samples):
            return step(inputs, *operands)
    return step(inputs, *operands, out=out)


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _recomputed(y: Tensor, step: Step, inputs: Inputs, *operands: Tensor) -> None:
    y.copy_(step(inputs, *operands))


def _as_clamp(node: Expr) -> tuple[Expr, float, float] | None:
    """An operand, and two numbers that bound it."""
    if node.op == "clip":
        x, low, high = node.args
    elif node.op == "minimum" and node.args[0].op == "maximum":
        (x, low), high = node.args[0].args, node.args[1]
    else:
        return None
    return (x, low.number.item(), high.number.item()) if {low.op, high.op} <= {"constant", "param"} else None


def _index_dtype(node: Expr) -> np.dtype:
    """Plain torch also serves the tensors that 32 bits cannot index."""
    return INT32 if node.is_within(INT32) else INT64


def _affine(dtype: np.dtype, coefficients: Sequence[int], offset: int, *atoms: Tensor) -> Tensor:
    terms = (atom.to(torch_dtype(dtype)) * k for atom, k in zip(atoms, coefficients, strict=True))
    return functools.reduce(torch.add, terms, next(terms) + offset)
