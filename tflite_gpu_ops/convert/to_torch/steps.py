"""Each kind of float step in plain, differentiable torch."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...backends.reference.epilogue import CURVES
from ...importer.checks import require
from ...ir import operations
from ...ir.epilogue import Epilogue
from ...ir.graph import Node, Value
from ...ir.operations import Concat, Copy, Elementwise, Reduce, Softmax, View, strides_of
from ...ir.rounding import Unrounded
from ...ir.sums import FloatSum
from . import windows
from .formulas import LARGEST, formula
from .writer import Proxy, Writer


def translate(w: Writer, node: Node) -> None:
    _STEPS[type(node.operation)](w, node.operation, node)


def _finished(x: Proxy, epilogue: Epilogue, residual: Proxy = None) -> Proxy:
    """All of the epilogue but a bias."""
    require(epilogue.dtype.kind == "f", "integer arithmetic with no scale has no float form")
    if isinstance(epilogue.rounding, Unrounded) and epilogue.rounding.scale.item() != 1:
        x = x * epilogue.rounding.scale.item()
    x = _clamped(x, *epilogue.bounds)
    if isinstance(epilogue.residual, FloatSum):
        x = _clamped(x + residual, *epilogue.residual.clamp)
    return CURVES[epilogue.curve](x) if epilogue.curve else x


def _clamped(x: Proxy, low: float, high: float) -> Proxy:
    if high >= LARGEST:
        return x if low <= -LARGEST else torch.relu(x)
    return torch.nn.functional.hardtanh(x, float(low), float(high))


def _windowed(compute: Callable[[Writer, Any, Node], tuple[Proxy, bool]]) -> Callable[[Writer, Any, Node], None]:
    def step(w: Writer, op: Any, node: Node) -> None:
        y, is_nchw = compute(w, op, node)
        if is_nchw:
            w.define_images(node.output, _finished(y, op.epilogue), op.window.output_shape)
        else:
            w.define(node.output, _finished(y, op.epilogue))

    return step


def _elementwise(w: Writer, op: Elementwise, node: Node) -> None:
    shape = node.output.shape
    if all(x in w.images and x.shape[0] == shape[0] and len(shape) == 4 for x in node.inputs):
        first, last = w.images[node.inputs[0]], w.images[node.inputs[-1]]
        return w.define_images(node.output, _finished(first, op.epilogue, last), shape)

    def aligned(x: Value) -> Proxy:
        if x.constant is not None:
            return w.constant(x.constant)
        return (
            w.rows(x)
            if len(x.shape) == len(shape)
            else w.rows(x).reshape(-1, *[1] * (len(shape) - len(x.shape)), *x.shape)
        )

    first = aligned(node.inputs[0])
    first = first if node.inputs[0].dtype == node.output.dtype else w.cast(first, node.output)
    w.define(node.output, _finished(first, op.epilogue, aligned(node.inputs[-1])), is_shaped=True)


def _reduce(w: Writer, op: Reduce, node: Node) -> None:
    x = w.rows(node.inputs[0])
    w.define(node.output, _finished(x.sum([axis + 1 for axis in op.axes]) if op.axes else x, op.epilogue))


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
    w.define(node.output, w.parts[x][0] if x in w.parts else w.rows(x))


def _copy(w: Writer, op: Copy, node: Node) -> None:
    """`as_strided` would depend on how the input happens to lie in memory."""
    (source,) = node.inputs
    if source in w.parts:
        w.parts[node.output] = {0: w.parts[source][op.offset]}
        return
    order = sorted(range(len(op.shape)), key=lambda axis: -abs(op.strides[axis]))
    sizes, steps = tuple(op.shape[axis] for axis in order), tuple(abs(op.strides[axis]) for axis in order)
    flipped = [axis for axis, stride in enumerate(op.strides) if stride < 0]
    if steps == strides_of(sizes) and math.prod(sizes) == source.operand.size:
        x = w.rows(source).reshape(-1, *sizes)
    else:
        first = op.offset + sum((op.shape[axis] - 1) * op.strides[axis] for axis in flipped)
        spans = [
            1 + sum((n - 1) * step for n, step in zip(sizes[k:], steps[k:], strict=True)) for k in range(len(sizes) + 1)
        ]
        x = w.rows(source).reshape(-1, source.operand.size).narrow(1, first, spans[0])
        for step, span in zip(steps, spans[1:], strict=True):
            x = x.unfold(-1, span, step) if step else x.unsqueeze(-2)
        x = x.squeeze(-1).expand(-1, *sizes)
    x = x.permute(0, *(1 + order.index(axis) for axis in range(len(order))))
    w.define(node.output, x.flip([axis + 1 for axis in flipped]) if flipped else x)


_STEPS: dict[type, Callable[[Writer, Any, Node], None]] = {
    operations.Convolution: _windowed(windows.convolution),
    operations.DynamicConvolution: _windowed(windows.dynamic_convolution),
    operations.Pool: _windowed(windows.pool),
    operations.Formula: formula,
    Elementwise: _elementwise,
    Reduce: _reduce,
    Softmax: _softmax,
    Concat: _concat,
    View: _view,
    Copy: _copy,
}
