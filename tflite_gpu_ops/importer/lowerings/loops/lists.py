"""The lists in which a loop gathers its results, as TensorFlow's TensorArray does.

Newer converters set an item with DYNAMIC_UPDATE_SLICE. Older ones join a SLICE of the items before it, the item, and a
SLICE of those after it. The shapes of those slices change from turn to turn, so the three are lowered as one update.
"""

import functools
import math
from collections import Counter
from typing import NamedTuple

from ....ir.expr import INT32, INT64, Expr, select
from ....ir.graph import Value
from ....ir.indexing import affine, clipped, indices, offset_in, strides_of, within
from ...builder import Builder, loaded, loaded_at
from ...checks import NeedsValueError
from ...file import Operator, Subgraph
from ...table import Function
from ..indexing import dynamic_update_slice
from .slices import Check, add_check, entry, moving_index, moving_slice


class Update(NamedTuple):
    whole: Value
    item: Value  # its values are neighbours in the list
    start: Value  # their first place there, an int32


class Lists:
    """The lowerings that a body's operators need to read and write lists, and what those leave to be checked."""

    def __init__(self, body: Subgraph) -> None:
        self.overrides: dict[int, Function | None] = {}
        self.updates: dict[Value, Update] = {}  # by their results
        self.checks: list[Check] = []
        writers = {index: position for position, each in enumerate(body.operators) for index in each.outputs}
        readers = Counter([*body.outputs, *(index for each in body.operators for index in each.inputs)])
        for position, each in enumerate(body.operators):
            if each.name == "DYNAMIC_UPDATE_SLICE":
                self.overrides[position] = self._update_slice
            elif each.name == "SLICE":
                self.overrides[position] = functools.partial(moving_slice, self.checks)
            elif each.name == "STRIDED_SLICE":
                self.overrides[position] = moving_index
            elif each.name == "CONCATENATION" and len(each.inputs) == 3 and not each.options.get("Axis"):
                sides = [writers[index] for index in each.inputs[::2] if index in writers and readers[index] == 1]
                slices = [body.operators[side] for side in sides]
                if _are_slices_of_a_list(body, slices, each):
                    self.overrides |= dict.fromkeys(sides)
                    self.overrides[position] = functools.partial(self._join, slices[0], slices[1])

    def _update_slice(self, b: Builder) -> None:
        dynamic_update_slice(b)
        whole, item, starts = b.inputs
        first = next((axis for axis, size in enumerate(item.shape) if size > 1), len(item.shape))
        if item.operand.size and item.shape[first + 1 :] == whole.shape[first + 1 :]:
            rooms = (size - part for size, part in zip(whole.shape, item.shape, strict=True))
            places = [clipped(entry(starts, axis), room + 1) for axis, room in enumerate(rooms)]
            start = b.fused(affine(zip(places, strides_of(whole.shape), strict=True)), (), INT32)
            self.updates[b.value(b.operator.outputs[0])] = Update(whole, item, start)

    def _join(self, before: Operator, after: Operator, b: Builder) -> None:
        whole, item = b.value(before.inputs[0]), b.input(1)
        begins, sizes = ([b.value(each.inputs[position]) for each in (before, after)] for position in (1, 2))
        is_item = (
            item.dtype == whole.dtype and item.shape[1:] == whole.shape[1:] and len(item.shape) == len(whole.shape)
        )
        are_vectors = all(x.shape == (len(whole.shape),) and x.dtype in (INT32, INT64) for x in (*begins, *sizes))
        if not (is_item and are_vectors and whole.shape and 0 < item.operand.size <= whole.operand.size):
            raise NeedsValueError
        (length, *rest), count = whole.shape, item.shape[0]
        row = entry(sizes[0], 0)
        fits = [row >= 0, entry(begins[0], 0) == 0, entry(begins[1], 0) == row + count]
        fits.append(_reaches_end(entry(sizes[1], 0), length - count - row))
        for axis, size in enumerate(rest, 1):
            fits += [entry(x, axis) == 0 for x in begins] + [_reaches_end(entry(x, axis), size) for x in sizes]
        add_check(b, self.checks, fits, row > length - count, f"an item is outside a list of {length}")
        start = b.fused(affine([(clipped(row, length - count + 1), math.prod(rest))]), (), INT32)
        (place,) = indices([whole.operand.size])
        at = affine([(place, 1), (clipped(loaded(start), whole.operand.size), -1)])
        new = loaded_at(item, offset_in([item.operand.size], [clipped(at, item.operand.size)]))
        result = b.fused(select(within(at, item.operand.size), new, loaded_at(whole, place)), whole.shape)
        b.define(result)
        b.merged = [whole, item, *begins, *sizes]
        self.updates[result] = Update(whole, item, start)


def _are_slices_of_a_list(body: Subgraph, slices: list[Operator], join: Operator) -> bool:
    if [(each.name, len(each.inputs)) for each in slices] != [("SLICE", 3)] * 2:
        return False
    before, after = slices
    is_moving = body.tensors[before.inputs[2]].stored is None
    is_rescaled = any(body.tensors[index].type == "uint8" for index in join.outputs)
    return (
        before.inputs[0] == after.inputs[0]
        and min(*before.inputs, *after.inputs) >= 0
        and is_moving
        and not is_rescaled
    )


def _reaches_end(size: Expr, whole: Expr | int) -> Expr:
    return (size == -1) | (size == whole)
