"""Prints a fused operation as a kernel. The Triton and C printers add their syntax.

A kernel has rows, which include the samples, and perhaps columns. A pointwise kernel computes each cell by itself.
A row kernel reduces over the columns, in a pass for each round of reductions, and stores in a last pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..ir.epilogue import ACCUMULATOR
from ..ir.expr import INT32, INT64, REDUCTIONS, Expr, Table, constant, dtype_range, walk_until
from ..ir.indexing import (
    ZERO,
    affine,
    axes_in,
    divided,
    index,
    load,
    rewritten,
    size_of,
    store,
    terms_of,
    unravelled,
)
from ..ir.operations import Problem
from ..ir.regions import Stores, loads_in, reduced_axes
from .spec import MAX_TENSOR_BYTES, Argument, Input, Output, Scratch
from .staging import next_reductions

SAMPLE = index((-(2**10),), MAX_TENSOR_BYTES)


class Generated(str):
    """Source text, where a launch otherwise names a file."""

    __slots__ = ()


class Memory(NamedTuple):
    """What a kernel loads from or stores to."""

    source: Input | Output | Scratch | Table
    dtype: np.dtype

    @property
    def argument(self) -> Argument:
        return self.source.array if isinstance(self.source, Table) else self.source


class Grid(NamedTuple):
    """Expressions in terms of a row and a column, with each tensor as its `Memory`."""

    roots: tuple[Expr, ...]
    rows: int  # of one sample
    columns: int
    row: Expr
    column: Expr


def grid_of(roots: Sequence[Expr], problem: Problem, inner: Sequence[Expr] = ()) -> Grid:
    """The `inner` axes are the columns."""
    outer = [axis for axis in axes_in(roots) if axis not in set(inner)]
    row, column = index((0,), size_of(outer) * SAMPLE.value.size), index((1,), size_of(inner))
    located = rewritten(roots, lambda node, new: _located(node, new, problem))
    return Grid(
        unravelled(located, ([SAMPLE, *outer], row), (inner, column)), size_of(outer), size_of(inner), row, column
    )


def grid_of_sample(roots: Sequence[Expr], problem: Problem, inner: Sequence[Expr], given: Container[Expr]) -> Grid:
    """For a block that has one sample to itself. SAMPLE and the `given` axes are neither rows nor columns."""
    outer = [axis for axis in axes_in(roots) if axis not in set(inner) and axis not in given]
    row, column = index((0,), size_of(outer)), index((1,), size_of(inner))
    located = rewritten(roots, lambda node, new: _located(node, new, problem))
    return Grid(unravelled(located, (outer, row), (inner, column)), size_of(outer), size_of(inner), row, column)


def tile_grid(root: Expr, problem: Problem, row: Expr, column: Expr) -> Grid:
    """For a function of a tile. The sample and any other axes stay as they are."""
    located = rewritten([root], lambda node, new: _located(node, new, problem))
    return Grid(located, size_of(row.free), size_of(column.free), row, column)


def _located(node: Expr, new: Mapping[Expr, Expr], problem: Problem) -> Expr | None:
    """A load or a store in the tensor of the whole batch."""
    if node.op not in ("load", "store"):
        return None
    place, *rest = (new[x] for x in node.args)
    key = node.value[0] if node.op == "load" else node.value
    if key is ACCUMULATOR:
        return Expr("accumulator", node.dtype, (SAMPLE,))
    memory, step = _memory(key, node.op == "store", problem)
    place = affine([(SAMPLE, step), (place, 1)])
    if node.op == "load":
        return load(memory, node.dtype, step * SAMPLE.value.size or node.value[1], place, *rest)
    if isinstance(key, int) and (slot := problem.slots.get(key)):
        run, within_run = divided(place, slot.run)
        place = affine([(run, slot.pitch), (within_run, 1)], slot.start)
    return store(memory, place, *rest)


def _memory(key: Hashable, is_written: bool, problem: Problem) -> tuple[Memory, int]:
    """With the distance between samples."""
    if isinstance(key, Table):
        return Memory(key, key.array.dtype), 0
    if isinstance(key, Scratch):
        return Memory(key, key.dtype), 0 if key.shared else key.size
    assert isinstance(key, int)
    operand = (problem.outputs if is_written else problem.inputs)[key]
    return Memory((Output if is_written else Input)(key), operand.dtype), 0 if operand.shared else operand.size


def has_rows_inside(stores: Stores) -> bool:
    """Whether a reduction's neighbours in memory belong to other rows. Its largest load decides."""
    inner = set(reduced_axes(stores))
    loads = [node for node in loads_in(stores) if node.args[0].free & inner]
    largest = max(loads, key=lambda node: node.value[1] * node.dtype.itemsize, default=None)
    terms = {} if largest is None else terms_of(largest.args[0])[0]
    return any(abs(stride) == 1 and not atom.free & inner for atom, stride in terms.items())


