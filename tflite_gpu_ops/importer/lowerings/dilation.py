"""Operators that put a filling between a tensor's values."""

from collections.abc import Sequence

from ...ir.expr import TRUE, select
from ...ir.graph import Value
from ...ir.indexing import affine, divided, indices, load, offset_in, within
from ..builder import Builder, loaded
from ..checks import require
from ..table import ANY, lowers, same
from .bits import computable, reinterpreted
from .layout import Pads
from .operands import require_type, vector_option


@lowers("DILATE", "", same(ANY, 2), at=[0, 2])
def dilate(b: Builder) -> None:
    x = b.input(0)
    require_type(b, ("int32",), 1)
    b.define(dilated(b, x, b.input(2), b.integers(1), [(0, 0)] * len(x.shape)))


@lowers("STABLEHLO_PAD", "StablehloPadOptions", same(ANY, 2))
def stablehlo_pad(b: Builder) -> None:
    """If one axis is cropped away, LiteRT empties them all."""
    x = b.input(0)
    lows, highs, gaps = (vector_option(b, name) for name in ("EdgePaddingLow", "EdgePaddingHigh", "InteriorPadding"))
    require(len(lows) == len(highs), "its low and high paddings must be as many")
    y = dilated(b, x, b.input(1), [gap + 1 for gap in gaps], list(zip(lows, highs, strict=True)))
    b.define(y if y.operand.size else b.reshaped(y, [0] * len(y.shape)))


def dilated(b: Builder, x: Value, filling: Value, dilations: Sequence[int], pads: Pads) -> Value:
    """The values lie `dilations` apart, and are then padded. A negative padding crops."""
    require(len(dilations) == len(pads) == len(x.shape), f"its dilations and paddings do not fit {list(x.shape)}")
    require(min(dilations, default=1) > 0, "dilations must be positive")
    require(filling.operand.size == 1, f"it must fill with one value, not {list(filling.shape)}")
    dilations = [dilation if size > 1 else 1 for size, dilation in zip(x.shape, dilations, strict=True)]
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(x.shape, dilations, strict=True)]
    shape = tuple(max(span + sum(pair), 0) for span, pair in zip(spans, pads, strict=True))
    if shape == x.shape and not any(map(any, pads)):
        return x
    uncropped = tuple(max(low, 0) + span + max(high, 0) for span, (low, high) in zip(spans, pads, strict=True))
    b.limits.check_tensor("the dilated input", uncropped, x.dtype.itemsize)
    if not x.operand.size or 0 in shape:
        return b.broadcast(b.reshaped(filling, ()), shape)
    inside, places = TRUE, []
    for at, size, dilation, (low, _) in zip(indices(shape), x.shape, dilations, pads, strict=True):
        place, rest = divided(affine([(at, 1)], -low), dilation)
        inside &= within(place, size) & within(rest, 1)
        places.append(place)
    source = computable(b, x)
    value = load(source, source.dtype, source.operand.size, offset_in(x.shape, places), inside)
    y = b.fused(select(inside, value, loaded(computable(b, filling), ())), shape, source.dtype)
    return reinterpreted(b, y, x.dtype, shape)
