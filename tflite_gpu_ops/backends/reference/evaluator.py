"""Evaluates expressions in torch.

A node's tensor has the samples and then a dimension for every axis, of size 1 where the node does not vary along it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...ir.expr import REDUCTIONS, Expr, Table, walk_until
from ...ir.indexing import affine, axes_in, dense_axes, size_of, terms_of
from ...tensors import torch_dtype
from ..primitives import primitive_of

Tensor = torch.Tensor
Inputs = Mapping[Any, Tensor]  # by the keys that the loads name
# It gets the inputs, and the tensors of the nodes that it needs.
Step = Callable[..., Tensor]


class Evaluator:
    """An input leads with the samples, or with 1 if all share it. It may be a torch.fx proxy."""

    has_contiguous_inputs = True

    def __init__(
        self, roots: Sequence[Expr], constant: Callable[[np.ndarray], Tensor], axes: Sequence[Expr] = ()
    ) -> None:
        self._roots, self._constant = roots, constant
        self._axes = list(axes) or axes_in(roots)
        self._dimensions = {axis: dimension for dimension, axis in enumerate(self._axes, 1)}
        planned = functools.cache(self._planned)
        self._steps = [(node, *planned(node)) for node in walk_until(roots, (), lambda node: planned(node)[1])]
        last_uses = {x: node for node, _, needs in self._steps for x in needs}
        self._dead_after: dict[Expr, list[Expr]] = {node: [] for node, _, _ in self._steps}
        for x in last_uses.keys() - set(roots):
            self._dead_after[last_uses[x]].append(x)

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        values: dict[Expr, Tensor] = {}
        for node, step, needs in self._steps:
            values[node] = step(inputs, *(values[x] for x in needs))
            for x in self._dead_after[node]:
                del values[x]
        return [values[root] for root in self._roots]

    def viewed(self, x: Tensor, size: int, place: Expr) -> Tensor:
        """`x` at a place that is a sum of axes. Negative strides make a copy."""
        strides, start = terms_of(place)
        sizes = self._sizes(place)
        if self._is_in_order(place, size):
            return x.reshape(-1, *sizes)
        if not strides:
            return x.reshape(-1, size)[:, start].reshape(-1, *sizes)
        backwards = [axis for axis in strides if strides[axis] < 0]
        start += sum((axis.value.size - 1) * strides[axis] for axis in backwards)
        steps = (abs(strides.get(axis, 0)) for axis in self._axes)
        view = x.as_strided((x.numel() // size, *sizes), (size, *steps), x.storage_offset() + start)
        return view.flip([self._dimensions[axis] for axis in backwards]) if backwards else view

    def function(self, node: Expr) -> Callable[..., Tensor]:
        """Of the tensors of the node's operands."""
        match node.op:
            case "cast":
                return lambda x: x.to(torch_dtype(node.dtype))
            case "bitcast":
                return lambda x: x.view(torch_dtype(node.dtype))
            case "affine":
                return functools.partial(_affine, *node.value)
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
            array = np.arange(node.value.size).reshape(1, *self._sizes(node)) if node.free else np.array(node.number)
            tensor = self._constant(array)
            return lambda _: tensor, ()
        if node.op == "load":
            return self._planned_load(node)
        if node.op in REDUCTIONS:
            return lambda _, terms: self._reduced(node, terms), node.args[:1]
        function = self.function(node)
        return lambda _, *operands: function(*operands), node.args

    def _planned_load(self, node: Expr) -> tuple[Step, tuple[Expr, ...]]:
        (source, size), (place, *mask) = node.value, node.args
        table = self._constant(source.array[None]) if isinstance(source, Table) else None

        def tensor(inputs: Inputs) -> Tensor:
            return inputs[source] if table is None else table

        is_strided = not mask and all(atom.op == "index" for atom in terms_of(place)[0])
        if is_strided and (self.has_contiguous_inputs or not place.free or self._is_in_order(place, size)):
            return lambda inputs: self.widened(node, self.viewed(tensor(inputs), size, place)), ()
        run, row = self._rows(place, size)
        shape = size // size_of(run), *(axis.value.size for axis in run)

        def gathered(inputs: Inputs, at: Any) -> Tensor:
            x = tensor(inputs).reshape(-1, *shape)
            at = self._ranked(row, at.clamp(0, shape[0] - 1) if mask else at)
            at = at.flatten(-1 - len(run))  # it does not vary along the run
            if table is not None:
                return self.widened(node, x[0][at])
            samples = torch.arange(x.shape[0], device=x.device).reshape(-1, *(1,) * (len(self._axes) - len(run)))
            return self.widened(node, x[samples, at])

        return gathered, (row,)

    def widened(self, node: Expr, loaded: Tensor) -> Tensor:
        """Floats may be stored in 16 bits."""
        return loaded.to(torch_dtype(node.dtype))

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


def _affine(coefficients: Sequence[int], offset: int, *atoms: Tensor) -> Tensor:
    """Indices are int64 here, since plain torch also serves the tensors that 32 bits cannot index."""
    terms = (atom.long() * coefficient for atom, coefficient in zip(atoms, coefficients, strict=True))
    return functools.reduce(torch.add, terms, next(terms) + offset)