def identity_of(reduction: Expr) -> Expr:
    low, high = dtype_range(reduction.dtype)
    return constant({"sum": 0, "product": 1, "largest": low, "least": high}[reduction.op], reduction.dtype)


def is_wide_product(node: Expr) -> bool:
    """Whether it has 64 bits, but its factors 32."""
    return node.op == "multiply" and node.dtype == INT64 and all(factor.is_within(INT32) for factor in node.args)


class Printer(ABC):
    """Params reach the text as words: int32 values that hold their bits."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.lines: list[str] = []
        self._names = {grid.row: "row"} | ({} if grid.column is ZERO else {grid.column: "column"})
        self._variables = 0

    def print_stores(self) -> None:
        stores = self.grid.roots
        while reductions := next_reductions(stores, self._names):
            terms = [node.args[0] for node in reductions]
            self._hoist(terms)
            totals = [self.start_reduction(node) for node in reductions]
            outside = self._enter_loop()
            for node, total, term in zip(reductions, totals, terms, strict=True):
                self.accumulate(node, total, self.name(term))
            self._leave_loop(outside)
            for node, total in zip(reductions, totals, strict=True):
                self._names[node] = self.finish_reduction(node, total)
        for node in stores:
            if not self.varies_by_column(node):
                self.store(node, *map(self.name, node.args))
        if along_rows := [node for node in stores if self.varies_by_column(node)]:
            self._hoist([x for node in along_rows for x in node.args])
            outside = self._enter_loop()
            # Stores come last, so that no load waits for one.
            for node, operands in [(node, list(map(self.name, node.args))) for node in along_rows]:
                self.store(node, *operands)
            self._leave_loop(outside)

    def name(self, root: Expr) -> str:
        """Prints what the node still needs. Each use of a param gets a word, so no text shows that two are equal."""
        if root.op == "param":
            words = np.frombuffer(root.value[0], np.int32).tolist()
            return self.param(root.dtype, [self.word(word) for word in words])
        if root.op == "constant":
            return self.constant(root)
        for node in () if root in self._names else walk_until([root], self._names):
            if node.op not in ("param", "constant"):
                self._names[node] = self.assign(node.dtype, self.text(node, list(map(self.name, node.args))))
        return self._names[root]

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def varies_by_column(self, node: Expr) -> bool:
        return self.grid.column in node.free

    def _hoist(self, roots: Iterable[Expr]) -> None:
        for node in walk_until(roots, self._names):
            if not self.varies_by_column(node) and node.op not in ("param", "constant", *REDUCTIONS):
                self.name(node)

    def _enter_loop(self) -> dict[Expr, str] | None:
        return dict(self._names) if self.begin_loop() else None

    def _leave_loop(self, outside: dict[Expr, str] | None) -> None:
        if outside is not None:
            self.end_loop()
            self._names = outside

    @abstractmethod
    def word(self, number: int) -> str: ...

    @abstractmethod
    def constant(self, node: Expr) -> str: ...

    @abstractmethod
    def param(self, dtype: np.dtype, words: list[str]) -> str:
        """The low word is first."""

    @abstractmethod
    def text(self, node: Expr, operands: list[str]) -> str: ...

    @abstractmethod
    def assign(self, dtype: np.dtype, text: str) -> str:
        """Gives the new variable."""

    @abstractmethod
    def store(self, node: Expr, place: str, value: str) -> None: ...

    @abstractmethod
    def begin_loop(self) -> bool:
        """Over the columns. Gives False if the kernel holds all of them at once."""

    @abstractmethod
    def end_loop(self) -> None: ...

    @abstractmethod
    def start_reduction(self, node: Expr) -> str: ...

    @abstractmethod
    def accumulate(self, node: Expr, total: str, term: str) -> None: ...

    @abstractmethod
    def finish_reduction(self, node: Expr, total: str) -> str: ...
