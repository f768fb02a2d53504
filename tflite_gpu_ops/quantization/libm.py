"""The C library's float32 functions. Tables depend on their last bit, and numpy's differ."""

import ctypes
import sys
from collections.abc import Callable

import numpy as np

_library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def _function(name: str, arguments: int = 1) -> Callable[..., np.ndarray]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_float, *[ctypes.c_float] * arguments)
    return np.vectorize(prototype((name, _library)), [np.float32])


expf, expm1f, logf, tanhf, erfcf = map(_function, ("expf", "expm1f", "logf", "tanhf", "erfcf"))
fmaf = _function("fmaf", 3)
