"""Writes a draft again with the fewest reshapes and permutations: each call works on its operand as that lies."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.nn import functional

from ....backends.primitives import ON_FLOATS, ON_INTEGERS
from ....ir.indexing import Shape
from ..writer import Proxy
from .draft import BATCH, Draft, evaluated, shape_of
from .views import Constant, Frame, View, frame_for, moved_last, plain_frame, source_frame, with_lone_axes

_aten = torch.ops.aten
_RESHAPES = {
    *("flatten", "reshape", "squeeze", "unflatten", "unsqueeze"),
    *(_aten.reshape.default, _aten.squeeze.dim, _aten.unsqueeze.default),
}
_PERMUTATIONS = {"movedim", "permute", "transpose", _aten.permute.default, _aten.transpose.int}
_OPERATORS = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.and_, operator.or_),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
}
_POINTWISE = {
    *_OPERATORS,
    *(primitive.torch for table in (ON_FLOATS, ON_INTEGERS) for primitive in table.values()),
    *(functional.gelu, functional.hardsigmoid, functional.hardtanh, functional.leaky_relu, functional.silu),
    *(torch.fmod, torch.logical_not, torch.relu, torch.rsqrt, torch.sqrt, "clamp", "double", "float", "half", "to"),
}
_TAKING_NUMBERS = {*_OPERATORS, torch.bitwise_and, torch.bitwise_or, torch.where}
_REDUCTIONS = {"amax", "amin", "argmax", "argmin", "mean", "sum", torch.amax, torch.amin}
_ALONG_AN_AXIS = {torch.softmax, torch.log_softmax, "index_select"}


def laid_out(old: Draft) -> Draft:
    return _Layout(old).run()


class _Layout:
    def __init__(self, old: Draft) -> None:
        self.old, self.new = old, Draft()
        self.known: dict[fx.Node, Any] = {}  # a View for each tensor
        self.tensor = functools.cache(self._tensor)

    def run(self) -> Draft:
        *nodes, output = self.old.graph.nodes
        inputs = [node for node in nodes if node.op == "placeholder"]
        for node, x in zip(inputs, self.new.take([node.meta["example"] for node in inputs]), strict=True):
            self.known[node] = _view(x)
        for node in nodes[len(inputs) :]:
            self.new.origin = node.meta["origin"]
            result = self._rewritten(node)
            self.known[node] = self._copied(node) if result is None else result
        results = output.args[0] if isinstance(output.args[0], tuple) else output.args
        self.new.give([self.tensor(self.known[node]) for node in results])
        return self.new

    def _rewritten(self, node: fx.Node) -> Any:
        """None if the node must be copied, with its operands in the shapes that it names."""
        target, member = node.target, self.old.member(node)
        if target == "size" and node.meta["example"] == BATCH:
            return self.new.samples
        if isinstance(node.meta["example"], int) and (target, node.args[-1]) in ((operator.mul, 1), (operator.add, 0)):
            return self.known[node.all_input_nodes[0]]
        tensors = [x.meta["example"] for x in (node, *node.all_input_nodes)]
        if not torch.is_tensor(tensors[0]) or any(torch.is_tensor(x) and not x.numel() for x in tensors):
            return None
        arguments: Any = fx.map_arg(node.args, self.known.__getitem__)
        if node.op == "get_attr":
            return View.of(Constant(member.detach().numpy(), isinstance(member, nn.Parameter)), shape_of(node))
        if node.op == "call_module":
            if not isinstance(member, nn.Linear | nn.LayerNorm | nn.RMSNorm):
                return None
            return self._on_rows(arguments[0], shape_of(node), functools.partial(self.new.layer, member))
        if target in (torch.full, _aten.scalar_tensor.default) and not shape_of(node):
            return View.of(Constant(torch.tensor(arguments[-1], dtype=tensors[0].dtype).numpy(), False), ())
        if target in _RESHAPES:
            return arguments[0].reshaped(shape_of(node))
        if target in _PERMUTATIONS:
            return self._permuted(arguments[0], _order_of(node))
        if target in ("expand", _aten.expand.default):
            return self._expanded(arguments[0], shape_of(node))
        if target in _POINTWISE or torch.Tag.pointwise in getattr(target, "tags", ()):
            return self._pointwise(node, arguments)
        if target in _REDUCTIONS and arguments[2:] == (True,):
            return self._reduced(node, *arguments[:2])
        if target in _ALONG_AN_AXIS:
            return self._along_an_axis(node, *arguments)
        if target is torch.cat:
            return self._joined(shape_of(node), *arguments)
        if target is operator.getitem and isinstance(arguments[1], tuple):
            return self._sliced(shape_of(node), *arguments)
        if target is functional.pad and node.kwargs["mode"] == "constant":
            return self._padded(node, *arguments)
        return self._product(shape_of(node), *arguments) if target is operator.matmul else None

    def _copied(self, node: fx.Node) -> Any:
        def operand(x: fx.Node) -> Any:
            return self.tensor(self.known[x]) if isinstance(self.known[x], View) else self.known[x]

        result = self._call(node, *fx.map_arg(node.args, operand), **fx.map_arg(node.kwargs, operand))
        return _view(result) if torch.is_tensor(result.node.meta["example"]) else result

    def _call(self, node: fx.Node, /, *arguments: Any, **named: Any) -> Proxy:
        if node.op == "call_module":
            return self.new.layer(self.old.member(node), *arguments)
        if node.op == "get_attr":
            return self.new.constant(self.old.member(node).detach().numpy())
        return self.new.tracer.create_proxy(node.op, node.target, arguments, named)

    def _pointwise(self, node: fx.Node, arguments: Sequence[Any]) -> View | None:
        shape, views = shape_of(node), [x for x in arguments if isinstance(x, View)]
        if any(isinstance(x, fx.Node) for x in node.kwargs.values()):
            return None
        if node.target == "to" and node.meta["example"].dtype == node.all_input_nodes[0].meta["example"].dtype:
            return views[0]
        if all(map(_is_lone_constant, views)) and len(views) == len(node.all_input_nodes):
            numbers = [torch.from_numpy(x.base.array).reshape(()) if isinstance(x, View) else x for x in arguments]
            return View.of(Constant(evaluated(node, numbers, node.kwargs).numpy(), False), shape)
        if node.target in (torch.maximum, torch.minimum) and _is_number(views[1]) and views[0].shape == shape:
            bound = {"min" if node.target is torch.maximum else "max": views[1].base.array.item()}
            return self._mapped(views[0], lambda x: x.clamp(**bound))
        if len(views) == 1 and views[0].shape == shape:
            return self._mapped(
                views[0], lambda y: self._call(node, *(y if x is views[0] else x for x in arguments), **node.kwargs)
            )
        frame = frame_for([_ranked(x, shape) for x in views], shape)
        takes_numbers = node.target in _TAKING_NUMBERS and not all(map(_is_number, views))

        def operand(x: Any) -> Any:
            if not isinstance(x, View):
                return x
            if takes_numbers and _is_number(x) and (node.target is not torch.where or x.base.array.dtype == np.float32):
                return x.base.array.item()
            return self._into(frame, _ranked(x, shape), broadcasts=True)

        return self._out_of(frame, self._call(node, *map(operand, arguments), **node.kwargs), shape)

    def _mapped(self, x: View, compute: Callable[[Proxy], Proxy]) -> View:
        return replace(x, base=compute(self.tensor(View.of(x.base, x.held))).node)

    def _reduced(self, node: fx.Node, x: View, axes: Any) -> View:
        listed = [axis % len(x.shape) for axis in np.ravel(axes).tolist()]
        is_lone = isinstance(axes, int)
        frame = frame_for([x], shape_of(node), [axis for axis in listed if is_lone or x.shape[axis] == 1])
        held = sorted(n for axis in listed for n in frame.axes[axis])
        dimensions = _counted(held[0], frame) if len(held) == 1 else tuple(held)
        method = getattr(self._into(frame, x), getattr(node.target, "__name__", str(node.target)))
        return self._out_of(frame, method(dimensions, keepdim=True), shape_of(node))

    def _along_an_axis(self, node: fx.Node, x: View, axis: int, *places: View) -> View:
        frame = frame_for([x], shape_of(node), [axis])
        result = self._call(node, self._into(frame, x), _counted(frame.axes[axis][0], frame), *map(self.tensor, places))
        return self._out_of(frame, result, shape_of(node))

    def _joined(self, shape: Shape, parts: Sequence[View], axis: int) -> View:
        frame = frame_for(parts, shape, [axis])
        result = torch.cat([self._into(frame, x) for x in parts], _counted(frame.axes[axis][0], frame))
        return self._out_of(frame, result, shape)

    def _sliced(self, shape: Shape, x: View, slices: Sequence[Any]) -> View | None:
        if not all(isinstance(part, slice) for part in slices):
            return None
        axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
        if not axes:
            return x
        frame = frame_for([x], shape, axes)
        index: list[Any] = [slice(None)] * len(frame.held)
        for axis in axes:
            start, stop, step = slices[axis].indices(x.shape[axis])
            part = slice(start or None, stop if stop + step <= x.shape[axis] else None, step if step > 1 else None)
            index[frame.axes[axis][0]] = start if shape[axis] == 1 else part
        used = [n for n, part in enumerate(index) if part != slice(None)]
        index = [..., index[-1]] if used[0] == len(index) - 1 > 1 else index[: used[-1] + 1]
        return self._out_of(frame, self._into(frame, x)[tuple(index)], shape)

    def _padded(self, node: fx.Node, x: View, pads: Sequence[int]) -> View:
        sides = {-1 - n: pads[2 * n : 2 * n + 2] for n in range(len(pads) // 2) if any(pads[2 * n : 2 * n + 2])}
        frame = frame_for([x], shape_of(node), list(sides))
        held = {frame.axes[axis][0]: pair for axis, pair in sides.items()}
        last_first = reversed(range(min(held, default=0), len(frame.held)))
        counts = tuple(count for axis in last_first for count in held.get(axis, (0, 0)))
        return self._out_of(frame, self._call(node, self._into(frame, x), counts, **node.kwargs), shape_of(node))

    def _expanded(self, x: View, shape: Shape) -> View:
        if math.prod(x.shape) == math.prod(shape):
            return x.reshaped(shape)
        # A class token keeps its axis, along which it is about to be joined.
        frame = plain_frame(shape, range(2, len(shape)))
        sizes = self._spelled(frame.held)
        return self._out_of(frame, self._into(frame, _ranked(x, shape), broadcasts=True).expand(*sizes), shape)

    def _product(self, shape: Shape, left: View, right: View) -> View:
        if isinstance(right.base, Constant) and math.prod(right.shape[:-2]) == 1:
            weights = self._permuted(right.reshaped(right.shape[-2:]), (1, 0))
            return self._on_rows(_ranked(left, shape), shape, lambda x: functional.linear(x, self.tensor(weights)))
        stack = [axis for axis, size in enumerate(shape[:-2]) if size > 1]
        factors = (
            x.reshaped([*(x.shape[n] for n in stack), *x.shape[-2:]])
            for x in (_ranked(left, shape), _ranked(right, shape))
        )
        return _view(operator.matmul(*map(self.tensor, factors))).reshaped(shape)

    def _on_rows(self, x: View, shape: Shape, compute: Callable[[Proxy], Proxy]) -> View:
        """`compute` works along the last axis, whatever the others are."""
        frame = frame_for([x], shape, [-1])
        if frame.axes[-1] != (len(frame.held) - 1,):
            frame = moved_last(frame)
        return self._out_of(frame, compute(self._into(frame, x)), shape)

    def _into(self, frame: Frame, x: View, broadcasts: bool = False) -> Proxy:
        sizes, order = frame.sizes(x.shape), frame.order
        assert sizes is not None
        x = self._permuted(x.reshaped([sizes[axis] for axis in order]), np.argsort(order).tolist())
        if broadcasts and isinstance(x.base, Constant):
            x = x.reshaped(sizes[next((n for n, size in enumerate(sizes) if size > 1), len(sizes)) :])
        return self.tensor(x)

    def _out_of(self, frame: Frame, x: Proxy, shape: Shape) -> View:
        return self._permuted(_view(x).reshaped(frame.sizes(shape) or ()), frame.order).reshaped(shape)

    def _permuted(self, x: View, order: Sequence[int]) -> View:
        result = x.permuted(order) or _view(self.tensor(x)).permuted(order)
        assert result is not None
        return result

    def _tensor(self, x: View) -> Proxy:
        """Writes out what the view has put off."""
        by_stride = sorted(x.factors, key=lambda factor: -factor.stride)
        sizes, order = [factor.size for factor in by_stride], [by_stride.index(factor) for factor in x.factors]
        if isinstance(x.base, Constant):
            return self.new.constant(x.base.array.reshape(sizes).transpose(order).reshape(x.shape), x.base.is_learned)
        result = self.new.proxy(x.base)
        if x.is_in_order:
            return self._reshaped(result, x.shape)
        if frame := x.frame():
            order = with_lone_axes(frame)
        elif frame := source_frame(x):
            order = frame.order
            result = self._reshaped(result, frame.held)
        else:
            result = self._reshaped(result, tuple(sizes))
        moved = [place for place, axis in enumerate(order) if place != axis]
        result = result.transpose(*moved) if len(moved) == 2 else result.permute(*order)
        return self._reshaped(result, x.shape)

    def _reshaped(self, x: Proxy, shape: Shape) -> Proxy:
        old = shape_of(x.node)
        if old == shape:
            return x
        for axis in range(max(len(old), len(shape))):
            if 0 < axis < len(old) and shape == (*old[:axis], math.prod(old[axis:])):
                return x.flatten(axis)
            if shape == (*old[:axis], 1, *old[axis:]):
                return x.unsqueeze(axis)
            if old == (*shape[:axis], 1, *shape[axis:]):
                return x.squeeze(axis)
        return x.reshape(*self._spelled(shape)) if shape else x.reshape(())

    def _spelled(self, shape: Shape) -> list[Any]:
        batch = self.new.samples
        return [size if size % BATCH else batch if size == BATCH else batch * (size // BATCH) for size in shape]


def _view(x: Proxy) -> View:
    return View.of(x.node, shape_of(x.node))


def _ranked(x: View, shape: Shape) -> View:
    return x.reshaped((1,) * (len(shape) - len(x.shape)) + x.shape)


def _is_lone_constant(x: View) -> bool:
    return isinstance(x.base, Constant) and x.base.array.size == 1


def _is_number(x: View) -> bool:
    return _is_lone_constant(x) and x.base.array.dtype.kind in "if"


def _counted(axis: int, frame: Frame) -> int:
    return -1 if axis == len(frame.held) - 1 else axis


def _order_of(node: fx.Node) -> list[int]:
    """A tensor whose sizes are the numbers of its axes shows where they go."""
    probe = torch.empty(tuple(range(len(shape_of(node)))), device="meta")
    return list(evaluated(node, (probe, *node.args[1:]), {}).shape)
