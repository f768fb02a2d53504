"""A bound kernel. pyopencl asks for an event at each launch, which makes a small model a tenth slower."""

import ctypes
import sys
from collections.abc import Sequence

import pyopencl as cl

from .spec import Triple

# The loader that pyopencl uses: the system's on Windows, and elsewhere whichever its extension is linked to.
_enqueue = ctypes.CDLL("OpenCL" if sys.platform == "win32" else cl._cl.__file__).clEnqueueNDRangeKernel
_Sizes = ctypes.c_size_t * 3


class Enqueue:
    def __init__(self, queue: cl.CommandQueue, kernel: cl.Kernel, grid: Sequence[int], work_group: Triple) -> None:
        self.kernel, self.work_group, self.buffers = kernel, work_group, list[object]()
        handles = ctypes.c_void_p(queue.int_ptr), ctypes.c_void_p(kernel.int_ptr)
        self._arguments = *handles, 3, None, _Sizes(*grid), _Sizes(*work_group), 0, None, None

    def __call__(self) -> None:
        if status := _enqueue(*self._arguments):
            raise RuntimeError(f"an OpenCL launch failed with status {status}")
