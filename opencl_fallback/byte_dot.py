"""Picks a device's instruction for byte products. Drivers list extensions that their compilers lack, so it is tried."""

from collections.abc import Callable, Iterable

import numpy as np
import pyopencl as cl

from tflite_gpu_ops.errors import BackendError

from .device import ByteDot, Device
from .memory import allocate, upload

# Each of these words meets each. They hold the extremes of both types, and bytes that differ by position.
_WORDS = np.array([0, 0xFFFFFFFF, 0x80808080, 0x7F7F7F7F, 0x01FE7F80, 0x9C03E541], np.uint32)


def working_byte_dot(
    device: Device, listed: Iterable[ByteDot], build_trial: Callable[[ByteDot, bool], cl.Program]
) -> ByteDot:
    """The first that builds and is right, for inputs of either sign."""
    for form in listed:
        try:
            if all(_is_right(device, build_trial(form, is_signed), is_signed) for is_signed in (False, True)):
                return form
        except (BackendError, cl.Error):
            continue
    return ByteDot.PLAIN


def _is_right(device: Device, program: cl.Program, is_signed: bool) -> bool:
    pairs = np.stack(np.meshgrid(_WORDS, _WORDS), -1).reshape(-1, 2)
    x, weights = pairs.view(np.int8 if is_signed else np.uint8)[:, :4], pairs.view(np.int8)[:, 4:]
    got = np.empty((len(pairs), 2), np.int32)
    source, result = upload(device, pairs).buffer, allocate(device, got.nbytes).buffer
    kernel = cl.Kernel(program, "run")
    kernel.set_arg(0, source)
    kernel.set_arg(1, result)
    cl.enqueue_nd_range_kernel(device.queue, kernel, (len(pairs),), None)
    cl.enqueue_copy(device.queue, got, result)
    sums, limits = 1 + (x.astype(np.int32) * weights).sum(1), np.iinfo(x.dtype)
    saturated = np.stack(np.broadcast_arrays(sums, -sums, 1, 2), 1).clip(limits.min, limits.max)
    return np.array_equal(got[:, 0], sums) and np.array_equal(got.view(x.dtype)[:, 4:], saturated)
