"""Gives inner tensors spare channels, up to a multiple that the 8-bit CUDA kernels move in wide pieces.

Spare channels hold any values. They never mix with the others, but in a dense layer, whose weights for them are zero.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..ir.channels import channel_slice, padded_epilogue
from ..ir.expr import Expr, Table
from ..ir.graph import Graph, Node, Value
from ..ir.indexing import ZERO, affine, clipped, dense_axes, divided, index, load, rewritten, store
from ..ir.operations import Concat, Convolution, Copy, Fused, Pad, Pool, Problem, Resize, Take
from ..ir.regions import loads_in, reduced_axes
from .rewriting import is_reshape

# By how much a tensor may grow, for each remainder of its channels by 8. Multiples of 4 already have most kernels.
_MOST_GROWTH = 0, 1 / 3, 1 / 3, 1 / 3, 1 / 12, 1 / 3, 1 / 3, 1 / 3

Spares = Mapping[Value, int]


def pad_channels(graph: Graph, supports: Callable[[Problem], object]) -> Graph:
    layers = [node for node in graph.nodes if isinstance(op := node.operation, Convolution) and op.window.places > 1]
    images = {x for node in layers for x in (node.inputs[0], node.output) if x.shape and _spare_for(x.shape[-1])}
    if not images:
        return graph
    groups, spares = _free_groups(graph, supports), dict[Value, int]()
    for group in groups:
        # A concatenation and its last part share a group. No layer may end up with worse channels than it had.
        counts = {x.shape[-1] for node in layers for x in (node.inputs[0], node.output) if x in group}
        if len(counts) == 1 and group & images:
            spares |= dict.fromkeys(group, _spare_for(*counts))
    while y := next(_overhanging_slices(graph, spares), None):
        dropped = next(group for group in groups if y in group)
        spares = {x: spare for x, spare in spares.items() if x not in dropped}
    values = {x: Value((*x.shape[:-1], x.shape[-1] + spare), x.dtype) for x, spare in spares.items()}
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in _padded(node, spares, values)))


def _spare_for(channels: int) -> int:
    most = channels * _MOST_GROWTH[channels % 8]
    return next((spare for multiple in (16, 8, 4) if (spare := -channels % multiple) <= most), 0)


def _free_groups(graph: Graph, supports: Callable[[Problem], object]) -> list[set[Value]]:
    """The values of a group must have equally many spare channels, and may have any."""
    groups: dict[Value, set[Value]] = {}
    fixed, computed = {*graph.inputs, *graph.outputs}, set[Value]()
    for node in graph.nodes:
        ties = _ties(node, computed, supports)
        fixed |= {*node.inputs, *node.outputs}.difference(*ties)
        fixed |= {x for x in node.inputs if x.constant is not None}
        for tie in ties:
            group = set(tie).union(*(groups.get(x, ()) for x in tie))
            groups |= dict.fromkeys(group, group)
        if isinstance(node.operation, Fused | Copy):
            computed.add(node.output)
    return [group for group in {id(each): each for each in groups.values()}.values() if group.isdisjoint(fixed)]


def _ties(node: Node, computed: set[Value], supports: Callable[[Problem], object]) -> list[list[Value]]:
    """Those of the node's values that can have spare channels, in sets that must have equally many."""
    is_empty = not all(x.operand.size for x in (*node.inputs, node.output))
    if len(node.outputs) > 1 or not node.inputs or not node.output.shape or is_empty:
        return []
    op, (x, *others), y = node.operation, node.inputs, node.output
    keeps_channels = x.shape[-1:] == y.shape[-1:]
    match op:
        case Convolution(window) if (*x.shape[-1:], y.shape[-1]) == (window.channels, window.out_channels):
            if op.weight_bits < 8 or not node.problem or supports(node.problem) != "cuda":
                return []
            results = [y] if op.epilogue.shortcut else [y, *others]
            if op.groups == 1 and not (op.epilogue.shortcut and x in others):
                return [[x], results]
            return [[x, *results]] if op.is_depthwise and keeps_channels and not op.epilogue.shortcut else []
        case Pool(window) if keeps_channels and window.channels == y.shape[-1]:
            return [[x, y]]
        case Fused() if _has_channel_axis(op, y):
            alike = (node.inputs[at] for at in _read_by_channel(node, op))
            return [[y, *(each for each in alike if each.constant is None)]]
        case Copy() if channel_slice(node) is not None:
            return [[x], [y]]
        case Concat(axis) if axis < len(y.shape) - 1:
            return [[y, *node.inputs]]
        case Concat() if computed.issuperset(node.inputs) and len(set(node.inputs)) == len(node.inputs):
            # What computes an earlier part drops its spare channels at no cost. The last part brings the result's.
            return [[y, node.inputs[-1]], *([each] for each in node.inputs[:-1])]
        case Pad(before) if keeps_channels and not before[-1]:
            return [[x, y]]
        case Take(places) if len(y.shape) - 1 not in places:
            return [[x, y]]
    is_reshaped = is_reshape(node) and keeps_channels and x.operand.size == y.operand.size
    return [[x, y]] if is_reshaped or isinstance(op, Resize) else []


