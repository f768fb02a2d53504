"""Each kind of float step in plain, differentiable torch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...importer.checks import require
from ...ir import operations
from ...ir.epilogue import Epilogue
from ...ir.graph import Node
from ...ir.indexing import Shape, strides_of
from ...ir.operations import Concat, Copy, MatMul, Softmax, View
from . import resizing, windows
from .expressions import clamped, fused
from .externs import extern
from .writer import Proxy, Writer


def translate(w: Writer, node: Node) -> None:
    _STEPS[type(node.operation)](w, node.operation, node)


def _finished(x: Proxy, epilogue: Epilogue) -> Proxy:
    """Before any fusion, a float epilogue has only a bias and a clamp."""
    require(epilogue.dtype.kind == "f", "integer arithmetic with no scale has no float form")
    return clamped(x, *epilogue.bounds)


def _windowed(compute: Callable[[Writer, Any, Node], tuple[Proxy, bool]]) -> Callable[[Writer, Any, Node], None]:
    def step(w: Writer, op: Any, node: Node) -> None:
        y, is_nchw = compute(w, op, node)
        if is_nchw:
            w.define_images(node.output, _finished(y, op.epilogue), op.window.output_shape)
        else:
            w.define(node.output, _finished(y, op.epilogue))

    return step


def _matmul(w: Writer, op: MatMul, node: Node) -> None:
    """The importer lays the factors out as [rows, matrices, depth] and [matrices, columns, depth]."""
    (matrices,), (left, right) = op.stack, map(w.rows, node.inputs)
    left = left.reshape(-1, op.rows, matrices, op.depth).transpose(1, 2)
    w.define(
        node.output, _finished(left @ right.reshape(-1, matrices, op.columns, op.depth).transpose(2, 3), op.epilogue)
    )


def _softmax(w: Writer, op: Softmax, node: Node) -> None:
    x = w.rows(node.inputs[0])
    if op.beta != 1:  # the maximum comes off first, or the product could overflow
        x = (x - x.amax(-1, keepdim=True)) * op.beta
    w.define(node.output, torch.softmax(x, -1), is_shaped=True)


def _concat(w: Writer, op: Concat, node: Node) -> None:
    if op.axis == 3 and all(x in w.images for x in node.inputs):
        w.define_images(node.output, torch.cat([w.images[x] for x in node.inputs], 1), node.output.shape)
    else:
        w.define(node.output, torch.cat(list(map(w.rows, node.inputs)), op.axis + 1), is_shaped=True)


def _view(w: Writer, op: View, node: Node) -> None:
    (x,) = node.inputs
    w.define(node.output, w.rows(x))


def _copy(w: Writer, op: Copy, node: Node) -> None:
    """`as_strided` would depend on how the input happens to lie in memory."""
    (source,) = node.inputs
    order = sorted(range(len(op.shape)), key=lambda axis: -abs(op.strides[axis]))
    sizes, steps = tuple(op.shape[axis] for axis in order), tuple(abs(op.strides[axis]) for axis in order)
    flipped = [axis for axis, stride in enumerate(op.strides) if stride < 0]
    first = op.offset + sum((op.shape[axis] - 1) * op.strides[axis] for axis in flipped)
    if steps == strides_of(sizes) and math.prod(sizes) == source.operand.size:
        x = w.rows(source).reshape(-1, *sizes)
    elif (slices := _slices(source.shape, first, sizes, steps)) is not None:
        x = w.rows(source)[:, *slices].reshape(-1, *(n if step else 1 for n, step in zip(sizes, steps, strict=True)))
    else:
        spans = [
            1 + sum((n - 1) * step for n, step in zip(sizes[k:], steps[k:], strict=True)) for k in range(len(sizes) + 1)
        ]
        x = w.rows(source).reshape(-1, source.operand.size).narrow(1, first, spans[0])
        for step, span in zip(steps, spans[1:], strict=True):
            x = x.unfold(-1, span, step) if step else x.unsqueeze(-2)
        x = x.squeeze(-1)
    x = x.permute(0, *(1 + order.index(axis) for axis in range(len(order))))
    x = x.expand(-1, *op.shape) if 0 in steps else x
    w.define(node.output, x.flip([axis + 1 for axis in flipped]) if flipped else x)


def _slices(shape: Shape, first: int, sizes: Shape, steps: Shape) -> list[slice] | None:
    """Of a tensor of this shape, if each of the falling steps stays within an axis of its own."""
    strides, starts = strides_of(shape), [int(start) for start in np.unravel_index(first, shape)]
    slices, axis = [slice(start, start + 1) for start in starts], 0
    for size, step in zip(sizes, filter(None, steps), strict=False):
        axis = next((n for n in range(axis, len(shape)) if shape[n] > 1 and strides[n] <= step), -1)
        if axis < 0 or step % strides[axis]:
            return None
        stop = starts[axis] + (size - 1) * step // strides[axis] + 1
        if stop > shape[axis]:
            return None
        slices[axis] = slice(starts[axis], stop, step // strides[axis])
        axis += 1
    return slices


_STEPS: dict[type, Callable[[Writer, Any, Node], None]] = {
    operations.Convolution: _windowed(windows.convolution),
    operations.DynamicConvolution: _windowed(windows.dynamic_convolution),
    operations.Pool: _windowed(windows.pool),
    MatMul: _matmul,
    operations.Fused: fused,
    operations.Extern: extern,
    operations.Detection: extern,
    operations.Pad: resizing.pad,
    operations.Take: resizing.take,
    operations.Resize: resizing.resize,
    Softmax: _softmax,
    Concat: _concat,
    View: _view,
    Copy: _copy,
}
