"""Tiles the kernels that are printed from expressions."""

import math

from tflite_gpu_ops.backends.printer import grid_of, has_rows_inside
from tflite_gpu_ops.backends.spec import Call, KernelSpec, LaunchSpec, Scratch, Target, ceil_div, power_of_two
from tflite_gpu_ops.backends.staging import next_reductions, staged
from tflite_gpu_ops.ir.expr import BOOL, REDUCTIONS, Expr, ordered, walk
from tflite_gpu_ops.ir.indexing import (
    INDEX_OPS,
    Shape,
    affine,
    axes_in,
    flat,
    indices,
    load,
    load_all,
    offset_in,
    size_of,
    split_axis,
    store,
    substituted,
    terms_of,
)
from tflite_gpu_ops.ir.operations import Fused, Problem
from tflite_gpu_ops.ir.regions import Stores, cost_of, loads_in, reduced_axes, updated_load

from ..printer import PiecePrinter, Tile, TritonPrinter, UpdatePrinter
from .flat import flat_tiling

_LONG_ROW = 2048
_LANE_VALUES = 32  # that a lane holds of a short row, and shares the row's own arithmetic among
_MOST_HELD = 8192  # values of a row that stay in registers from one pass to the next


def fused_spec(op: Fused, problem: Problem, batch: int, target: Target) -> KernelSpec:
    launches = [_launch(stores, problem, batch, target) for stores in _stages(op.stores, batch, target)]
    if not (axes := reduced_axes(op.stores)):
        return KernelSpec(op.name, "a generated kernel, with one pass over the result", launches)
    why = f"{len(launches)} generated kernels that share" if launches[1:] else "a generated kernel that takes"
    return KernelSpec(op.name, f"{why} rows of {size_of(axes)} values", launches)


def gathering_launch(problem: Problem, position: int, shape: Shape, strides: Shape, y: Scratch) -> LaunchSpec:
    """Makes a permutation of an input contiguous."""
    x, places = problem.inputs[position], indices(shape)
    value = load(position, x.dtype, x.size, affine(zip(places, strides, strict=True)))
    return filling_launch(problem, y, offset_in(shape, places), value)


def filling_launch(problem: Problem, y: Scratch, place: Expr, value: Expr) -> LaunchSpec:
    launch = _printed((store(y, place, value),), problem, [], Tile(1024 if y.size >= 2**17 else 256))
    return launch.for_samples(1) if y.shared else launch


def summing_launch(problem: Problem, position: int, y: Scratch, batch: int, target: Target) -> LaunchSpec:
    """Sums an input along its last axis."""
    x = problem.inputs[position]
    total = load_all(position, x.dtype, x.shape).sum(-1)
    return _launch((store(y, flat(ordered(total.free)), total),), problem, batch, target)


