"""What the primitives of backends/primitives.py need beside `tl`. Generated kernels see all of this module."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from .common import as_index, entry_of, program, wait_for_input  # noqa: F401
from .int16_convolution import dense_int16_sums, depthwise_int16_sums  # noqa: F401
from .linear import layer_sums, prefetch  # noqa: F401
from .matrix import store_extremes  # noqa: F401
from .row_ranges import row_ends  # noqa: F401
from .tall_layer import held_weights, tall_sums  # noqa: F401


def _from_libdevice(name: str, in_numpy: Callable[..., np.ndarray]) -> Any:
    """Triton's interpreter has no libdevice."""
    if not triton.knobs.runtime.interpret:
        return getattr(libdevice, name)
    from triton.runtime.interpreter import TensorHandle

    def interpreted(*operands: tl.tensor) -> tl.tensor:
        first = functools.reduce(lambda a, b: tl.broadcast(a, b)[0], operands)
        result = np.asarray(in_numpy(*(x.handle.data for x in operands)))
        return tl.tensor(TensorHandle(result, first.handle.dtype), first.type)

    return interpreted


def _fma_in_torch(*operands: np.ndarray) -> np.ndarray:
    """The compiler's process does not import torch."""
    import torch

    from tflite_gpu_ops.backends import primitives

    return primitives.fma(*map(torch.tensor, operands)).numpy()


atan2 = _from_libdevice("atan2", np.arctan2)
expm1 = _from_libdevice("expm1", np.expm1)
fast_divide = _from_libdevice("fast_dividef", np.divide)
fma = _from_libdevice("fma", _fma_in_torch)
fmod = _from_libdevice("fmod", np.fmod)
power = _from_libdevice("pow", np.power)
rint = _from_libdevice("nearbyint", np.rint)  # AMD has no other name for it under Triton 3.6
tanh = _from_libdevice("tanh", np.tanh)
trunc = _from_libdevice("trunc", np.trunc)
exp = _from_libdevice("exp", np.exp)  # tl.exp loses a bit for each doubling of its argument


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's `/` is approximate in float32."""
    a, b = tl.broadcast(a, b)
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return divide(tl.full((), 1, tl.float32), tl.sqrt_rn(x))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """`tl.sigmoid` has the same accuracy, and spends two thirds of its instructions on subnormal numbers."""
    return fast_divide(tl.full(x.shape, 1, tl.float32), 1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def clip(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def clip_size(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """From Hopper on this is one instruction. Triton finds it only where the negation has the shape of `x`."""
    x, limit = tl.broadcast(x, limit)
    return tl.clamp(x, -limit, limit, tl.PropagateNan.ALL)


@triton.jit
def wide_product(a: tl.tensor, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Of int64 values that fit int32. The compiler often misses that, and takes four instructions for one."""
    if C.is_nvidia:
        operands = [a.to(tl.int32), b.to(tl.int32)]
        return tl.inline_asm_elementwise("mul.wide.s32 $0, $1, $2;", "=l,r,r", operands, tl.int64, True, 1)
    else:
        return a * b


@triton.jit
def round_away(x: tl.tensor) -> tl.tensor:
    whole = trunc(x)
    return tl.where(tl.abs(x - whole) >= 0.5, whole + tl.where(x < 0, -1.0, 1.0), whole)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """The normal tail over exp(-x²/2) is fitted to 4e-7 of its value. That takes half the instructions of `erfc`."""
    u = tl.fma(tl.abs(x), 0.3125, 1.0)
    t = tl.rsqrt(u * u)
    ratio = tl.fma(t, 0.035325523, -0.13579229)
    ratio = tl.fma(ratio, t, 0.14034028)
    ratio = tl.fma(ratio, t, -0.00450738)
    ratio = tl.fma(ratio, t, 0.10539366)
    ratio = tl.fma(ratio, t, 0.109675005)
    ratio = tl.fma(ratio, t, 0.12490291)
    ratio = tl.fma(ratio, t, 0.12466238)
    tail = ratio * t * tl.exp2(x * x * -0.72134752)
    return x * tl.where(x < 0, tail, 1 - tail)


@triton.jit
def half_gelu(x: tl.tensor) -> tl.tensor:
    """x times the sigmoid of a fitted polynomial, in half the instructions again."""
    square = tl.minimum(x * x, 36.0)
    divisor = 1 + tl.exp2(x * tl.fma(tl.fma(square, 0.0010178724, -0.10679794), square, -2.3010969))
    return x * tl.rsqrt(divisor * divisor)


@triton.jit
def small_to_float(x: tl.tensor) -> tl.tensor:
    """Below 2**22. Going through the bits of 1.5 * 2**23 has several times the rate of a conversion."""
    return (x.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def from_words(low: int, high: int) -> tl.tensor:
    return tl.cast(high, tl.int64) << 32 | tl.cast(low, tl.int32).to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b
