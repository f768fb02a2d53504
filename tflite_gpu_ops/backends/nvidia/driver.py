"""NVIDIA's driver, through cuda-bindings. torch offers neither overlapped launches nor hand-built graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch


@functools.cache
def api() -> Any:
    """The module `cuda.bindings.driver`. It comes with torch's CUDA builds for Linux, and other installs lack it."""
    from cuda.bindings import driver

    return driver


@functools.cache
def is_usable() -> bool:
    """Whether cuda-bindings is installed, and torch's GPUs are not AMD's."""
    try:
        return not torch.version.hip and bool(api())
    except ImportError:
        return False


def call(function: Callable[..., tuple], *arguments: Any) -> Any:
    """A call of the driver gives its result, if it has one, or raises."""
    returned = function(*arguments)
    if status := returned[0]:
        raise error(function, status)
    return returned[-1]


def error(function: Callable[..., tuple], status: Any) -> RuntimeError:
    kind = torch.OutOfMemoryError if status == api().CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
    return kind(f"{function.__name__} failed: {status.name} ({int(status)})")


def current_stream(device: torch.device) -> int:
    """torch.cuda.current_stream builds an object, which takes longer than a launch. Triton asks this way too."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def new_stream(device: torch.device) -> int:
    """The address of a stream that does not wait for the default one."""
    with setting_up(device):
        return int(call(api().cuStreamCreate, int(api().CUstream_flags.CU_STREAM_NON_BLOCKING)))


@functools.lru_cache(256)
def stream_handle(address: int) -> Any:
    """cuda-bindings would otherwise wrap the address anew in each call."""
    return api().CUstream(address)


@functools.cache
def version() -> int:
    return call(api().cuDriverGetVersion)


@functools.cache
def primary_context(index: int) -> Any:
    """torch's context. Each launch sees to it, since a new thread lacks it even after torch has allocated for it."""
    call(api().cuInit, 0)
    return call(api().cuDevicePrimaryCtxRetain, call(api().cuDeviceGet, index))


@contextlib.contextmanager
def setting_up(device: torch.device) -> Iterator[None]:
    """This lets a thread load and upload, though it is new to the GPU or some stream is being captured."""
    cuda = api()
    call(cuda.cuCtxPushCurrent, primary_context(device.index))
    mode = call(cuda.cuThreadExchangeStreamCaptureMode, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call(cuda.cuThreadExchangeStreamCaptureMode, mode)
        call(cuda.cuCtxPopCurrent)


def release(device: torch.device, free: Callable[..., object], *arguments: Any) -> None:
    """For finalizers. The garbage collector may run during the caller's capture, which freeing a graph would spoil."""
    if torch.cuda._is_in_bad_fork():  # the graph is the parent's
        return
    with setting_up(device):
        free(*arguments)