def _stages(stores: Stores, batch: int, target: Target) -> list[Stores]:
    inner = reduced_axes(stores)
    columns = size_of(inner)
    rows = batch * size_of(axes_in(stores)) // columns
    if has_rows_inside(stores):
        is_scarce = columns >= _LONG_ROW and rows < 512 * target.processors
        parts = max(math.isqrt(columns), min(256 * target.processors // rows, 1024))
    else:
        is_scarce = columns > 2 * _MOST_HELD and rows < 2 * target.processors
        parts = min(8 * target.processors // rows, columns // _LONG_ROW)
    return staged(stores, parts, has_rows_inside(stores)) if is_scarce else [stores]


def _launch(stores: Stores, problem: Problem, batch: int, target: Target) -> LaunchSpec:
    cells = batch * size_of(axes_in(stores))
    if inner := reduced_axes(stores):
        if tile := _held_tile(stores, cells // size_of(inner), size_of(inner), target):
            return _printed(stores, problem, inner, tile, PiecePrinter)
        return _printed(stores, problem, inner, _row_tile(stores, cells // size_of(inner), size_of(inner), target))
    if (last := _gathered_axis(stores)) is None:
        itemsize = max(x.dtype.itemsize for x in (*problem.inputs, *problem.outputs) if not x.shared)
        least, most = 1024 if cells >= 512 * target.processors else 256, 8192 if cost_of(stores) <= 32 else 2048
        block, warps = flat_tiling(cells, itemsize, least, target, most)
        return _printed(stores, problem, [], Tile(block, warps=warps))
    # A lane works out its places once for a group of neighbours.
    group = math.gcd(
        last.value.size, 16 // max(y.dtype.itemsize for y in problem.outputs), 8 if cost_of(stores) > 8 else 16
    )
    halves = split_axis(last, (last.value.size // group, group))
    inner = [axis for axis in halves[1:] if axis.free]
    return _printed(
        substituted(stores, {last: affine(zip(halves, (group, 1), strict=True))}), problem, inner, Tile(256, group)
    )


def _gathered_axis(stores: Stores) -> Expr | None:
    """The last axis, if a load takes rows along it from places that are data."""
    for last in axes_in(stores)[-1:]:
        for node in loads_in(stores):
            terms = terms_of(node.args[0])[0]
            if terms.get(last) == 1 and any(x.op not in INDEX_OPS and last not in x.free for x in terms):
                return last
    return None


def _held_tile(stores: Stores, rows: int, columns: int, target: Target) -> Tile | None:
    """For many short rows that are read again. A row is a few pieces within one warp, with no spare lanes."""
    last, lanes = reduced_axes(stores)[-1], max(power_of_two(ceil_div(columns, _LANE_VALUES)), 4)
    along_rows = (node for node in (*loads_in(stores), *stores) if last in node.args[0].free)
    neighbours = 4 if any(node.dtype.itemsize > 2 for node in along_rows) else 8  # what a lane moves at once
    height, width = 128 // lanes, lanes * neighbours
    if has_rows_inside(stores) or not _rereads(stores) or lanes > 32 or columns % width:
        return None
    return Tile(height, width) if rows >= 2 * height * target.processors else None


def _rereads(stores: Stores) -> bool:
    stores_rows = any(x.args[0].free & set(reduced_axes(stores)) for x in stores)
    return stores_rows or len(next_reductions(stores)) < sum(node.op in REDUCTIONS for node in walk(stores))


def _row_tile(stores: Stores, rows: int, columns: int, target: Target) -> Tile:
    """A tile is long on the side that is contiguous, and as narrow as it takes to give every processor work."""
    cost, width = cost_of(stores), power_of_two(columns)
    cells = 4096 if cost <= 12 else 2048 if cost <= 48 else 1024
    shares, most = power_of_two(ceil_div(rows, 4 * target.processors)), power_of_two(rows)
    rereads = _rereads(stores)
    if has_rows_inside(stores):
        # A few rows are spread thin, since one program would wait for its loads turn after turn.
        spread = max(power_of_two(rows // target.processors + 1), 16 // _itemsize(stores))
        least = min(spread, 64 if columns <= 1024 else 16)
        height = 512 if columns <= 64 and shares >= 128 else min(max(shares, least), 512, most)
        width = 1 if height == 512 else min(width, cells // height)
        in_loops = cost if rereads else cost_of(node for node in walk(stores) if node.op in REDUCTIONS)
        return Tile(height, width, True, min(ceil_div(columns, width), 8 if width == 1 and in_loops <= 12 else 2))
    is_ragged = columns % 4 > 0 or _gathered_axis(stores) is not None
    if is_ragged and columns <= 64 and not rereads and rows >= 256 * target.processors:
        return Tile(256, 1, unrolled=3 if columns % 3 == 0 else min(columns, 4), repeats_last_row=True)
    height = min(shares, ceil_div(cells // 2, width), most)
    if rereads and width <= _MOST_HELD:
        return Tile(height, width, warps=min(max(height * width // 512, 1 if height * width <= 256 else 4), 16))
    width = min(width, cells // height)
    return Tile(height, width, unrolled=min(ceil_div(columns, width), 2))


def _itemsize(stores: Stores) -> int:
    return max(loads_in(stores), key=lambda node: node.value[1]).dtype.itemsize


def _printed(
    stores: Stores, problem: Problem, inner: list[Expr], tile: Tile, kind: type[TritonPrinter] = TritonPrinter
) -> LaunchSpec:
    grid = grid_of(stores, problem, inner)
    is_update = updated_load(stores) is not None and not problem.slots and stores[0].dtype != BOOL
    printer = (UpdatePrinter if is_update else kind)(grid, tile)
    source = printer.kernel()
    arguments = tuple(printer.arguments), Call.SAMPLES
    return LaunchSpec(source, arguments, {}, lambda samples: ceil_div(samples * grid.rows, tile.rows), tile.warps)
