"""Each operator on OpenCL, beside CLBlast and eager torch. Tensors are on the device, and weights are packed."""

import ctypes
import ctypes.util
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import pyopencl as cl
import torch
from opencl import queued_seconds
from operator_cases import FAMILIES, Case, checked
from operators import floor_microseconds, microseconds, products_per_microsecond
from records import Run, make_parser
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.opencl_fallback.device import Device, open_device
from tflite_gpu_ops.backends.opencl_fallback.kernel import OpenClKernel
from tflite_gpu_ops.backends.opencl_fallback.memory import allocate

_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112


class _OnCpu(TorchDispatchMode):
    """OpenCL takes its torch tensors from the CPU."""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: tuple = (), named: Any = None) -> Any:
        return function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments), **named or {})


def opencl_microseconds(case: Case) -> float:
    launches, bind = [], OpenClKernel.launches

    def keeping(*arguments: Any) -> list:
        launches.extend(bind(*arguments))
        return launches

    with mock.patch.object(OpenClKernel, "launches", keeping), tgo.use_backend("opencl"), _OnCpu():
        result = case.ours(*case.inputs)
    checked(case, result.to(case.inputs[0].device))
    return queued_seconds(open_device(None), launches) * 1e6


def clblast_microseconds(case: Case) -> float | None:
    """The bare products, in float32: CLBlast has no integers, and float16 only where a driver advertises it."""
    if not case.matrices or not (name := ctypes.util.find_library("clblast")):
        return None
    library, device = ctypes.CDLL(name), open_device(None)
    return queued_seconds(device, [_product(library, device, *sizes) for sizes in case.matrices]) * 1e6


def _product(library: ctypes.CDLL, device: Device, m: int, n: int, k: int) -> Callable[[], None]:
    buffers = [allocate(device, 4 * size).buffer for size in (m * k, n * k, m * n)]
    for buffer in buffers:
        cl.enqueue_fill_buffer(device.queue, buffer, b"\x3c", 0, buffer.size)
    x, w, y = (ctypes.c_void_p(buffer.int_ptr) for buffer in buffers)
    size, one, zero = ctypes.c_size_t, ctypes.c_float(1), ctypes.c_float(0)
    start, queue = size(0), ctypes.pointer(ctypes.c_void_p(device.queue.int_ptr))
    if m == 1:
        factors = size(n), size(k), one, w, start, size(k), x, start, size(1), zero, y, start, size(1)
        call = functools.partial(library.CLBlastSgemv, _ROW_MAJOR, _AS_IT_IS, *factors, queue, None)
    else:
        factors = size(m), size(n), size(k), one, x, start, size(k), w, start, size(k), zero, y, start, size(n)
        call = functools.partial(library.CLBlastSgemm, _ROW_MAJOR, _AS_IT_IS, _TRANSPOSED, *factors, queue, None)

    def launch(_alive: list = buffers) -> None:
        if status := call():
            raise RuntimeError(f"CLBlast failed with status {status}")

    return launch


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    options = parser.parse_args()
    run = Run("operators_on_opencl", options, open_device(None).name)
    torch.backends.cudnn.benchmark = True
    rate = products_per_microsecond()
    for family in options.families:
        for case in (make() for make in FAMILIES[family]):
            run.add(
                family=family,
                shape=case.label,
                opencl_us=opencl_microseconds(case),
                clblast_us=clblast_microseconds(case),
                eager_us=microseconds(functools.partial(case.theirs, *case.inputs)),
                floor_us=floor_microseconds(case, rate),
            )


if __name__ == "__main__":
    main()
