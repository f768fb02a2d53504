"""StableHLO's elementwise operators, its branch, and its general gather and scatter."""

import math
from collections.abc import Sequence

from ...ir.expr import INT32, INT64, Expr, select
from ...ir.graph import Value
from ...ir.indexing import ZERO, affine, clipped, indices, offset_in
from ..builder import Builder, loaded, loaded_at
from ..checks import require
from ..table import ANY, INDICES, lowers, same
from .bits import computable, reinterpreted
from .branches import selected
from .combiners import STABLEHLO_COMBINERS, operand_for, result_of
from .operands import require_type, vector_option
from .scatter import row_at, scattered

_REAL = tuple(kind for kind in ANY if kind != "complex64")
_WHOLE = tuple(kind for kind in _REAL if not kind.startswith("float"))


@lowers("STABLEHLO_ADD", "", same(_REAL, 2))
@lowers("STABLEHLO_AND", "", same(_WHOLE, 2))
@lowers("STABLEHLO_MAXIMUM", "", same(_REAL, 2))
@lowers("STABLEHLO_MINIMUM", "", same(_REAL, 2))
@lowers("STABLEHLO_MULTIPLY", "", same(_REAL, 2))
def elementwise(b: Builder) -> None:
    """They work on stored values, whatever their scales, and integers wrap."""
    _require_one_shape(b)
    combiner = STABLEHLO_COMBINERS.get(b.operator.name)
    x, y = (operand_for(b, combiner, b.input(position)) for position in (0, 1))
    value = combiner.pair(loaded(x), loaded(y)) if combiner else loaded(x) & loaded(y)
    b.define(result_of(b, combiner, b.fused(value, x.shape, x.dtype)))


@lowers("STABLEHLO_SHIFT_LEFT", "", same(("int8", "int16", "int32"), 2))
def shift_left(b: Builder) -> None:
    """A count outside 0 to 31 gives 0, as StableHLO says. LiteRT's result then depends on the value's position."""
    _require_one_shape(b)
    b.compute(b.load(0) << b.load(1), b.input(0).shape)


def _require_one_shape(b: Builder) -> None:
    first, second = b.input(0).shape, b.input(1).shape
    require(first == second, f"the inputs must have one shape, not {list(first)} and {list(second)}")


@lowers("STABLEHLO_CASE", "StablehloCaseOptions", None)
def case(b: Builder) -> None:
    """An index out of range takes the last branch."""
    branches = vector_option(b, "BranchSubgraphIndices")
    require(branches, "it has no branches")
    require_type(b, ("int32",), 0)
    if b.input(0).constant is None and b.input(0).operand.size == 1:
        taken = select(b.load(0) < 0, len(branches), b.load(0)).clip(None, len(branches) - 1)
        return b.define(*selected(b, branches, [taken == at for at in range(len(branches))], b.inputs[1:]))
    (number,) = b.integers(0)
    b.define(*b.context.call(b.context, branches[number if 0 <= number < len(branches) else -1], b.inputs[1:]))


@lowers("STABLEHLO_GATHER", "StablehloGatherOptions", [(kind, index, kind) for kind in ANY for index in INDICES])
def gather(b: Builder) -> None:
    """A slice that would leave the tensor is moved back in."""
    x, sizes = computable(b, b.input(0)), vector_option(b, "SliceSizes")
    fits = len(sizes) == len(x.shape) and all(0 <= size <= whole for size, whole in zip(sizes, x.shape, strict=True))
    require(fits, f"slices of {sizes} do not fit {list(x.shape)}")
    collapsed, batch_shape = _axes(b, "CollapsedSliceDims", len(x.shape)), _batch_shape(b)
    require(all(sizes[axis] == 1 for axis in collapsed), "a collapsed axis must have slices of 1")
    kept = _others(collapsed, len(x.shape))
    offset_axes = _axes(b, "OffsetDims", len(batch_shape) + len(kept))
    require(len(offset_axes) == len(kept), f"it needs {len(kept)} offset axes")
    batch_axes = _others(offset_axes, len(batch_shape) + len(kept))
    sized = sorted(zip((*offset_axes, *batch_axes), (*(sizes[axis] for axis in kept), *batch_shape), strict=True))
    shape = [size for _, size in sized]
    at = indices(shape)
    starts = _starts(b, "StartIndexMap", [at[axis] for axis in batch_axes])
    offsets = {own: at[axis] for own, axis in zip(kept, offset_axes, strict=True)}
    places = []
    for axis, (size, whole) in enumerate(zip(sizes, x.shape, strict=True)):
        start = clipped(starts[axis], whole - size + 1) if axis in starts and size < whole else ZERO
        places.append(affine([(start, 1), (offsets.get(axis, ZERO), 1)]))
    y = b.fused(loaded_at(x, offset_in(x.shape, places)), shape, x.dtype)
    b.define(reinterpreted(b, y, b.result.dtype, shape))


