"""Bound kernels and transfers. pyopencl asks for an event at each, which makes a small model a tenth slower."""

import ctypes
import sys
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from .memory import Arena
from .spec import Triple

# The loader that pyopencl uses: the system's on Windows, and elsewhere whichever its extension is linked to.
_loader = ctypes.CDLL("OpenCL" if sys.platform == "win32" else cl._cl.__file__)
_enqueue = _loader.clEnqueueNDRangeKernel
_Sizes = ctypes.c_size_t * 3


class Enqueue:
    def __init__(self, queue: cl.CommandQueue, kernel: cl.Kernel, grid: Sequence[int], work_group: Triple) -> None:
        self.kernel, self.work_group, self.buffers = kernel, work_group, list[object]()
        handles = ctypes.c_void_p(queue.int_ptr), ctypes.c_void_p(kernel.int_ptr)
        self._arguments = *handles, 3, None, _Sizes(*grid), _Sizes(*work_group), 0, None, None

    def __call__(self) -> None:
        if status := _enqueue(*self._arguments):
            raise RuntimeError(f"an OpenCL launch failed with status {status}")


class Transfer:
    """Of a span between an arena and its mirror. It is only queued."""

    def __init__(self, arena: Arena, mirror: np.ndarray, span: range, is_upload: bool) -> None:
        self.is_upload, self._ends = is_upload, (arena.buffer, mirror)  # which must outlive their addresses
        self._copy = _loader.clEnqueueWriteBuffer if is_upload else _loader.clEnqueueReadBuffer
        handles = ctypes.c_void_p(arena.device.queue.int_ptr), ctypes.c_void_p(arena.buffer.int_ptr)
        host = mirror[span.start : span.stop]
        extent = ctypes.c_size_t(span.start), ctypes.c_size_t(host.nbytes), ctypes.c_void_p(host.ctypes.data)
        self._arguments = *handles, 0, *extent, 0, None, None

    def __call__(self) -> None:
        if status := self._copy(*self._arguments):
            raise RuntimeError(f"an OpenCL transfer failed with status {status}")
