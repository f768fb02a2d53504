"""Operators that take or give indices. An index out of range is clamped for safety, and the call then raises."""

import functools
import math
import operator

import numpy as np
import torch

from ...ir.expr import INT32, INT64, TRUE, Expr, constant, param, select
from ...ir.graph import Value
from ...ir.indexing import Shape, affine, clipped, divided, indices, offset_in, pick, strides_of, within
from ...ir.operations import Extern
from ...quantization.profiles import Feature, Scan
from ..builder import Builder, loaded, loaded_at
from ..checks import broadcast_shape, checked_axis, quantization, require
from ..file import PACKED_BITS
from ..table import ANY, BYTES, FLOAT, INDICES, QUANTIZED, lowers, same

_PICKED = *FLOAT, *QUANTIZED, *INDICES, "bool", "float16", "float64", "uint16", "uint32"
_GATHERED = [(kind, index, kind) for kind in _PICKED for index in (*INDICES, "int16")]


@lowers("GATHER", "GatherOptions", [*_GATHERED, *(("int4", index, "int8") for index in INDICES)])
def gather(b: Builder) -> None:
    x, picks = b.input(0), b.input(1)
    axis, shared = checked_axis(b.options["Axis"], len(x.shape)), b.options["BatchDims"]
    shared += len(picks.shape) * (shared < 0)
    require(0 <= shared <= axis and x.shape[:shared] == picks.shape[:shared], "the batch axes do not agree")
    size, shape = x.shape[axis], (*x.shape[:axis], *picks.shape[shared:], *x.shape[axis + 1 :])
    _check_indices(b, picks, size)
    _require_values(x, shape)
    lead, outer, inner = (math.prod(part) for part in (x.shape[:shared], x.shape[shared:axis], x.shape[axis + 1 :]))
    count = math.prod(picks.shape[shared:])
    batch, before, _, after = indices((lead, outer, count, inner))
    at = clipped(loaded(picks, (lead, 1, count, 1)), size)
    b.compute(loaded_at(x, offset_in((lead, outer, size, inner), (batch, before, at, after))), shape)


@lowers("GATHER_ND", "", _GATHERED)
def gather_nd(b: Builder) -> None:
    """Like LiteRT, it checks only that each place is inside the tensor."""
    x, picks = b.input(0), b.input(1)
    depth = picks.shape[-1]
    require(depth <= len(x.shape), f"indices of {depth} axes do not fit {list(x.shape)}")
    sizes, shape = x.shape[:depth], (*picks.shape[:-1], *x.shape[depth:])
    if not sizes:
        return b.define(b.broadcast(x, shape))
    count, inner = math.prod(sizes), math.prod(x.shape[depth:])
    which, after = indices((math.prod(picks.shape[:-1]), inner))
    coordinates = (loaded_at(picks, affine([(which, depth)], axis)).cast(INT64) for axis in range(depth))
    place = functools.reduce(operator.add, map(operator.mul, coordinates, strides_of(sizes)))
    b.fail_where(_is_outside(place, count), f"an index is outside {list(x.shape)}")
    _require_values(x, shape)
    b.compute(loaded_at(x, offset_in((count, inner), (clipped(place, count), after))), shape)


@lowers("EMBEDDING_LOOKUP", "", [*same(_PICKED), *((kind, "float32") for kind in (*BYTES, *PACKED_BITS))], at=[1])
def embedding_lookup(b: Builder) -> None:
    picks, table = b.input(0), b.input(1)
    require(len(picks.shape) == 1 and picks.dtype == np.int32, "the indices must be a vector of int32")
    if b.tensor(1).blocks:
        b.profile.needs(Feature.CONVERSION_BY_CHANNEL)
        table = b.packed(b.tensor(1).dequantized)
    rows, inner, shape = table.shape[0], math.prod(table.shape[1:]), (*picks.shape, *table.shape[1:])
    _require_values(table, shape)
    _check_indices(b, picks, rows)
    row = clipped(loaded(picks, (*picks.shape, 1)), rows)
    value = loaded_at(table, offset_in((rows, inner), (row, indices([inner])[0])))
    if table.dtype.kind != "f" and b.result.dtype.kind == "f":
        scales = quantization(b.tensor(1), allow_zero_scale=True).scales
        b.profile.needs(Feature.CONVERSION_BY_CHANNEL, scales.size > 1)
        require(scales.size in (1, rows), f"{scales.size} scales do not fit {rows} rows")
        value = value.cast(np.int8) * (pick(scales, row) if scales.size > 1 else param(scales, scales.dtype))
    b.compute(value, shape)


@lowers("ONE_HOT", "OneHotOptions", [(index, kind) for kind in _PICKED for index in INDICES])
def one_hot(b: Builder) -> None:
    hot, (depth,) = b.input(0), b.integers(1)
    axis = checked_axis(b.options["Axis"], len(hot.shape) + 1)
    shape = *hot.shape[:axis], depth, *hot.shape[axis:]
    is_hot = loaded(hot, (*hot.shape[:axis], 1, *hot.shape[axis:])) == indices(shape)[axis]
    b.compute(select(is_hot, *(loaded(b.reshaped(b.input(position), ())) for position in (2, 3))), shape)


