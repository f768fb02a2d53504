"""Reductions over a window that slides along every axis."""

import math
from collections.abc import Callable, Sequence

from ...ir.expr import INT32, Expr, param, select
from ...ir.graph import Value
from ...ir.indexing import affine, index, indices, offset_in
from ..builder import Builder, loaded_at
from ..checks import require
from ..schema.model_generated import ReduceWindowFunction as Function
from ..table import FLOAT, INDICES, QUANTIZED, lowers, same
from .combiners import LARGEST, LEAST, PRODUCT, SUM
from .dilation import dilated
from .operands import require_type, scalar, vector_option
from .stablehlo import body_of

_TYPES = same((*FLOAT, "float64", *QUANTIZED, *INDICES, "bool"), 2)
_COMBINERS = {Function.ADD: SUM, Function.MUL: PRODUCT, Function.MAXIMUM: LARGEST, Function.MINIMUM: LEAST}
_COMBINERS |= {Function.ALL: LEAST, Function.ANY: LARGEST}
_BODIES = {
    **dict.fromkeys(("ADD", "STABLEHLO_ADD"), Function.ADD),
    **dict.fromkeys(("MUL", "STABLEHLO_MULTIPLY"), Function.MUL),
    **dict.fromkeys(("MAXIMUM", "STABLEHLO_MAXIMUM"), Function.MAXIMUM),
    **dict.fromkeys(("MINIMUM", "STABLEHLO_MINIMUM"), Function.MINIMUM),
    **dict.fromkeys(("LOGICAL_AND", "STABLEHLO_AND"), Function.ALL),
    "LOGICAL_OR": Function.ANY,
}


@lowers("REDUCE_WINDOW", "ReduceWindowOptions", _TYPES)
def reduce_window(b: Builder) -> None:
    require_type(b, ("int64",), 2, 3, 4)
    _reduce_windows(b, b.input(0), b.options["ReduceFunction"], *map(b.integers, (2, 3, 4)))


@lowers("STABLEHLO_REDUCE_WINDOW", "StablehloReduceWindowOptions", _TYPES)
def stablehlo_reduce_window(b: Builder) -> None:
    """The initial value also fills the padding and the gaps, and counts once for each of those cells."""
    x, body = b.input(0), body_of(b, "BodySubgraphIndex")
    require(body in _BODIES, f"its body must be one sum, product, extreme or logical operator, not {body or 'empty'}")
    ones = [1] * len(x.shape)
    strides, gaps, dilations = (
        vector_option(b, name) or ones for name in ("WindowStrides", "BaseDilations", "WindowDilations")
    )
    padding = vector_option(b, "Padding") or [0, 0] * len(x.shape)
    require(len(padding) == 2 * len(x.shape), f"its padding does not fit {list(x.shape)}")
    x = dilated(b, x, b.input(1), gaps, list(zip(padding[::2], padding[1::2], strict=True)))
    _reduce_windows(b, x, _BODIES[body], vector_option(b, "WindowDimensions"), strides, dilations)


def _reduce_windows(
    b: Builder, x: Value, function: int, window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> None:
    require(function in _COMBINERS, f"the function {function} does not exist")
    require(len(window) == len(strides) == len(dilations) == len(x.shape), f"its window does not fit {list(x.shape)}")
    require(min(*window, *strides, *dilations, 1, 1) > 0, "sizes, strides and dilations must be positive")
    axes = zip(x.shape, window, strides, dilations, strict=True)
    shape = [max((size - (taps - 1) * dilation - 1) // stride + 1, 0) for size, taps, stride, dilation in axes]
    if 0 in shape:
        return b.compute(scalar(b, 1), shape)
    b.limits.check_tensor("all its windows", (math.prod(shape), math.prod(window)), x.dtype.itemsize)
    taps = [index((axis,), size) for axis, size in enumerate(window)]
    places = map(affine, zip(zip(indices(shape), strides, strict=True), zip(taps, dilations, strict=True), strict=True))
    term, start, combiner = loaded_at(x, offset_in(x.shape, list(places))), scalar(b, 1), _COMBINERS[function]
    if function in (Function.ALL, Function.ANY):
        term, start = term != 0, start != 0
    over = range(len(window))
    if term.is_float and combiner in (LARGEST, LEAST):
        tap = offset_in(window, taps)
        last_nan = select(term != term, tap, -1).amax(*over)
        best = combiner.reduce(select(tap > last_nan, term, combiner.identity(term.dtype)), *over)
        return b.compute(_after_nan(combiner.pair, start, best, last_nan, math.prod(window)), shape)
    b.compute(combiner.pair(start, combiner.reduce(term, *over)), shape)


def _after_nan(pair: Callable[[Expr, Expr], Expr], start: Expr, best: Expr, last_nan: Expr, count: int) -> Expr:
    """In LiteRT's search for an extreme, NaN replaces the best so far, and the next value replaces NaN."""
    is_start_lost = (last_nan >= 0) | (start != start)
    return select(last_nan == param(count - 1, INT32), math.nan, select(is_start_lost, best, pair(start, best)))
