"""A region is the stores of one kernel. Their axes are its loops, and all its reductions are over the same ones.

Each store writes a whole tensor, at a place that is `flat` of all the axes or of those that are not reduced.
Loads and stores name their tensors by any key: a position in a `Fused`, and a value while regions are merged.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from .expr import REDUCTIONS, TRUE, Expr, Table, ordered, walk
from .indexing import (
    INDEX_OPS,
    axes_in,
    dense_axes,
    flat,
    load,
    rewritten,
    size_of,
    split_axis,
    store,
    substituted,
    unravelled,
    without_divisions,
)

Stores = tuple[Expr, ...]
_FREE_OF_COST = {*INDEX_OPS, "constant", "param", "store", "within"}


def loads_in(roots: Iterable[Expr]) -> list[Expr]:
    """But for those of tables."""
    return [node for node in walk(roots) if node.op == "load" and not isinstance(node.value[0], Table)]


def sources_of(roots: Iterable[Expr]) -> list:
    return list(dict.fromkeys(node.value[0] for node in loads_in(roots)))


def reduced_axes(stores: Iterable[Expr]) -> list[Expr]:
    reduction = next((node for node in walk(stores) if node.op in REDUCTIONS), None)
    return [] if reduction is None else ordered(frozenset().union(*(x.free for x in reduction.args[1:])))


def cost_of(roots: Iterable[Expr]) -> int:
    return sum(node.op not in _FREE_OF_COST for node in walk(roots))


def bytes_of_a_cell(stores: Stores) -> int:
    """Of the widest load that a reduction makes for each term, or with none, that the region makes."""
    inner = set(reduced_axes(stores))
    loads = (node for node in walk(stores) if node.op == "load" and (node.free & inner or not inner))
    return max((node.dtype.itemsize for node in loads), default=1)


def updated_load(stores: Stores) -> Expr | None:
    """If a region only selects between new values and a tensor's own, that tensor's one load."""
    place, value = stores[0].args
    if len(stores) > 1 or value.op != "select" or reduced_axes(stores):
        return None
    is_new, new, old = value.args
    is_same_place = old.op == "load" and len(old.args) == 1 and old.args[0] is place
    if not is_same_place or isinstance(old.value[0], Table) or old.value[1] != size_of(place.free):
        return None
    return None if old.value[0] in sources_of([is_new, new]) else old


def renamed(roots: Iterable[Expr], sources: Mapping, targets: Mapping | None = None) -> Stores:
    def rule(node: Expr, new: Mapping[Expr, Expr]) -> Expr | None:
        args = (new[x] for x in node.args)
        if node.op == "load" and node.value[0] in sources:
            return load(sources[node.value[0]], node.dtype, node.value[1], *args)
        return store(targets[node.value], *args) if node.op == "store" and targets else None

    return rewritten(roots, rule)


def inlined(producer: Stores, consumer: Stores) -> Stores:
    """The consumer, with a pointwise producer computed anew wherever it loaded that one's results."""
    return without_divisions(inlined_on_same_axes(producer, consumer))


def inlined_on_same_axes(producer: Stores, consumer: Iterable[Expr]) -> Stores:
    stores = {x.value: x for x in producer}

    def rule(node: Expr, new: Mapping[Expr, Expr]) -> Expr | None:
        if node.op != "load" or node.value[0] not in stores:
            return None
        (own_place, value), (place, *mask) = stores[node.value[0]].args, (new[x] for x in node.args)
        (value,) = unravelled([value], (dense_axes(own_place) or [], place))
        return (masked(value, place, *mask) if mask else value).cast(node.dtype)

    return rewritten(consumer, rule)


def masked(value: Expr, place: Expr, mask: Expr) -> Expr:
    """The loads that `place` and `mask` are made of belong to the consumer, and are safe already."""
    own = set(walk([place, mask]))

    def rule(node: Expr, new: Mapping[Expr, Expr]) -> Expr | None:
        if node.op != "load" or node in own:
            return None
        at, *inner = (new[x] for x in node.args)
        return load(node.value[0], node.dtype, node.value[1], at, mask & (inner[0] if inner else TRUE))

    return rewritten([value], rule)[0]


def joined(producer: Stores, consumer: Stores) -> Stores | None:
    """Both in one kernel, if the consumer reads each of the producer's values where it is made.

    It may read a result that is stored once for each row all along that row. Regions that only share an input are
    joined if they are pointwise and of one size.
    """
    stores = {x.value: x for x in producer}
    reads = [node for node in loads_in(consumer) if node.value[0] in stores]
    read = max(reads, key=lambda node: node.value[1], default=None)
    places = (stores[read.value[0]], read) if read is not None else (producer[0], consumer[0])
    own, theirs = (dense_axes(x.args[0]) for x in places)
    if own is None or theirs is None or size_of(own) != size_of(theirs):
        return None
    if (aligned := _aligned(producer, consumer, own, theirs)) is None:
        return None
    producer, consumer = aligned
    reductions = [set(axes) for axes in map(reduced_axes, aligned) if axes]
    if reductions[1:] and reductions[0] != reductions[1]:
        return None
    stores = {x.value: x for x in producer}
    reads = [node for node in loads_in(consumer) if node.value[0] in stores]
    if any(node.args[0] is not stores[node.value[0]].args[0] for node in reads):
        return None
    values = {node: stores[node.value[0]].args[1].cast(node.dtype) for node in reads}
    both = *producer, *substituted(consumer, values)
    axes = set(axes_in(both))
    kept = axes.difference(*reductions)
    return both if all(x.args[0].free in (axes, kept) for x in both) else None


def _aligned(producer: Stores, consumer: Stores, own: list[Expr], theirs: list[Expr]) -> tuple[Stores, Stores] | None:
    """Both on the axes of the one that has all. `own` stand for `theirs`, and the remaining ones for each other."""
    own_rest = [axis for axis in axes_in(producer) if axis not in set(own)]
    their_rest = [axis for axis in axes_in(consumer) if axis not in set(theirs)]
    if own_rest and not their_rest:
        swapped = _aligned(consumer, producer, theirs, own)
        return swapped and (swapped[1], swapped[0])
    own_map: dict[Expr, Expr] = {}
    their_map: dict[Expr, Expr] = {}
    for ours, others in [(own, theirs)] + [(own_rest, their_rest)] * bool(own_rest):
        if (parts := _common_parts(ours, others)) is None:
            return None
        own_map |= _grouped(ours, parts)
        their_map |= _grouped(others, parts)
    return substituted(producer, own_map), substituted(consumer, their_map)


def _common_parts(ours: Sequence[Expr], theirs: Sequence[Expr]) -> list[Expr] | None:
    """`theirs`, split wherever one of `ours` ends."""
    if size_of(ours) != size_of(theirs):
        return None
    ends = {size_of(ours[:count]) for count in range(len(ours))}
    parts = []
    for count, axis in enumerate(theirs):
        low, high = size_of(theirs[:count]), size_of(theirs[: count + 1])
        cuts = list(itertools.pairwise([low, *sorted(end for end in ends if low < end < high), high]))
        if any(after % before for before, after in cuts):
            return None
        parts += split_axis(axis, [after // before for before, after in cuts])
    return parts


def _grouped(axes: Sequence[Expr], parts: Sequence[Expr]) -> dict[Expr, Expr]:
    """Each axis as the run of `parts` that makes it up."""
    rest, groups = iter(parts), {}
    for axis in axes:
        run = [next(rest)]
        while size_of(run) < axis.value.size:
            run.append(next(rest))
        groups[axis] = flat(run)
    return groups
