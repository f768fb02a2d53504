"""Places in tensors as expressions: sums of axes with strides, and the digits of such sums.

These nodes hold the numbers that come from shapes. Building one simplifies it, so that reshapes cancel.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np

from .expr import BOOL, INT32, TRUE, Axis, Expr, Table, constant, ordered, param, walk, widened_dtype

Shape = tuple[int, ...]
Terms = dict[Expr, int]
INDEX_OPS = "index", "affine", "floor_divide", "modulo"
ZERO = constant(0, INT32)


def strides_of(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged_axes(outermost_first: Iterable[tuple[int, ...]]) -> tuple[tuple[int, ...], ...]:
    """Each axis is a size and its strides. The result is innermost first, and has as few axes as it can."""
    axes: list[tuple[int, ...]] = []
    for size, *strides in reversed(list(outermost_first)):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1] = axes[-1][0] * size, *axes[-1][1:]
        elif size > 1:
            axes.append((size, *strides))
    return tuple(axes) or ((1, 0),)


def index(label: tuple[int, ...], size: int) -> Expr:
    return Expr("index", INT32, (), Axis(label, size)) if size > 1 else ZERO


def indices(shape: Sequence[int]) -> list[Expr]:
    """An index for each axis. They count from the last, so that shapes broadcast."""
    return [index((axis - len(shape),), size) for axis, size in enumerate(shape)]


def size_of(axes: Iterable[Expr]) -> int:
    return math.prod(axis.value.size for axis in axes)


def flat(axes: Sequence[Expr]) -> Expr:
    """The place in a contiguous tensor with these axes."""
    return offset_in([axis.value.size for axis in axes], axes)


def offset_in(shape: Sequence[int], places: Sequence[Expr]) -> Expr:
    return affine(zip(places, strides_of(shape), strict=True))


def terms_of(x: Expr) -> tuple[Terms, int]:
    if x.op == "affine":
        return dict(zip(x.args, x.value[0], strict=True)), x.value[1]
    return ({}, int(x.number)) if x.op == "constant" else ({x: 1}, 0)


def affine(terms: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of int32 nodes times their coefficients. Any that comes from data must have been clipped."""
    merged: Terms = {}
    for x, coefficient in terms:
        inner, inner_offset = terms_of(x)
        offset += coefficient * inner_offset
        for atom, own in inner.items():
            merged[atom] = merged.get(atom, 0) + coefficient * own
    atoms = sorted((atom for atom in merged if merged[atom]), key=lambda atom: -abs(merged[atom]))
    if not atoms:
        return constant(offset, INT32)
    if len(atoms) == 1 and merged[atoms[0]] == 1 and offset == 0:
        return atoms[0]
    return Expr("affine", INT32, tuple(atoms), (tuple(int(merged[atom]) for atom in atoms), int(offset)))


