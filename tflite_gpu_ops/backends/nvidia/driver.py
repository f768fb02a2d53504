"""The driver library and its structures. Neither torch nor CuPy offers overlapped launches or hand-built graphs."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

import torch

_OUT_OF_MEMORY = 2
_RELAXED_CAPTURE = 2


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"{function} failed: {(text.value or b'').decode()} ({status})")


def create(function: str, *arguments: Any) -> c_void_p:
    """Call a function that returns a handle through its first argument."""
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle


def current_stream(device: torch.device) -> int:
    """torch.cuda.current_stream builds an object, which takes longer than a launch. Triton asks this way too."""
    return torch._C._cuda_getCurrentRawStream(device.index)


@functools.cache
def version() -> int:
    number = c_int()
    call("cuDriverGetVersion", byref(number))
    return number.value


@functools.cache
def _primary_context(index: int) -> c_void_p:
    device = c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), index)
    return create("cuDevicePrimaryCtxRetain", device)


def call_on(device: torch.device, function: str, *arguments: Any) -> None:
    """Call with the device's context, which a new thread lacks even after torch has allocated for it."""
    call("cuCtxPushCurrent_v2", _primary_context(device.index))
    try:
        call(function, *arguments)
    finally:
        library().cuCtxPopCurrent_v2(None)


@contextlib.contextmanager
def setting_up(device: torch.device) -> Iterator[None]:
    """Lets this thread load and upload, though it is new to the GPU or some stream is being captured."""
    mode = c_int(_RELAXED_CAPTURE)
    call("cuCtxPushCurrent_v2", _primary_context(device.index))
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        create("cuCtxPopCurrent_v2")
