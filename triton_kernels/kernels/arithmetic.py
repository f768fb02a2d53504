"""A function of one or two operands that broadcast, or a table of it. Floats are rounded as IEEE 754 asks."""

import triton
import triton.language as tl

from .common import as_index, program, slotted, strided, wait_for_input, widened
from .epilogue import clamp_float


@triton.jit(do_not_specialize=["samples"])
def kernel(x: tl.tensor, other: tl.tensor, y: tl.tensor, table: tl.tensor, samples: int, C: tl.constexpr) -> None:
    index = program(C) * C.block + tl.arange(0, C.block)
    stored = index < as_index(samples, C) * C.outputs
    wait_for_input(C)
    a = widened(tl.load(x + strided(index, C.x_axes), stored, 0))
    if other is None:
        value = _of_one(a, table, C)
    else:
        value = _of_two(a, widened(tl.load(other + strided(index, C.other_axes), stored, 0)), table, C)
    tl.store(y + slotted(index, C), clamp_float(value, C.bounds, keeps_sign=True), stored)


@triton.jit
def _of_one(a: tl.tensor, table: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.function == "lookup":
        a = tl.load(table + (a & C.table_mask))
    elif C.function == "abs":
        a = tl.abs(a)
    elif C.function == "neg":
        a = 0.0 - a if C.approximates else a * -1
    elif C.function == "square":
        a = a * a
    elif C.function == "sqrt":
        a = tl.sqrt_rn(a)
    elif C.function == "rsqrt":
        one = tl.where(a == 0, 0.0, 1.0) if C.approximates else tl.full(a.shape, 1, tl.float32)  # 0 / 0 is NaN
        a = tl.div_rn(one, tl.sqrt_rn(a))
    elif C.function == "leaky_relu":
        a = tl.where(a > 0, a, a * C.alpha)
    else:
        tl.static_assert(C.function == "cast")
    return a


@triton.jit
def _of_two(a: tl.tensor, b: tl.tensor, table: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.function == "lookup":
        a = tl.load(table + ((a << 8 | b & 255) & C.table_mask))
    elif C.function == "mul":
        a = a * b
    elif C.function == "add":
        a = a + b
    elif C.function == "floor_div":
        a = tl.floor(a.to(tl.float64) / b.to(tl.float64)).to(tl.int64).to(tl.int32)
    elif C.function == "sub":
        a = a - b
    elif C.function == "div":
        a = tl.div_rn(a, b)
    elif C.function == "squared_difference":
        a = (a - b) * (a - b)
    elif C.function == "prelu":
        a = tl.where(a >= 0, a, a * b)
    elif C.function == "maximum":
        a = tl.where(a > b, a, b)
    else:
        tl.static_assert(C.function == "minimum")
        a = tl.where(a < b, a, b)
    return a