def _last_axis(op: Fused) -> Expr:
    return (dense_axes(op.stores[0].args[0]) or [ZERO])[-1]


def _has_channel_axis(op: Fused, y: Value) -> bool:
    axis = _last_axis(op)
    return axis is not ZERO and axis.value.size == y.shape[-1] and axis not in set(reduced_axes(op.stores))


def _read_by_channel(node: Node, op: Fused) -> set[int]:
    """The positions of the inputs whose channels only reach the result's of the same number."""
    channel, channels = _last_axis(op), node.output.shape[-1]
    reads = loads_in(op.stores)
    mixed = {node.inputs[read.value[0]] for read in reads if divided(read.args[0], channels)[1] is not channel}
    return {at for at, x in enumerate(node.inputs) if x.shape[-1:] == (channels,) and x not in mixed}


def _overhanging_slices(graph: Graph, spares: Spares) -> Iterator[Value]:
    """A slice's spare channels are its source's next ones, which must exist."""
    for node in graph.nodes:
        if node.output in spares and (start := channel_slice(node)) is not None:
            x, y = node.inputs[0], node.output
            if start + y.shape[-1] + spares[y] > x.shape[-1] + spares.get(x, 0):
                yield y


def _padded(node: Node, spares: Spares, values: Mapping[Value, Value]) -> Iterator[Node]:
    if spares.keys().isdisjoint((*node.inputs, *node.outputs)):
        yield node
        return
    op, inputs, y = node.operation, [values.get(x, x) for x in node.inputs], values.get(node.output, node.output)
    more_in, more_out = spares.get(node.inputs[0], 0), spares.get(node.output, 0)
    match op:
        case Convolution():
            window = replace(op.window, channels=inputs[0].shape[-1], out_channels=y.shape[-1])
            weights = np.pad(op.weights, ((0, more_out), (0, 0), (0, 0), (0, more_in if op.groups == 1 else 0)))
            op = Convolution(window, weights, op.zero_point, padded_epilogue(op.epilogue, more_out))
        case Pool():
            op = replace(op, window=replace(op.window, channels=y.shape[-1], out_channels=y.shape[-1]))
        case Copy():
            op = _slice(inputs[0], y, op.offset)
        case Fused():
            positions = _read_by_channel(node, op)
            op = _padded_region(op, positions, node.output.shape[-1], more_out)
            for at in positions:
                if (constant := inputs[at].constant) is not None:
                    constant = _padded_rows(constant, node.output.shape[-1], more_out)
                    inputs[at] = Value(constant.shape, inputs[at].dtype, constant)
        case Concat(axis) if axis == len(y.shape) - 1:
            for at, x in enumerate(node.inputs[:-1]):
                if x in spares:
                    inputs[at] = Value(x.shape, x.dtype)
                    yield Node(_slice(values[x], x, 0), (values[x],), (inputs[at],), ())
    yield replace(node, operation=op, inputs=tuple(inputs), outputs=(y,))


def _slice(x: Value, y: Value, start: int) -> Copy:
    return Copy((y.operand.size // y.shape[-1], y.shape[-1]), (x.shape[-1], 1), start)


def _padded_rows(array: np.ndarray, channels: int, spare: int) -> np.ndarray:
    return np.pad(array.reshape(-1, channels), ((0, 0), (0, spare)), "edge")


def _padded_region(op: Fused, positions: set[int], channels: int, spare: int) -> Fused:
    """The inputs at those positions are padded too. For any other use, a spare channel counts as the last real one."""
    channel, count = _last_axis(op), channels + spare
    wider = index(channel.value.label, count)

    def rule(x: Expr, new: Mapping[Expr, Expr]) -> Expr | None:
        if x.op not in ("load", "store"):
            return clipped(wider, channels) if x is channel else None
        pixel, own = divided(x.args[0], channels)
        if own is not channel:
            return None
        place, rest = affine([(rewritten([pixel], rule)[0], count), (wider, 1)]), (new[each] for each in x.args[1:])
        if x.op == "store":
            return store(x.value, place, *rest)
        source, size = x.value
        if isinstance(source, Table) and size % channels == 0:
            source = Table(_padded_rows(source.array, channels, spare).ravel())
        elif source not in positions:
            return None
        return load(source, x.dtype, size // channels * count, place, *rest)

    return replace(op, stores=rewritten(op.stores, rule))
