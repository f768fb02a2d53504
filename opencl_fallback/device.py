"""Finds OpenCL devices, chooses one, and says what it can hold."""

import functools
import os
import threading
from dataclasses import dataclass
from enum import IntEnum
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tflite_gpu_ops.errors import BackendError
from tflite_gpu_ops.selectors import GpuInfo

from . import forking

if TYPE_CHECKING:
    import pyopencl as cl

INSTALL_PYOPENCL = "pip install pyopencl"
INSTALL_DRIVER = (
    "install your GPU vendor's OpenCL driver (on Debian and Ubuntu: intel-opencl-icd, mesa-opencl-icd or "
    "nvidia-opencl-icd), or one that runs on the CPU: pip install 'pyopencl[pocl]'"
)
_INF_NAN, _ROUND_TO_NEAREST = 2, 4  # bits of cl_device_fp_config
_OWN_LOCAL_MEMORY = 1  # CL_LOCAL
_opening = threading.Lock()


class ByteDot(IntEnum):
    """Instructions for the product of four pairs of bytes."""

    PLAIN = 0
    PTX = 1  # NVIDIA's dp4a
    KHRONOS = 2
    ARM = 3
    QUALCOMM = 4
    PACKING_PTX = 5  # dp4a, with the instruction that saturates and packs its results


_PTX_SINCE = {ByteDot.PACKING_PTX: (7, 2), ByteDot.PTX: (6, 1)}  # compute capabilities
_BYTE_DOTS = {
    "cl_khr_integer_dot_product": ByteDot.KHRONOS,
    "cl_arm_integer_dot_product_int8": ByteDot.ARM,
    "cl_qcom_dot_product8": ByteDot.QUALCOMM,
}


@dataclass(frozen=True)
class Capacity:
    """What the device reports. The vendor's rules are held within it."""

    work_group: int
    work_items: tuple[int, ...]
    local_bytes: int
    constant_bytes: int
    buffer_bytes: int
    image_size: tuple[int, int]  # zeros where there are no images
    has_subgroups: bool  # whose size a kernel can fix at 16
    has_float64: bool
    has_own_local_memory: bool  # and not a part of global memory
    byte_dots: tuple[ByteDot, ...]  # best first
    has_ieee_floats: bool = True  # which round to nearest, and have infinities and NaN


class Device:
    """One context and one in-order queue, which all models and operators share."""

    def __init__(self, label: str, handle: "cl.Device") -> None:
        import pyopencl as cl

        self.label, self.handle, self.name = label, handle, handle.name.strip()
        self.gpu, self.capacity = GpuInfo.from_opencl(handle), _capacity(handle)
        self.context = cl.Context([handle])
        self.queue = cl.CommandQueue(self.context)
        forking.abandon(self)  # a forked child must not wait for the queue when it exits


@functools.cache
def installed_devices() -> dict[str, "cl.Device"]:
    """By label, which is "platform:device" in numbers, as PYOPENCL_CTX has it."""
    if not find_spec("pyopencl"):
        return {}
    try:
        import pyopencl as cl
    except ImportError:  # as when the system has no OpenCL loader
        return {}
    forking.note_start()

    def listed(query: Any) -> list:
        try:
            return query()
        except cl.Error:  # OpenCL reports an empty list as an error
            return []

    return {
        f"{outer}:{inner}": handle
        for outer, platform in enumerate(listed(cl.get_platforms))
        for inner, handle in enumerate(listed(platform.get_devices))
    }


def is_gpu(handle: "cl.Device") -> bool:
    import pyopencl as cl

    return bool(handle.type & cl.device_type.GPU)


def shortcoming(handle: "cl.Device") -> str | None:
    """Why the kernels cannot run there."""
    if not (handle.available and handle.compiler_available):
        return "its driver reports it as unavailable, or has no compiler"
    if handle.version.startswith(("OpenCL 1.0", "OpenCL 1.1")):
        return f"it needs a driver for OpenCL 1.2 or later, and has {handle.version.strip()}"
    if handle.profile != "FULL_PROFILE" and "cles_khr_int64" not in handle.extensions:
        return "it needs a driver with 64-bit integers (cles_khr_int64)"
    return None


