"""Operators that write rows to the places that indices name.

A generated kernel cannot write to a place that is data, so each row of the result looks for its own updates. Where that
would cost the square of the input, torch scatters them instead.
"""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
import torch

from ...ir.expr import INT32, TRUE, Expr, constant, param, select, widened_dtype
from ...ir.graph import Value
from ...ir.indexing import Shape, affine, clipped, index, indices, offset_in
from ..builder import Builder, literal, loaded, loaded_at
from ..checks import require
from ..table import BYTES, FLOAT, INDICES, lowers, same
from .combiners import LARGEST, SUM, Combiner
from .operands import require_type, scalar

# A search may visit this many cells for each value that it reads or writes, or else this many in all.
_CELLS_A_VALUE, _FEW_CELLS = 4, 2**16
_UPDATE_AXIS = -3  # before those of the result, so that plain torch gathers whole rows
NO_ROW = -1


@lowers("SCATTER_ND", "", same((*FLOAT, *BYTES, *INDICES, "bool")), at=[1])
def scatter_nd(b: Builder) -> None:
    """Updates of one place are summed, as stored values."""
    picks, updates, shape = b.input(0), b.input(1), tuple(b.integers(2))
    require_type(b, ("int32",), 0, 2)
    *outer, depth = picks.shape
    fits = depth <= len(shape) and updates.shape == (*outer, *shape[depth:])
    require(fits, f"updates {list(updates.shape)} at indices {list(picks.shape)} do not fit {list(shape)}")
    count = math.prod(outer)
    rows = _checked_rows(b, picks, count, shape[:depth])
    updates = b.reshaped(updates, (count, math.prod(shape[depth:])))
    b.define(b.reshaped(scattered(b, SUM, constant(0, updates.dtype), math.prod(shape[:depth]), rows, updates), shape))


@lowers("SPARSE_TO_DENSE", "", same((*FLOAT, *BYTES, *INDICES), 2), at=[2, 3])
def sparse_to_dense(b: Builder) -> None:
    """The last value for a place wins."""
    picks, shape, values = b.input(0), tuple(b.integers(1)), b.input(2)
    require_type(b, INDICES, 0)
    count, depth = picks.shape if len(picks.shape) == 2 else (picks.operand.size, 1)
    fits = len(picks.shape) <= 2 and depth == len(shape) and values.shape in ((), (count,))
    require(fits, f"values {list(values.shape)} at indices {list(picks.shape)} do not fit {list(shape)}")
    rows = _checked_rows(b, picks, count, shape)
    updates = b.reshaped(b.broadcast(values, (count,)), (count, 1))
    b.define(b.reshaped(scattered(b, None, scalar(b, 3), math.prod(shape), rows, updates), shape))


def _checked_rows(b: Builder, picks: Value, count: int, sizes: Shape) -> Value:
    b.limits.check_tensor("the result", sizes, 1)
    (update,) = indices([count])
    coordinates = [loaded_at(picks, affine([(update, len(sizes))], axis)) for axis in range(len(sizes))]
    row = row_at(coordinates, sizes)
    b.fail_where(row == NO_ROW, f"an index is outside {list(sizes)}")
    return b.fused(row, (count,), INT32)


def row_at(coordinates: Sequence[Expr], sizes: Sequence[int]) -> Expr:
    """The number of the row with these coordinates, or NO_ROW if one of them is out of range."""
    pairs = list(zip(coordinates, sizes, strict=True))
    inside = functools.reduce(operator.and_, ((at >= 0) & (at < param(size, INT32)) for at, size in pairs), TRUE)
    return select(inside, offset_in(sizes, [clipped(*pair) for pair in pairs]), NO_ROW)


def scattered(b: Builder, combiner: Combiner | None, start: Expr, height: int, rows: Value, updates: Value) -> Value:
    """A matrix that starts as `start`, and whose row `rows[i]` takes in `updates[i]`.

    With no combiner, the last update of a row replaces it.
    """
    count, width = updates.shape
    shape = height, width
    b.limits.check_tensor("the result", shape, updates.dtype.itemsize)
    if 0 in (count, *shape):
        return b.fused(start, shape, updates.dtype)
    most_cells = max(_CELLS_A_VALUE * (height + count) * width, _FEW_CELLS)
    if combiner is not None:
        return b.fused(
            combiner.pair(start, _totals(b, combiner, height, rows, updates, most_cells)), shape, updates.dtype
        )
    numbers = literal(np.arange(count, dtype=INT32)[:, None])
    last = loaded(b.fused(_totals(b, LARGEST, height, rows, numbers, most_cells), (height, 1), INT32))
    update = loaded_at(updates, offset_in(updates.shape, (clipped(last, count), indices(shape)[1])))
    return b.fused(select(last >= 0, update, start), shape, updates.dtype)


def _totals(b: Builder, combiner: Combiner, height: int, rows: Value, updates: Value, most_cells: int) -> Expr:
    """For each row, its updates combined, or the identity if it has none."""
    count, width = updates.shape
    row, column = indices((height, width))
    most_candidates = most_cells // (height * width)
    if rows.constant is not None and (members := _members(rows.constant, height, most_candidates)) is not None:
        member = loaded_at(literal(members), offset_in(members.shape, (row, index((_UPDATE_AXIS,), members.shape[1]))))
        candidate, is_own = clipped(member, count), member >= 0
    elif count <= most_candidates:
        candidate = index((_UPDATE_AXIS,), count)
        is_own = loaded_at(rows, candidate) == row
    else:
        identity = combiner.identity(widened_dtype(updates.dtype))
        function = functools.partial(_torch_totals, combiner.name, identity, height)
        return loaded(b.extern(function, [rows, updates], (height, width), widened_dtype(updates.dtype)))
    update = loaded_at(updates, offset_in(updates.shape, (candidate, column)))
    return combiner.reduce(
        select(is_own, update, constant(combiner.identity(update.dtype), update.dtype)), _UPDATE_AXIS
    )


def _members(rows: np.ndarray, height: int, most: int) -> np.ndarray | None:
    """For each row the numbers of its updates, filled up with -1. None if some row has more than `most`."""
    kept = np.flatnonzero(rows != NO_ROW)
    kept = kept[rows[kept].argsort(kind="stable")]
    owners = rows[kept]
    ranks = np.arange(len(kept)) - owners.searchsorted(owners)
    longest = int(ranks.max(initial=0)) + 1
    if longest > most:
        return None
    members = np.full((height, longest), -1, INT32)
    members[owners, ranks] = kept
    return members


def _torch_totals(name: str, identity: float, height: int, rows: torch.Tensor, updates: torch.Tensor) -> torch.Tensor:
    """Floats are joined in float64, so that the order of a GPU's atomic additions does not show."""
    terms = updates.double() if updates.is_floating_point() else updates.long()
    if updates.is_floating_point() and name in ("amax", "amin"):
        terms = terms.masked_fill(terms.isnan(), identity)
    places = torch.where(rows == NO_ROW, height, rows).long()[:, None].expand(terms.shape)
    return terms.new_full((height + 1, terms.shape[1]), identity).scatter_reduce(0, places, terms, name)[:height]
