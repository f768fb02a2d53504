"""The Signal library's operators that carry sound over from call to call.

A frame that is not yet whole comes out as zeros, where tflite-micro leaves it unwritten.
"""

import math

import numpy as np

from ....ir.expr import BOOL, INT32, TRUE, Expr, constant, minimum, param, select
from ....ir.graph import Value
from ....ir.indexing import Shape, affine, indices, load, offset_in, within
from ...builder import Builder, literal, loaded, loaded_at
from ...checks import require
from ...table import lowers, same
from ..custom import custom_name
from .common import keep, option, recall, rows_of, vector

_MOST_TERMS = 16  # of one kernel's sum


@lowers(custom_name("SignalDelay"), "", same(["int16"]))
def delay(b: Builder) -> None:
    x = b.input(0)
    stream = _continued(b, x, option(b, "delay_length"))
    b.define(b.strided(stream, rows_of(x), (stream.shape[1], 1), 0, x.shape))


@lowers(custom_name("SignalFramer"), "", same(["int16"]))
def framer(b: Builder) -> None:
    """A frame for each step. The stream starts with `prefill`'s zeros, or else with invalid frames."""
    x, size, step = b.input(0), option(b, "frame_size", 1), option(b, "frame_step", 1)
    rows, length = rows_of(x)
    require(length % step == 0, f"rows of {length} are no whole number of steps of {step}")
    is_prefilled = option(b, "prefill")
    require(size >= step or not is_prefilled, "it cannot prefill frames that are shorter than their step")
    early = 0 if is_prefilled else math.ceil(size / step) - 1
    stream = _continued(b, x, size - step if is_prefilled else early * step)
    shape = rows, length // step, size
    row, frame, place = indices(shape)
    value = loaded_at(stream, affine([(row, stream.shape[1]), (frame, step), (place, 1)]))
    is_valid = literal(np.array(True))
    if early:
        seen, needed = loaded(recall(b, "steps", (), INT32)), param(early, INT32)
        keep(b, "steps", b.fused(minimum(seen + param(shape[1], INT32), needed), (), INT32))
        value = select(seen + frame >= needed, value, 0)
        is_valid = b.fused(seen >= needed, (), BOOL)
    b.define(b.fused(value, (*x.shape[:-1], *shape[1:])), is_valid)


@lowers(custom_name("SignalStacker"), "", same(["int16"]))
def stacker(b: Builder) -> None:
    """The latest rows side by side, at every `stacker_step`-th call. Copies of the first row are its left context."""
    x, right = vector(b, 0), option(b, "stacker_right_context")
    require(x.shape == (option(b, "num_channels"),), f"its num_channels is not its input's {x.operand.size}")
    shape = option(b, "stacker_left_context") + 1 + right, x.operand.size
    step = option(b, "stacker_step", 1, shape[0])
    due = loaded(recall(b, "due", (), INT32))  # in how many calls the stack is whole, or 0 before the first
    row, channel = indices(shape)
    older, is_older = _masked(recall(b, "rows", shape, x.dtype), shape, affine([(row, 1)], 1), channel)
    stack = b.fused(select(is_older & (due > 0), older, loaded(x)), shape)
    wait = select(due > 0, due - 1, param(right, INT32))
    keep(b, "rows", stack)
    keep(b, "due", b.fused(select(wait > 0, wait, param(step, INT32)), (), INT32))
    b.define(b.fused(select(wait == 0, loaded(stack), 0), [math.prod(shape)]), b.fused(wait == 0, (), BOOL))


@lowers(custom_name("SignalOverlapAdd"), "", same(["float32", "int16"]))
def overlap_add(b: Builder) -> None:
    """Frames are added in their order, and an int16 sum saturates after each."""
    x = b.input(0)
    require(len(x.shape) >= 2, f"it takes frames, not the shape {list(x.shape)}")
    frames, size = x.shape[-2:]
    rows, step = rows_of(x)[0] // frames, option(b, "frame_step", 1, size)
    overlap = math.ceil(size / step)
    shape = rows, frames + overlap - 1, step
    row, block, place = indices(shape)
    if overlap <= frames:
        parts = [(affine([(block, 1)], -age), affine([(place, 1)], age * step)) for age in reversed(range(overlap))]
    else:
        parts = [(constant(at, INT32), affine([(block, step), (place, 1)], -at * step)) for at in range(frames)]
    tail = rows, size - step
    total = constant(0, x.dtype)
    if size > step:
        carried, is_carried = _masked(recall(b, "tail", tail, x.dtype), tail, row, affine([(block, step), (place, 1)]))
        total = select(is_carried, carried, total)
    for number, part in enumerate(parts, 1):
        value, is_inside = _masked(x, (rows, frames, size), row, *part)
        total += select(is_inside, value, 0)
        total = total if total.is_float else total.clip(-(2**15), 2**15 - 1)
        if number % _MOST_TERMS == 0 or number == len(parts):
            sums = b.fused(total, shape)
            total = loaded(sums)
    strides = shape[1] * step, 1
    if size > step:
        keep(b, "tail", b.strided(sums, tail, strides, frames * step))
    b.define(b.strided(sums, (rows, frames * step), strides, 0, (*x.shape[:-2], frames * step)))


def _masked(x: Value, shape: Shape, *places: Expr) -> tuple[Expr, Expr]:
    """The value at places that may lie outside the shape, and whether they are inside."""
    is_inside = TRUE
    for place, size in zip(places, shape, strict=True):
        is_inside &= within(place, size)
    return load(x, x.dtype, x.operand.size, offset_in(shape, places), is_inside), is_inside


def _continued(b: Builder, x: Value, held: int) -> Value:
    """Each row of `x`, after the last `held` values that earlier calls gave it."""
    rows, length = rows_of(x)
    if not held:
        return b.reshaped(x, (rows, length))
    shape = rows, held + length
    row, place = indices(shape)
    old, is_old = _masked(recall(b, "past", (rows, held), x.dtype), (rows, held), row, place)
    new, _ = _masked(x, (rows, length), row, affine([(place, 1)], -held))
    stream = b.fused(select(is_old, old, new), shape)
    keep(b, "past", b.strided(stream, (rows, held), (shape[1], 1), length))
    return stream