def label_of(wanted: Any) -> str:
    """Of a pyopencl device, a label, or part of a name."""
    devices = _some_devices()
    if isinstance(wanted, str):
        text = wanted.strip().lower()
        found = [label for label, handle in devices.items() if text in handle.name.lower()]
        found = [text] if text in devices else found
    elif hasattr(wanted, "platform"):
        found = [label for label, handle in devices.items() if handle == wanted]
    else:
        raise TypeError(f"opencl_device must be a pyopencl.Device or a string, got {type(wanted).__name__}")
    if not found:
        raise BackendError(f"there is no OpenCL device {wanted!r}; there are {_listing()}")
    return found[0]


def default_label() -> str:
    """PYOPENCL_CTX's choice, or the first GPU, or the first device."""
    devices = _some_devices()
    if answer := os.environ.get("PYOPENCL_CTX"):
        import pyopencl as cl

        try:
            return label_of(cl.choose_devices(interactive=False, answers=answer.split(":"))[0])
        except cl.Error:
            raise BackendError(f"PYOPENCL_CTX is {answer!r}, which names no device; there are {_listing()}") from None
    return min(devices, key=lambda label: (bool(shortcoming(devices[label])), not is_gpu(devices[label])))


def default_is_gpu() -> bool:
    if not any(map(is_gpu, installed_devices().values())):
        return False
    handle = installed_devices()[default_label()]
    return is_gpu(handle) and not shortcoming(handle)


def open_device(label: str | None) -> Device:
    if forking.is_inherited():
        raise BackendError("OpenCL does not survive a fork")
    with _opening:
        return _opened(default_label() if label is None else label_of(label))


@functools.cache
def _opened(label: str) -> Device:
    handle = installed_devices()[label]
    if reason := shortcoming(handle):
        raise BackendError(f"the OpenCL device {handle.name.strip()} cannot be used: {reason}")
    return Device(label, handle)


def _some_devices() -> dict[str, "cl.Device"]:
    if not find_spec("pyopencl"):
        raise BackendError(f"backend='opencl' needs pyopencl: {INSTALL_PYOPENCL}")
    if not installed_devices():
        raise BackendError(f"backend='opencl' found no device; {INSTALL_DRIVER}")
    return installed_devices()


def _listing() -> str:
    return ", ".join(f"{label} ({handle.name.strip()})" for label, handle in installed_devices().items())


def _capacity(handle: "cl.Device") -> Capacity:
    extensions = handle.extensions.split()
    is_nvidia = "cl_nv_device_attribute_query" in extensions and "NVIDIA" in handle.platform.name
    capability = (handle.compute_capability_major_nv, handle.compute_capability_minor_nv) if is_nvidia else (0, 0)
    in_ptx = [form for form, since in _PTX_SINCE.items() if capability >= since]
    return Capacity(
        work_group=handle.max_work_group_size,
        work_items=tuple(handle.max_work_item_sizes),
        local_bytes=handle.local_mem_size,
        constant_bytes=handle.max_constant_buffer_size,
        buffer_bytes=min(handle.max_mem_alloc_size, 2**32 - 1),  # places in a buffer have 32 bits
        image_size=(handle.image2d_max_width, handle.image2d_max_height) if handle.image_support else (0, 0),
        has_subgroups={"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= {*extensions},
        has_float64="cl_khr_fp64" in extensions,
        has_own_local_memory=handle.local_mem_type == _OWN_LOCAL_MEMORY,
        byte_dots=(*in_ptx, *(form for name, form in _BYTE_DOTS.items() if name in extensions)),
        has_ieee_floats=all(handle.single_fp_config & bit for bit in (_INF_NAN, _ROUND_TO_NEAREST)),
    )
