"""Runs of arithmetic that torch has one name for. A rule is a pattern and a function, which may decline with None.

A pattern is a tuple of a call's target and its arguments, a list of alternatives, a name to bind, or a number.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from operator import add, mul, pow, sub, truediv
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from ..writer import Proxy
from .draft import Draft, shape_of
from .ranges import clamp_bounds, known_range

Found = dict[str, Any]
Build = Callable[..., Proxy | None]


class Rule(NamedTuple):
    pattern: Any
    build: Build  # of the draft, the node that matched, and what the pattern's names stand for


ARITHMETIC: list[Rule] = []
LAYERS: list[Rule] = []  # for after the layout is final


def rewrite(draft: Draft, rules: Sequence[Rule]) -> None:
    for node in list(draft.graph.nodes):
        if node.op in ("placeholder", "get_attr", "output"):
            continue
        draft.origin = node.meta["origin"]
        with draft.graph.inserting_before(node):
            results = (
                rule.build(draft, node, **fx.map_arg(found, draft.proxy))
                for rule in rules
                for found in _matches(rule.pattern, node, {})
            )
            result = next((x for x in results if x is not None), None)
        if result is not None:
            node.replace_all_uses_with(result.node)
            _erase(node)
    draft.prune()


def _erase(node: fx.Node) -> None:
    """At once, so that later rules see who else reads a node."""
    operands = node.all_input_nodes
    node.graph.erase_node(node)
    for x in operands:
        if not x.users and x.op.startswith("call_") and x.target != "size" and not x._erased:
            _erase(x)


def _matches(pattern: Any, x: Any, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        if found.get(pattern, x) == x:
            yield found | {pattern: x}
    elif isinstance(pattern, list):
        for alternative in pattern:
            yield from _matches(alternative, x, found)
    elif not isinstance(pattern, tuple):
        if isinstance(x, int | float) and math.isclose(x, pattern, rel_tol=1e-4):
            yield found
    elif isinstance(x, fx.Node):
        arguments = (*x.args, *bounds) if (bounds := clamp_bounds(x)) else x.args
        if x.target == pattern[0] and len(arguments) == len(pattern) - 1:
            for order in (arguments, arguments[::-1]) if x.target in (add, mul) else (arguments,):
                yield from _all_match(pattern[1:], order, found)


def _all_match(patterns: Sequence, arguments: Sequence, found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for more in _matches(patterns[0], arguments[0], found):
        yield from _all_match(patterns[1:], arguments[1:], more)


def _rule(rules: list[Rule], pattern: Any) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        rules.append(Rule(pattern, build))
        return build

    return register


def _listed(x: Proxy, axes: Any) -> list[int]:
    return [axis % len(shape_of(x.node)) for axis in ([axes] if isinstance(axes, int) else axes)]


@_rule(ARITHMETIC, (mul, ("sum", "x", "axes"), "share"))
def _mean(draft: Draft, node: fx.Node, x: Proxy, axes: Any, share: Any) -> Proxy | None:
    count = math.prod(shape_of(x.node)[axis] for axis in _listed(x, axes))
    is_mean = isinstance(share, float) and math.isclose(share * count, 1, rel_tol=2e-7)
    return x.mean(axes, keepdim=True) if is_mean else None


@_rule(ARITHMETIC, (mul, "x", "x"))
def _square(draft: Draft, node: fx.Node, x: Proxy) -> Proxy:
    return x**2


@_rule(ARITHMETIC, (mul, "x", (torch.sigmoid, "x")))
def _silu(draft: Draft, node: fx.Node, x: Proxy) -> Proxy:
    return functional.silu(x)


@_rule(ARITHMETIC, (torch.where, "condition", "a", "b"))
def _logic(draft: Draft, node: fx.Node, condition: Proxy, a: Proxy, b: Proxy) -> Proxy | None:
    """onnxruntime has no Where for bools."""
    return (condition & a) | (torch.logical_not(condition) & b) if node.meta["example"].dtype == torch.bool else None


_RAMP = functional.hardtanh, (add, "x", 3), 0, 6


@_rule(ARITHMETIC, [(mul, _RAMP, 1 / 6), (truediv, _RAMP, 6)])
def _hardsigmoid(draft: Draft, node: fx.Node, x: Proxy) -> Proxy:
    return functional.hardsigmoid(x)


@_rule(ARITHMETIC, [(mul, "x", (functional.hardsigmoid, "x")), (mul, (mul, "x", _RAMP), 1 / 6)])
@_rule(ARITHMETIC, [(truediv, (mul, "x", _RAMP), 6), (mul, (mul, "x", 1 / 6), _RAMP)])
def _hardswish(draft: Draft, node: fx.Node, x: Proxy) -> Proxy:
    return functional.hardswish(x)


def _over_root(numerator: Any, square: Any) -> list[tuple]:
    return [(mul, numerator, (torch.rsqrt, square)), (truediv, numerator, (torch.sqrt, square))]


_MEAN = "mean", "x", "axes"
_CENTERED = sub, "x", _MEAN
_VARIANCE = add, ("mean", (pow, _CENTERED, 2), "axes"), "eps"
_SCALE = [(torch.rsqrt, _VARIANCE), (mul, (torch.rsqrt, _VARIANCE), "gain")]


@_rule(ARITHMETIC, _over_root(_CENTERED, _VARIANCE))
@_rule(ARITHMETIC, [(add, (mul, "x", s), (sub, "bias", (mul, _MEAN, s))) for s in _SCALE])
def _norm(draft: Draft, node: fx.Node, x: Proxy, axes: Any, eps: Any, gain: Any = None, bias: Any = 0) -> Proxy | None:
    """A quantized one does not match: its inner tensors saturate, which changes the result on unusual inputs."""
    shape, axes = shape_of(x.node), _listed(x, axes)
    if not isinstance(eps, float):
        return None
    if len(axes) == 1:
        y = _along(draft, nn.LayerNorm(shape[axes[0]], eps, elementwise_affine=False), x, axes[0])
    elif axes == [2, 3] and len(shape) == 4:
        y = functional.instance_norm(x, eps=eps)
    else:
        return None
    y = y if gain is None else y * gain
    return y if isinstance(bias, int | float) and bias == 0 else y + bias


@_rule(ARITHMETIC, _over_root("x", (add, ("mean", (pow, "x", 2), "axes"), "eps")))
def _rms_norm(draft: Draft, node: fx.Node, x: Proxy, axes: Any, eps: Any) -> Proxy | None:
    if not isinstance(eps, float) or not isinstance(axes, int):
        return None
    return _along(draft, nn.RMSNorm(shape_of(x.node)[axes], eps, elementwise_affine=False), x, axes)


def _along(draft: Draft, layer: nn.Module, x: Proxy, axis: int) -> Proxy:
    if axis in (-1, len(shape_of(x.node)) - 1):
        return draft.layer(layer, x)
    return draft.layer(layer, x.movedim(axis, -1)).movedim(-1, axis)


@_rule(LAYERS, [(mul, "x", "vector"), (add, "x", "vector")])
def _affine_norm(draft: Draft, node: fx.Node, x: Any, vector: Any) -> Proxy | None:
    """A norm takes in the gain after it, and then the bias."""
    if not (isinstance(x, fx.Proxy) and isinstance(vector, fx.Proxy)) or len(x.node.users) > 1:
        return None
    layer, values = draft.member(x.node), draft.member(vector.node)
    if not isinstance(layer, nn.LayerNorm | nn.RMSNorm) or not isinstance(values, nn.Parameter):
        return None
    takes_gain = node.target is mul and layer.weight is None
    takes_bias = node.target is add and isinstance(layer, nn.LayerNorm) and layer.weight is not None
    if values.shape != layer.normalized_shape or not (takes_gain or (takes_bias and layer.bias is None)):
        return None
    layer.elementwise_affine = True
    setattr(layer, "weight" if takes_gain else "bias", nn.Parameter(values.detach().clone()))
    return x


@_rule(LAYERS, "y")
def _padded_window(draft: Draft, node: Any, y: Proxy) -> Proxy | None:
    """A convolution or a max pool takes in its padding, if the same on the far sides would add no window."""
    layer, is_pool = draft.member(node), node.target is functional.max_pool2d
    if not (is_pool or isinstance(layer, nn.Conv2d)):
        return None
    pad: Any = node.args[0]
    if pad.target is not functional.pad or pad.kwargs["mode"] != "constant" or len(pad.args[1]) > 4:
        return None
    x, fill = draft.proxy(pad.args[0]), pad.kwargs["value"] or 0
    left, right, top, bottom = (*pad.args[1], 0, 0)[:4]
    if not (0 <= left >= right and 0 <= top >= bottom):
        return None
    if is_pool:
        kernel, stride = node.args[1], node.kwargs["stride"]
        is_neutral = fill <= known_range(x.node)[0] or not (top or left)
        if not is_neutral or 2 * top > kernel[0] or 2 * left > kernel[1]:
            return None
        y = functional.max_pool2d(x, kernel, stride, (top, left))
    elif not fill and not any(layer.padding):
        layer = copy.copy(layer)
        layer.padding = top, left
        y = draft.layer(layer, x)
    return y if y.node is not node and shape_of(y.node) == shape_of(node) else None


@_rule(LAYERS, "y")
def _dropped_axes(draft: Draft, node: fx.Node, y: Proxy) -> Proxy | None:
    """A reduction need not keep the axes that the next call drops."""
    total: Any = node.args[0] if node.target in ("flatten", "reshape", "squeeze") else None
    if total is None or total.op != "call_method" or total.kwargs != {"keepdim": True} or len(total.users) > 1:
        return None
    x = draft.proxy(total.args[0])
    rest = tuple(size for axis, size in enumerate(shape_of(total)) if axis not in _listed(x, total.args[1]))
    return getattr(x, total.target)(total.args[1]) if rest == shape_of(node) else None


@_rule(LAYERS, "y")
def _activation(draft: Draft, node: fx.Node, y: Proxy) -> Proxy | None:
    """A clamp loses each end that nothing can reach. An 8-bit range that stands for ReLU6 may end just short of 6."""
    if not (bounds := clamp_bounds(node)):
        return None
    x, (low, high) = draft.proxy(node.all_input_nodes[0]), bounds
    least, most = known_range(x.node)
    is_six = math.isclose(high, 6, rel_tol=1e-3 if draft.origin.is_quantized else 0)
    ends = {name: end for name, end, acts in (("min", low, least < low), ("max", high, most > high)) if acts}
    if low == 0 and is_six and ends:
        y = functional.relu6(x)
    elif ends.get("min") == 0:
        y = functional.relu(x).clamp(max=high) if "max" in ends else functional.relu(x)
    elif ends:
        y = x.clamp(low, high) if len(ends) == 2 else x.clamp(**ends)
    else:
        return x
    y.node.meta["range"] = node.meta["range"]
    return y
