"""Operators that take or give indices. An index out of range is clamped for safety, and the call then raises."""

import math

import numpy as np
import torch

from ...ir.graph import Value
from ...ir.meanings import AnyOutside, ArgExtreme, Gather
from ...ir.operations import Shape, strides_of
from ...quantization.profiles import Feature, Scan
from ..builder import Builder, literal
from ..checks import broadcast_shape, checked_axis, quantization, require
from ..table import ANY, BYTES, FLOAT, INDICES, QUANTIZED, lowers, same

_PICKED = *FLOAT, *QUANTIZED, *INDICES, "bool", "float16"
_GATHERED = [(kind, index, kind) for kind in _PICKED for index in (*INDICES, "int16")]


@lowers("GATHER", "GatherOptions", [*_GATHERED, *(("int4", index, "int8") for index in INDICES)])
def gather(b: Builder) -> None:
    x, indices = b.input(0), b.input(1)
    axis, shared = checked_axis(b.options["Axis"], len(x.shape)), b.options["BatchDims"]
    shared += len(indices.shape) * (shared < 0)
    require(0 <= shared <= axis and x.shape[:shared] == indices.shape[:shared], "the batch axes do not agree")
    size, shape = x.shape[axis], (*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :])
    _check_indices(b, indices, size)
    _require_values(x, shape)
    lead, inner = x.shape[:shared], int(np.prod(x.shape[axis + 1 :]))

    def picked(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        indices = indices.long().clamp(0, size - 1).reshape(*lead, 1, -1, 1)
        x = x.reshape(*lead, -1, size, inner)
        return x.index_select(1, indices.flatten()) if not lead else x.take_along_dim(indices, -2)

    meaning = None if lead else Gather((size,), math.prod(x.shape[:axis]))
    b.define(b.formula(picked, [x, indices], shape, meaning=meaning))


@lowers("GATHER_ND", "", _GATHERED)
def gather_nd(b: Builder) -> None:
    """Like LiteRT, it checks only that each place is inside the tensor."""
    x, indices = b.input(0), b.input(1)
    depth = indices.shape[-1]
    require(depth <= len(x.shape), f"indices of {depth} axes do not fit {list(x.shape)}")
    sizes, shape = x.shape[:depth], (*indices.shape[:-1], *x.shape[depth:])
    count = math.prod(sizes)

    def places(indices: torch.Tensor) -> torch.Tensor:
        terms = (indices[..., axis].long() * stride for axis, stride in enumerate(strides_of(sizes)))
        return sum(terms, indices.new_zeros(indices.shape[:-1], dtype=torch.int64))

    def picked(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return x.reshape(count, -1).index_select(0, places(indices).clamp(0, count - 1).flatten())

    message, check = f"an index is outside {list(x.shape)}", AnyOutside(sizes) if sizes else None
    b.fail_where(lambda indices: ((at := places(indices)) < 0) | (at >= count), indices, message, check)
    _require_values(x, shape)
    b.define(b.formula(picked, [x, indices], shape, meaning=Gather(sizes) if sizes else None))


@lowers("EMBEDDING_LOOKUP", "", [*same(_PICKED), *((kind, "float32") for kind in (*BYTES, "int4"))], at=[1])
def embedding_lookup(b: Builder) -> None:
    indices, table = b.input(0), b.input(1)
    require(len(indices.shape) == 1 and indices.dtype == np.int32, "the indices must be a vector of int32")
    rows, shape = table.shape[0], (*indices.shape, *table.shape[1:])
    _require_values(table, shape)
    _check_indices(b, indices, rows)

    def picked(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return x.reshape(rows, -1).index_select(0, indices.clamp(0, rows - 1))

    if table.dtype == b.result.dtype:
        return b.define(b.formula(picked, [table, indices], shape, meaning=Gather((rows,))))
    b.profile.needs(Feature.CONVERSION_BY_CHANNEL, quantization(b.tensor(1), allow_zero_scale=True).scales.size > 1)
    scales = literal(np.broadcast_to(quantization(b.tensor(1), allow_zero_scale=True).scales, rows))
    b.define(
        b.formula(
            lambda x, at, scales: picked(x.view(torch.int8), at) * picked(scales, at), [table, indices, scales], shape
        )
    )


@lowers("ONE_HOT", "OneHotOptions", [(index, kind) for kind in _PICKED for index in INDICES])
def one_hot(b: Builder) -> None:
    indices, (depth,) = b.input(0), b.integers(1)
    axis = checked_axis(b.options["Axis"], len(indices.shape) + 1)

    def marked(indices: torch.Tensor, on: torch.Tensor, off: torch.Tensor) -> torch.Tensor:
        return torch.where(indices[..., None] == torch.arange(depth, device=indices.device), on, off).movedim(-1, axis)

    values = [b.reshaped(b.input(position), ()) for position in (2, 3)]
    b.define(b.formula(marked, [indices, *values], (*indices.shape[:axis], depth, *indices.shape[axis:])))


@lowers("SELECT", "", [("bool", kind, kind, kind) for kind in _PICKED])
@lowers("SELECT_V2", "", [("bool", kind, kind, kind) for kind in _PICKED])
def select(b: Builder) -> None:
    condition, first, second = b.inputs
    if b.operator.name == "SELECT" and len(condition.shape) == 1 < len(first.shape):  # it picks whole rows
        condition = b.reshaped(condition, (*condition.shape, *(1,) * (len(first.shape) - 1)))
    shape = broadcast_shape(condition.shape, first.shape, second.shape)
    if math.prod(shape) == math.prod(b.result.shape) == 1:  # LiteRT keeps the declared shape of a lone value
        shape = b.result.shape
    b.define(b.formula(torch.where, [condition, first, second], shape))


@lowers("ARG_MAX", "", [(kind, index) for kind in (*FLOAT, *QUANTIZED, "int32", "bool") for index in INDICES])
@lowers("ARG_MIN", "", [(kind, index) for kind in (*FLOAT, *QUANTIZED, "int32", "bool") for index in INDICES])
def arg_extreme(b: Builder) -> None:
    """The first of equals wins."""
    x, (axis,) = b.input(0), b.integers(1)
    axis = checked_axis(axis, len(x.shape))
    is_largest = b.operator.name == "ARG_MAX"
    scan = b.profile.floats.arg_scan if x.dtype.kind == "f" else None
    first_nan_wins = scan == Scan.FROM_FIRST
    loses_lanes = scan == Scan.IN_LANES and math.prod(x.shape[axis + 1 :]) == 1 and 4 <= x.shape[axis] < 16

    def find(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return (torch.argmax if is_largest else torch.argmin)(x.byte() if x.dtype == torch.bool else x, axis)
        x = _without_lost_lanes(x, axis) if loses_lanes else x
        found = _ranks(x if is_largest else -x).argmax(axis)
        return found.masked_fill(x.select(axis, 0).isnan(), 0) if first_nan_wins else found

    meaning = None if first_nan_wins else ArgExtreme(axis, is_largest, loses_lanes)
    b.define(b.formula(find, [x], x.shape[:axis] + x.shape[axis + 1 :], meaning=meaning))


def _without_lost_lanes(x: torch.Tensor, axis: int) -> torch.Tensor:
    """LiteRT searches in four lanes, which it then compares in pairs. One that holds only NaN hides its partners."""
    x = x.movedim(axis, -1)
    end = x.shape[-1] // 4 * 4
    places = torch.arange(x.shape[-1], device=x.device)
    hides_all, hides_last = (x[..., lane:end:4].isnan().all(-1, keepdim=True) for lane in (0, 2))
    is_lost = (places < end) & (hides_all | (hides_last & (places % 4 == 3)))
    return x.masked_fill(is_lost, torch.nan).movedim(-1, axis)


def _ranks(x: torch.Tensor) -> torch.Tensor:
    """Values in the order of `x`, but with NaN below -inf."""
    return x.double().nan_to_num(nan=-torch.inf) if x.is_floating_point() else x


@lowers("TOPK_V2", "", same((*FLOAT, *QUANTIZED, *INDICES)))
def top_k(b: Builder) -> None:
    x, (count,) = b.input(0), b.integers(1)
    require(0 <= count <= x.shape[-1], f"{count} values cannot be taken from {list(x.shape)}")
    shape, index_type = (*x.shape[:-1], count), b.subgraph.tensors[b.operator.outputs[1]].dtype
    order = b.formula(lambda x: _ranks(x).sort(stable=True, descending=True)[1][..., :count], [x], shape, np.int64)
    values = b.formula(lambda x, order: x.gather(-1, order), [x, order], shape)
    b.define(values, b.formula(lambda order: order, [order], shape, index_type))


@lowers("DYNAMIC_UPDATE_SLICE", "", same([kind for kind in ANY if kind in _PICKED], 2))
def dynamic_update_slice(b: Builder) -> None:
    """A start that would leave the tensor is moved back in."""
    x, update, starts = b.inputs
    rooms = [size - part for size, part in zip(x.shape, update.shape, strict=True)]
    require(min(rooms, default=0) >= 0 and starts.shape == (len(rooms),), "the update does not fit the tensor")

    def updated(x: torch.Tensor, update: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        inside = x.new_ones((), dtype=torch.bool)
        for axis, room in enumerate(rooms):
            places = torch.arange(x.shape[axis], device=x.device) - starts[axis].clamp(0, room)
            nearest = places.clamp(0, update.shape[axis] - 1)
            update, inside = update.index_select(axis, nearest), inside[..., None] & (places == nearest)
        return torch.where(inside, update, x)

    b.define(b.formula(updated, [x, update, starts], x.shape) if update.operand.size else x)


def _check_indices(b: Builder, indices: Value, size: int) -> None:
    message = f"an index is outside 0 to {size - 1}"
    b.fail_where(lambda index: (index < 0) | (index.long() >= size), indices, message, AnyOutside((size,)))


def _require_values(x: Value, shape: Shape) -> None:
    """An empty tensor has no place to clamp an index to."""
    require(x.operand.size or 0 in shape, "it picks from an empty tensor")
