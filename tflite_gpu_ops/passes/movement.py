"""Rewrites that spare a model the moving of bytes."""

import math
from dataclasses import replace

import numpy as np

from ..ir.expr import dtype_range
from ..ir.graph import Node, Value
from ..ir.indexing import Shape, merged_axes, strides_of
from ..ir.operations import Convolution, Copy, Pad, Pool, Resize, Take, Window
from .rewriting import Rewriter, as_view, bypassing, is_reshape


def reshape_of_reshape(r: Rewriter, node: Node) -> Node | None:
    inner = r.producer(node.inputs[0]) if is_reshape(node) else None
    return bypassing(inner, node) if inner and is_reshape(inner) else None


def copy_of_copy(r: Rewriter, node: Node) -> Node | None:
    """Transposes, slices and broadcasts in a row are one, and none if they cancel."""
    outer, inner = _plain_copy(node), r.source(node.inputs[0]) if node.inputs else None
    if not (outer and inner and (first := _plain_copy(inner)) and (both := _composed(first, outer))):
        return None
    node = bypassing(inner, node, operation=both)
    is_whole = node.inputs[0].operand.size == node.output.operand.size and both.offset == 0
    return as_view(node) if is_whole and _axes(both.shape, both.strides) == ((node.output.operand.size, 1),) else node


def resize_that_blends_nothing(r: Rewriter, node: Node) -> Node | None:
    """Floats stay, because an infinity times a weight of zero is NaN."""
    if not isinstance(resize := node.operation, Resize) or node.output.dtype.kind == "f":
        return None
    rows, downs, columns, acrosses = resize.tables
    if downs[1].any() or acrosses[1].any():
        return None
    return _take(node, {1: rows[0], 2: columns[0]})


def take_of_take(r: Rewriter, node: Node) -> Node | None:
    if not isinstance(outer := node.operation, Take):
        return None
    inner = r.producer(node.inputs[0])
    if not (inner and isinstance(first := inner.operation, Take)):
        return _take(node, outer.places)
    places = {axis: first.places[axis][at] if axis in first.places else at for axis, at in outer.places.items()}
    return _take(bypassing(inner, node), first.places | places)


def padding_into_window(r: Rewriter, node: Node) -> Node | None:
    if not isinstance(op := node.operation, Convolution | Pool) or not (inner := r.source(node.inputs[0])):
        return None
    window, shape, padding = op.window, inner.inputs[0].shape, inner.operation
    if not isinstance(padding, Pad) or inner.output.shape != window.input_shape:
        return None
    if shape[::3] != window.input_shape[::3] or 0 in shape:
        return None
    top, left = window.pad_top + padding.before[1], window.pad_left + padding.before[2]
    window = replace(window, height=shape[1], width=shape[2], pad_top=top, pad_left=left)
    moved, least = replace(op, window=window), _least(r, inner.inputs[0])
    return bypassing(inner, node, operation=moved) if _ignores(moved, padding.fill, least) else None


def _ignores(op: Convolution | Pool, fill: float, least: float) -> bool:
    """Whether cells of that value count for as little as those outside the image. A pool needs one cell inside."""
    if isinstance(op, Convolution):
        return fill == op.zero_point
    window = op.window
    has_cells = max(window.pads[:2]) < window.kernel_height and max(window.pads[2:]) < window.kernel_width
    return not op.average and fill <= least and has_cells


def _least(r: Rewriter, x: Value) -> float:
    """A bound below the values. Converters pad a pool with -32767, and a ReLU before it shows that to be low enough."""
    op = node.operation if (node := r.producer(x)) else None
    if isinstance(op, Convolution) and x.dtype.kind != "f" and op.epilogue.table is None and not op.epilogue.residual:
        return op.epilogue.bounds[0]
    return dtype_range(x.dtype)[0]


def blocks_into_dilation(r: Rewriter, node: Node) -> Node | None:
    """A convolution between SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND is a dilated one."""
    gather, middle = _plain_copy(node), r.source(node.inputs[0]) if node.inputs else None
    if not (gather and middle and isinstance(op := middle.operation, Convolution)):
        return None
    first = r.source(middle.inputs[0])
    if not (first and (spread := _plain_copy(first))) or op.window.stride_y * op.window.stride_x > 1:
        return None
    if first.inputs[0].operand.size != first.output.operand.size or spread.offset or gather.offset:
        return None
    for down in _divisors(op.window.images):
        for across in _divisors(op.window.images // down):
            whole = _dilated(op.window, down, across)
            if _axes(spread.shape, spread.strides) != _to_blocks(whole.input_shape, down, across):
                continue
            if _axes(gather.shape, gather.strides) == _from_blocks(op.window.output_shape, down, across):
                dilated = bypassing(first, middle, operation=replace(op, window=whole))
                result = r.add(replace(dilated, outputs=(Value(whole.output_shape, node.output.dtype),)))
                return replace(as_view(node), inputs=(result,))
    return None


def _dilated(window: Window, down: int, across: int) -> Window:
    tall = {name: getattr(window, name) * down for name in ("height", "out_height", "pad_top")}
    wide = {name: getattr(window, name) * across for name in ("width", "out_width", "pad_left")}
    return replace(
        window,
        images=window.images // (down * across),
        dilation_y=window.dilation_y * down if window.kernel_height > 1 else 1,
        dilation_x=window.dilation_x * across if window.kernel_width > 1 else 1,
        **tall | wide,
    )


def _to_blocks(shape: Shape, down: int, across: int) -> tuple:
    images, height, width, channels = shape
    return _permutation((images, height // down, down, width // across, across, channels), (2, 4, 0, 1, 3, 5))


def _from_blocks(shape: Shape, down: int, across: int) -> tuple:
    return _permutation((down, across, shape[0] // (down * across), *shape[1:]), (2, 3, 0, 4, 1, 5))


def _permutation(shape: Shape, order: Shape) -> tuple:
    return _axes(tuple(shape[axis] for axis in order), tuple(strides_of(shape)[axis] for axis in order))


def _axes(shape: Shape, strides: Shape) -> tuple:
    return merged_axes(zip(shape, strides, strict=True))


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _plain_copy(node: Node) -> Copy | None:
    return op if isinstance(op := node.operation, Copy) else None


def _composed(first: Copy, second: Copy) -> Copy | None:
    """Each axis of the second must step along axes of the first, and never carry from one into the next."""
    sizes, strides = zip(*_axes(first.shape, first.strides)[::-1], strict=True)
    start = np.array(np.unravel_index(second.offset, sizes))
    low, high, units, axes = start.copy(), start.copy(), strides_of(sizes), []
    for count, stride in _axes(second.shape, second.strides):
        while stride and count > 1:
            axis = next(axis for axis, unit in enumerate(units) if unit <= abs(stride))
            step, rest = divmod(stride, units[axis])
            taken = min(count, -(-sizes[axis] // abs(step)))
            if rest or taken < 2 or count % taken:
                return None
            (high if step > 0 else low)[axis] += (taken - 1) * step
            axes.append((taken, step * strides[axis]))
            count, stride = count // taken, stride * taken
        axes += [(count, 0)] * (count > 1)
    if (low < 0).any() or (high >= sizes).any():
        return None
    shape, steps = (tuple(axis[side] for axis in reversed(axes)) for side in (0, 1))
    return Copy(shape, steps, first.offset + int(start @ strides))


def _take(node: Node, places: dict[int, np.ndarray]) -> Node:
    x = node.inputs[0]
    places = {axis: at for axis, at in places.items() if not np.array_equal(at, np.arange(x.shape[axis]))}
    return replace(node, operation=Take(places)) if places else as_view(node)