@lowers("SELECT", "", [("bool", kind, kind, kind) for kind in _PICKED])
@lowers("SELECT_V2", "", [("bool", kind, kind, kind) for kind in _PICKED])
def select_(b: Builder) -> None:
    condition, first, second = b.inputs
    if b.operator.name == "SELECT" and len(condition.shape) == 1 < len(first.shape):  # it picks whole rows
        condition = b.reshaped(condition, (*condition.shape, *(1,) * (len(first.shape) - 1)))
    shape = broadcast_shape(condition.shape, first.shape, second.shape)
    if math.prod(shape) == math.prod(b.result.shape) == 1:  # LiteRT keeps the declared shape of a lone value
        shape = b.result.shape
    b.compute(select(loaded(condition), loaded(first), loaded(second)), shape)


@lowers("ARG_MAX", "", [(kind, index) for kind in (*FLOAT, *QUANTIZED, "int32", "bool") for index in INDICES])
@lowers("ARG_MIN", "", [(kind, index) for kind in (*FLOAT, *QUANTIZED, "int32", "bool") for index in INDICES])
def arg_extreme(b: Builder) -> None:
    """The first of equals wins."""
    shape, (axis,) = b.input(0).shape, b.integers(1)
    axis = checked_axis(axis, len(shape)) - len(shape)
    result_shape = shape[:axis] + shape[axis:][1:]
    require(shape[axis] or 0 in result_shape, "it searches an empty axis")
    x, place, scan = b.load(0), indices(shape)[axis], b.profile.floats.arg_scan
    is_largest = b.operator.name == "ARG_MAX"
    if x.is_float:
        is_last_axis = math.prod(shape[axis:]) == shape[axis]
        loses_lanes = scan == Scan.IN_LANES and is_last_axis and 4 <= shape[axis] < 16
        is_out = (x != x) | _is_in_lost_lane(x, place, axis) if loses_lanes else x != x
        magnitude = x.view(INT32) & 0x7FFFFFFF  # floats rank by their bits, so that NaN can be below -inf
        rank = select(is_out, -(2**31), select(x < 0 if is_largest else x > 0, -magnitude, magnitude))
    else:
        rank = x.cast(INT32) if is_largest else -1 - x
    # One search finds both: the rank is in a key's high bits, and the place counts down in its low ones.
    bits = 15 if x.dtype.itemsize <= 2 else 31
    bits = bits if shape[axis] <= 2**bits else 31
    last = 2**bits - 1
    key = (rank.cast(INT32 if bits == 15 else INT64) << bits) | (last - place)
    found = last - (key.amax(axis) & last)
    if x.is_float and scan == Scan.FROM_FIRST:
        found = select(((x != x) & (place == 0)).amax(axis) != 0, 0, found)
    result = b.fused(found, result_shape)
    b.context.index_limits[result] = shape[axis]
    b.define(result)


def _is_in_lost_lane(x: Expr, place: Expr, axis: int) -> Expr:
    """LiteRT searches in four lanes, which it then compares in pairs. One that holds only NaN hides its partners."""
    is_in_vector, lane = within(place, place.value.size // 4 * 4), divided(place, 4)[1]
    hides_all, hides_last = ((is_in_vector & (lane == first) & (x == x)).amax(axis) == 0 for first in (0, 2))
    return is_in_vector & (hides_all | (hides_last & (lane == 3)))


@lowers("TOPK_V2", "", same((*FLOAT, *QUANTIZED, *INDICES)))
def top_k(b: Builder) -> None:
    x, (count,) = b.input(0), b.integers(1)
    require(0 <= count <= x.shape[-1], f"{count} values cannot be taken from {list(x.shape)}")
    shape, index_type = (*x.shape[:-1], count), b.subgraph.tensors[b.operator.outputs[1]].dtype

    def best(x: torch.Tensor) -> list[torch.Tensor]:
        ranks = x.double().nan_to_num(nan=-torch.inf) if x.is_floating_point() else x  # NaN is below -inf
        order = ranks.sort(stable=True, descending=True)[1][..., :count]
        return [x.gather(-1, order), order]

    b.define(*b.add_all(Extern("topk_v2", best), [x], [(shape, x.dtype), (shape, index_type)]))


@lowers("DYNAMIC_UPDATE_SLICE", "", same([kind for kind in ANY if kind in _PICKED], 2))
def dynamic_update_slice(b: Builder) -> None:
    """A start that would leave the tensor is moved back in."""
    x, update, starts = b.inputs
    rooms = [size - part for size, part in zip(x.shape, update.shape, strict=True)]
    require(min(rooms, default=0) >= 0 and starts.shape == (len(rooms),), "the update does not fit the tensor")
    if not update.operand.size:
        return b.define(x)
    inside, places = TRUE, []
    for axis, (at, room) in enumerate(zip(indices(x.shape), rooms, strict=True)):
        if room:
            at = affine([(at, 1), (clipped(loaded_at(starts, constant(axis, INT32)), room + 1), -1)])
            inside &= within(at, update.shape[axis])
        places.append(clipped(at, update.shape[axis]) if room else at)
    b.compute(select(inside, loaded_at(update, offset_in(update.shape, places)), loaded(x)), x.shape)


def _is_outside(index: Expr, size: int) -> Expr:
    return (index < 0) | (index >= param(size, INT64))


def _check_indices(b: Builder, picks: Value, size: int) -> None:
    """A call must wait for a check, so indices that cannot be outside get none."""
    if b.context.index_limits.get(picks, math.inf) > size:
        b.fail_where(_is_outside(loaded(picks), size), f"an index is outside 0 to {size - 1}")


def _require_values(x: Value, shape: Shape) -> None:
    """An empty tensor has no place to clamp an index to."""
    require(x.operand.size or 0 in shape, "it picks from an empty tensor")