def divided(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Python's `divmod`. The nodes that it leaves never divide a negative number, on which back ends disagree."""
    terms, offset = terms_of(x)
    whole = [(atom, k // divisor) for atom, k in terms.items() if k % divisor == 0]
    others = [(atom, k) for atom, k in terms.items() if k % divisor]
    carry = int(affine(others, offset).bounds[0]) // divisor
    rest = affine(others, offset - carry * divisor)
    high, low = (ZERO, rest) if rest.bounds[1] < divisor else _divided_rest(rest, divisor)
    return affine([*whole, (high, 1)], carry), low


def _divided_rest(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    for factor in sorted({math.gcd(k, divisor) for k in terms_of(x)[0].values()} - {1}, reverse=True):
        high, low = divided(x, factor)
        if low.free.isdisjoint(high.free):  # so the low terms never carry
            top, middle = divided(high, divisor // factor)
            return top, affine([(middle, factor), (low, 1)])
    low = x.args[0] if x.op == "modulo" and x.value % divisor == 0 else x
    dividend, total = (x.args[0], x.value * divisor) if x.op == "floor_divide" else (x, divisor)
    return Expr("floor_divide", INT32, (dividend,), total), Expr("modulo", INT32, (low,), divisor)


def within(x: Expr, size: int) -> Expr:
    return TRUE if x.bounds[0] >= 0 and x.bounds[1] < size else Expr("within", BOOL, (x,), size)


def clipped(x: Expr, size: int) -> Expr:
    """Any integer as an index below `size`."""
    return x.clip(0, param(size - 1, INT32, (size - 1, size - 1))).cast(INT32)


def load(source: Hashable, dtype: np.dtype, size: int, place: Expr, mask: Expr = TRUE) -> Expr:
    """One of the `size` values of a tensor. Where the mask is false, the place may be outside and the value is any."""
    dtype = widened_dtype(dtype) if dtype.kind not in "biu" else dtype
    is_safe = mask is TRUE or within(place, size) is TRUE
    return Expr("load", dtype, (place,) if is_safe else (place, mask), (source, size))


def load_all(source: Hashable, dtype: np.dtype, shape: Sequence[int]) -> Expr:
    return load(source, dtype, math.prod(shape), offset_in(shape, indices(shape)))


def pick(array: np.ndarray, place: Expr) -> Expr:
    return load(Table(np.ascontiguousarray(array).ravel()), array.dtype, array.size, place)


def look_up(table: np.ndarray, x: Expr) -> Expr:
    """The entry for the low 8 or 16 bits of `x`."""
    return pick(table, x.cast(INT32) & (table.size - 1))


def store(target: Hashable, place: Expr, value: Expr) -> Expr:
    return Expr("store", value.dtype, (place, value), target)


def dense_axes(place: Expr) -> list[Expr] | None:
    """The axes, outermost first, if `place` is `flat` of them."""
    axes = list(terms_of(place)[0])
    return axes if all(axis.op == "index" for axis in axes) and flat(axes) is place else None


def rewritten(roots: Iterable[Expr], rule: Callable[[Expr, Mapping[Expr, Expr]], Expr | None]) -> tuple[Expr, ...]:
    """A rule gets a node and what its operands have become. With None, the node is made again from those."""
    roots, new = tuple(roots), dict[Expr, Expr]()
    for node in walk(roots):
        if (result := rule(node, new)) is None:
            args = [new[x] for x in node.args]
            result = node if all(map(operator.is_, args, node.args)) else _remade(node, tuple(args))
        new[node] = result
    return tuple(new[root] for root in roots)


def substituted(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    return rewritten(roots, lambda node, _: replacements.get(node))


def _remade(node: Expr, args: tuple[Expr, ...]) -> Expr:
    match node.op:
        case "affine":
            return affine(zip(args, node.value[0], strict=True), node.value[1])
        case "floor_divide" | "modulo":
            return divided(args[0], node.value)[node.op == "modulo"]
        case "within":
            return within(args[0], node.value)
        case "load":
            return load(node.value[0], node.dtype, node.value[1], *args)
        case "cast" if not args[0].is_float:
            return args[0].cast(node.dtype)
    return Expr(node.op, node.dtype, args, node.value)


def unravelled(roots: Iterable[Expr], *groups: tuple[Sequence[Expr], Expr]) -> tuple[Expr, ...]:
    """Replaces each group's axes, outermost first, by the digits of the place that follows them."""
    places = {axis: (axes, at, place) for axes, place in groups for at, axis in enumerate(axes)}

    def digit(outer: Expr, inner: Expr) -> Expr:
        (axes, first, place), last = places[outer], places[inner][1]
        high = divided(place, size_of(axes[last + 1 :]))[0]
        return divided(high, size_of(axes[first : last + 1]))[1] if first else high

    def continues(outer: Expr, inner: Expr, terms: Terms) -> bool:
        if inner not in places or outer not in places or terms[outer] != terms[inner] * inner.value.size:
            return False
        return places[outer][0] is places[inner][0] and places[outer][1] + 1 == places[inner][1]

    def rule(node: Expr, new: Mapping[Expr, Expr]) -> Expr | None:
        if node in places:
            return digit(node, node)
        if node.op != "affine":
            return None
        # Axes that are contiguous in the tensor are one digit, which saves a division.
        (terms, offset), runs = terms_of(node), list[list[Expr]]()
        for atom in terms:
            if runs and continues(runs[-1][-1], atom, terms):
                runs[-1].append(atom)
            else:
                runs.append([atom])
        return affine(((digit(run[0], run[-1]) if run[1:] else new[run[0]], terms[run[-1]]) for run in runs), offset)

    return rewritten(roots, rule)


def split_axis(axis: Expr, sizes: Sequence[int]) -> list[Expr]:
    if len(sizes) == 1:
        return [axis]
    return [index((*axis.value.label, number), size) for number, size in enumerate(sizes)]


def without_divisions(roots: Iterable[Expr]) -> tuple[Expr, ...]:
    """Splits each axis that is divided by a factor of its size."""
    roots = tuple(roots)
    for node in walk(roots):
        axis = node.args[0] if node.op in ("floor_divide", "modulo") else ZERO
        if axis.op == "index" and axis.value.size % node.value == 0:
            parts = split_axis(axis, (axis.value.size // node.value, node.value))
            return without_divisions(substituted(roots, {axis: flat(parts)}))
    return roots


def axes_in(roots: Iterable[Expr]) -> list[Expr]:
    return ordered(node for node in walk(roots) if node.op == "index")
