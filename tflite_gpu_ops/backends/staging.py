"""Splits the reductions of a fused operation over several launches, where its rows are too few to fill a GPU."""

from collections.abc import Container, Sequence

from ..ir.expr import REDUCTIONS, Expr, ordered, walk, walk_until, widened_dtype
from ..ir.indexing import axes_in, flat, index, load, size_of, split_axis, store, substituted, terms_of
from ..ir.regions import Stores, loads_in, reduced_axes
from .spec import Scratch

_LEAST_PART = 8  # terms


def next_reductions(roots: Sequence[Expr], done: Container[Expr] = ()) -> list[Expr]:
    """Those that need no other reduction but the `done` ones."""
    waiting: set[Expr] = set()
    ready = []
    for node in walk_until(roots, done):
        waits = any(x in waiting for x in node.args)
        if node.op in REDUCTIONS and not waits:
            ready.append(node)
        if node.op in REDUCTIONS or waits:
            waiting.add(node)
    return ready


def staged(stores: Stores, parts: int, interleaves: bool) -> list[Stores]:
    """Each round of reductions becomes a launch over up to `parts` parts of a row, and one that joins the parts.

    A part is a run of neighbouring terms, unless the parts interleave.
    """
    stores, part_axes = _with_part_axes(stores, parts, interleaves)
    if not part_axes:
        return [stores]
    axes, launches = frozenset(reduced_axes(stores)), []
    inner = ordered(axes - set(part_axes))
    while reductions := next_reductions(stores):
        partial, joined = [], {}
        for node in reductions:
            term = Expr(node.op, node.dtype, (node.args[0], *inner))
            written, read = _through_scratch(term, ordered(node.free | set(part_axes)))
            partial.append(written)
            joined[node] = Expr(node.op, node.dtype, (read, *part_axes))
        stores = substituted(stores, joined)
        finished, carried = _of_rows_alone(stores, set(joined.values()), axes)
        pairs = {node: _through_scratch(node, ordered(node.free)) for node in carried}
        launches += [_in_memory_order(tuple(partial)), (*finished, *(written for written, _ in pairs.values()))]
        left = (x for x in stores if x not in set(finished))
        stores = substituted(left, {node: read for node, (_, read) in pairs.items()})
    return [*launches, stores] if stores else launches


def _in_memory_order(stores: Stores) -> Stores:
    """Extremes are the same in any order, so they walk along a transposed tensor as it lies."""
    loads, axes = loads_in(stores), reduced_axes(stores)
    if len(loads) != 1 or any(node.op in ("sum", "product") for node in walk(stores)):
        return stores
    strides, label = terms_of(loads[0].args[0])[0], max(axis.value.label for axis in axes_in(stores))
    by_stride = enumerate(sorted(axes, key=lambda axis: -abs(strides.get(axis, 0))))
    return substituted(stores, {axis: index((*label, rank), axis.value.size) for rank, axis in by_stride})


def _with_part_axes(stores: Stores, parts: int, interleaves: bool) -> tuple[Stores, list[Expr]]:
    """With the axes that count the parts, for which one may be split."""
    axes, part_axes = reduced_axes(stores), []
    parts = min(parts, size_of(axes) // _LEAST_PART)
    for axis in reversed(axes) if interleaves else axes:
        size = axis.value.size
        taken = max((n for n in range(1, min(parts, size) + 1) if size % n == 0), default=1)
        parts //= taken
        if taken == size:
            part_axes.append(axis)
        elif taken > 1:
            halves = split_axis(axis, (size // taken, taken) if interleaves else (taken, size // taken))
            return substituted(stores, {axis: flat(halves)}), [*part_axes, halves[interleaves]]
    return stores, part_axes


def _of_rows_alone(stores: Stores, reductions: set[Expr], axes: frozenset[Expr]) -> tuple[list[Expr], list[Expr]]:
    """What follows from these reductions once for each row: whole stores, and the nodes that later launches read."""
    follows, waits = set(reductions), set[Expr]()
    carried: dict[Expr, None] = {}
    for node in walk_until(stores, reductions):
        if node.op in REDUCTIONS or node.free & axes or any(x in waits for x in node.args):
            waits.add(node)
            carried |= dict.fromkeys(x for x in node.args if x in follows)
        elif any(x in follows for x in node.args):
            follows.add(node)
    return [x for x in stores if x not in waits], list(carried)


def _through_scratch(node: Expr, axes: Sequence[Expr]) -> tuple[Expr, Expr]:
    """A store of the node, and the load that gives it back."""
    scratch = Scratch(size_of(axes), widened_dtype(node.dtype))
    written = store(scratch, flat(axes), node.cast(scratch.dtype))
    return written, load(scratch, scratch.dtype, scratch.size, flat(axes)).cast(node.dtype)