@lowers("STABLEHLO_SCATTER", "StablehloScatterOptions", [(x, index, x, x) for x in _REAL for index in INDICES])
def scatter(b: Builder) -> None:
    """Each value that would land outside the tensor is left out. An empty body replaces."""
    body = body_of(b, "UpdateComputationSubgraphIndex")
    require(
        not body or body in STABLEHLO_COMBINERS, f"its body must be a StableHLO sum, product or extreme, not {body}"
    )
    combiner = STABLEHLO_COMBINERS.get(body)
    x, updates = (operand_for(b, combiner, b.input(position)) for position in (0, 2))
    windows, batch_axes = _window_axes(b, x, updates)
    # The axes that every window spans are the columns of a matrix, and the others are its rows.
    indexed = vector_option(b, "ScatterDimsToOperandDims")
    spanned = [axis for axis in windows if axis not in indexed and updates.shape[windows[axis]] == x.shape[axis]]
    row_axes = _others(spanned, len(x.shape))
    update_axes = _others([windows[axis] for axis in spanned], len(updates.shape))
    update_shape, row_shape = [updates.shape[axis] for axis in update_axes], [x.shape[axis] for axis in row_axes]
    at = dict(zip(update_axes, indices(update_shape), strict=True))
    starts = _starts(b, "ScatterDimsToOperandDims", [at[axis] for axis in batch_axes])
    coordinates = [
        starts.get(axis, ZERO).cast(INT64) + (at[windows[axis]] if axis in windows else 0) for axis in row_axes
    ]
    count, height, width = math.prod(update_shape), math.prod(row_shape), math.prod(x.shape[axis] for axis in spanned)
    rows = b.reshaped(b.fused(row_at(coordinates, row_shape), update_shape, INT32), [count])
    updates = b.reshaped(b.permuted(updates, [*update_axes, *(windows[axis] for axis in spanned)]), (count, width))
    order = [*row_axes, *spanned]
    x = b.permuted(x, order)
    y = scattered(b, combiner, loaded(x, (height, width)), height, rows, updates)
    b.define(result_of(b, combiner, b.permuted(y, [order.index(axis) for axis in range(len(order))], x.shape)))


def body_of(b: Builder, option: str) -> str:
    """The name of a subgraph's one operator, or "" if it has none. That is all that LiteRT reads of a body."""
    number, subgraphs = b.options[option], b.context.file.subgraphs
    require(0 <= number < len(subgraphs), f"subgraph {number} does not exist")
    names = [operator.name for operator in subgraphs[number].operators]
    require(len(names) <= 1, f"its body must be one operator, not {len(names)}")
    return names[0] if names else ""


def _window_axes(b: Builder, x: Value, updates: Value) -> tuple[dict[int, int], list[int]]:
    """For the axes of `x` that a window has, those of the updates. And the other axes of the updates."""
    own = _others(_axes(b, "InsertedWindowDims", len(x.shape)), len(x.shape))
    theirs = _axes(b, "UpdateWindowDims", len(updates.shape))
    batch_axes = _others(theirs, len(updates.shape))
    fits = len(own) == len(theirs) and [updates.shape[axis] for axis in batch_axes] == _batch_shape(b)
    require(fits, f"updates {list(updates.shape)} at indices {list(b.input(1).shape)} do not fit {list(x.shape)}")
    return dict(zip(own, theirs, strict=True)), batch_axes


def _batch_shape(b: Builder) -> list[int]:
    """That of the indices, without the axis along which the coordinates of one lie."""
    shape, axis = b.input(1).shape, b.options["IndexVectorDim"]
    require(0 <= axis <= len(shape), f"the axis {axis} does not fit the indices {list(shape)}")
    return [*shape[:axis], *shape[axis + 1 :]]


def _starts(b: Builder, option: str, batch: Sequence[Expr]) -> dict[int, Expr]:
    """The coordinates of the index at a place of the batch, by the axes that an option gives them to."""
    picks, along, axes = b.input(1), b.options["IndexVectorDim"], vector_option(b, option)
    shape = picks.shape if along < len(picks.shape) else (*picks.shape, 1)
    fits = len(axes) == len(set(axes)) == shape[along] and set(axes) <= set(range(len(b.input(0).shape)))
    require(fits, f"indices of {shape[along]} coordinates do not fit the axes {axes} of {list(b.input(0).shape)}")
    places = ([*batch[:along], affine([], number), *batch[along:]] for number in range(len(axes)))
    return {axis: loaded_at(picks, offset_in(shape, place)) for axis, place in zip(axes, places, strict=True)}


def _axes(b: Builder, option: str, rank: int) -> list[int]:
    axes = vector_option(b, option)
    require(axes == sorted(set(axes) & set(range(rank))), f"{axes} must be axes below {rank}, in order")
    return axes


def _others(axes: Sequence[int], rank: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]
