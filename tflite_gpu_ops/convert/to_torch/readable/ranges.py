"""Bounds on the values of a node, which show the clamps that can never act. Weights may be trained, so have none."""

import math
import operator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

Range = tuple[float, float]
_ANY = -math.inf, math.inf
_FIXED: dict[Any, Range] = {
    **dict.fromkeys((torch.sigmoid, torch.softmax, functional.hardsigmoid), (0.0, 1.0)),
    **dict.fromkeys((torch.tanh, torch.sin, torch.cos), (-1.0, 1.0)),
    **dict.fromkeys((torch.abs, torch.exp, torch.sqrt, torch.rsqrt), (0.0, math.inf)),
}
# These pick or average their input's values.
_KEEPING = {
    *("amax", "amin", "expand", "flatten", "flip", "index_select", "mean", "permute", "reshape", "squeeze"),
    *("transpose", "unsqueeze", operator.getitem, functional.avg_pool2d, functional.interpolate, functional.max_pool2d),
}
# These are x times something from 0 to 1, and have these least values.
_GATED = {functional.silu: -0.279, functional.hardswish: -0.375, functional.gelu: -0.171}


def known_range(x: Any) -> Range:
    if isinstance(x, fx.Node):
        return x.meta.get("range", _ANY)
    return (x, x) if isinstance(x, int | float) else _ANY


def clamp_bounds(node: fx.Node) -> Range | None:
    """Of the calls that `clamped` writes."""
    named: Any = node.kwargs
    if node.target is functional.hardtanh:
        return named["min_val"], named["max_val"]
    if node.target is torch.relu:
        return 0.0, math.inf
    return (named["min"], math.inf) if node.target == "clamp" and named.keys() == {"min"} else None


def range_of(node: fx.Node) -> Range:
    target, arguments = node.target, node.args
    if node.op not in ("call_function", "call_method") or not arguments:
        return _ANY
    low, high = known_range(arguments[0])
    if bounds := clamp_bounds(node):
        return min(max(low, bounds[0]), bounds[1]), min(max(high, bounds[0]), bounds[1])
    if target in _KEEPING:
        return low, high
    if target in _GATED:
        return max(min(low, 0), _GATED[target]), max(high, 0)
    if target is torch.cat and isinstance(arguments[0], list):
        return _hull(*(end for x in arguments[0] for end in known_range(x)))
    if target is operator.pow and arguments[1] == 2:
        return 0.0, math.inf
    if target is functional.pad:
        return _hull(low, high, *known_range(node.kwargs.get("value") or 0))
    if target in (operator.add, operator.sub, operator.mul) and callable(target):
        return _hull(*(target(a, b) for a in (low, high) for b in known_range(arguments[1])))
    return _FIXED.get(target, _ANY)


def _hull(*ends: float) -> Range:
    return _ANY if any(map(math.isnan, ends)) else (min(ends), max(ends))
