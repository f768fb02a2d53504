"""Where the same C++ gives other results on another processor."""

from typing import Any

import numpy as np

from ..ir.expr import INT32, Expr, call, select
from . import libm

Floats = Any  # float32 arrays, numbers or expressions


class Processor:
    """x86-64."""

    def multiply_add(self, a: Floats, b: Floats, c: Floats) -> Floats:
        """The source's a * b + c."""
        return a * b + c

    def to_int32(self, whole: Floats) -> Any:
        """NaN and what does not fit give -2**31."""
        if isinstance(whole, Expr):
            return whole.cast(INT32)
        return np.where(abs(whole) < 2**31, whole, -(2**31)).astype(np.int64)


class Arm64(Processor):
    def multiply_add(self, a: Floats, b: Floats, c: Floats) -> Floats:
        """The compiler contracts it, so it rounds once."""
        return call("fma", a, b, c) if isinstance(a, Expr) else libm.fmaf(a, b, c)

    def to_int32(self, whole: Floats) -> Any:
        """It saturates, and NaN gives 0."""
        if isinstance(whole, Expr):
            return select(whole != whole, 0, select(whole >= 2.0**31, 2**31 - 1, whole.cast(INT32)))
        return np.nan_to_num(whole.astype(np.float64)).clip(-(2**31), 2**31 - 1).astype(np.int64)


X86_64, ARM64 = Processor(), Arm64()
