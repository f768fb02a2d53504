"""A compiled kernel, and a launch of it with its arguments bound."""

import functools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...ir.operations import Problem
from ..spec import LaunchSpec, Target, flattened
from . import driver

_SCRATCH_POINTERS = 0, 0  # Triton appends two arguments, which these kernels leave unused


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    entry: str
    threads: int
    shared_bytes: int = 0


@functools.cache  # Modules are small and are never unloaded: a graph that the caller captured may still use them.
def _function(binary: Binary, index: int) -> Any:
    cuda = driver.api()
    module = driver.call(cuda.cuModuleLoadData, binary.cubin)
    function = driver.call(cuda.cuModuleGetFunction, module, binary.entry.encode())
    most_shared = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.call(cuda.cuFuncSetAttribute, function, most_shared, binary.shared_bytes)
    return function


def load_binary(binary: Binary, device: torch.device) -> Any:
    """The driver's handle of the kernel. The driver refuses code that is not for this GPU, or too new for it."""
    with driver.setting_up(device):
        return _function(binary, device.index)


class NvidiaFunction:
    """A launch that runs through the driver. A back end adds `build`."""

    def __init__(self, problem: Problem, description: LaunchSpec, target: Target) -> None:
        self.problem, self.description, self.target = problem, description, target

    def build(self) -> Binary:
        raise NotImplementedError

    def compile(self) -> None:
        self.binary = self.build()

    def load(self, device: torch.device) -> None:
        self.handle = load_binary(self.binary, device)
        self.device, self.overlaps = device, self.target.overlaps_launches and driver.version() >= 12030

    def bind(self, arguments: tuple, blocks: int) -> "KernelLaunch":
        return KernelLaunch(self, arguments, blocks)


class KernelLaunch:
    def __init__(self, function: NvidiaFunction, arguments: tuple, blocks: int) -> None:
        self.function, self.device, self.overlaps = function.handle, function.device, function.overlaps
        self.context = driver.primary_context(self.device.index)
        self._blocks, self._binary = blocks, function.binary
        self._arguments = list(flattened(arguments))  # the tensors must live as long as their addresses
        self.values = array("q", [*map(_bits, self._arguments), *_SCRATCH_POINTERS])
        first = self.values.buffer_info()[0]
        self._addresses = array("Q", range(first, first + 8 * len(self.values), 8))
        self._table = self._addresses.buffer_info()[0]
        self._config = self._sized(driver.api().CUlaunchConfig())
        self._stream = 0  # the one that the configuration names
        if self.overlaps:
            self._config.attrs = [_early_start()]
            self._config.numAttrs = 1

    def __call__(self) -> None:
        """One thread at a time."""
        cuda, stream = driver.api(), driver.current_stream(self.device)
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        # `driver.call` would take half as long again as this call and the launch do.
        is_elsewhere = cuda.cuCtxGetCurrent()[1] != self.context
        if is_elsewhere:
            driver.call(cuda.cuCtxPushCurrent, self.context)
        try:
            if status := cuda.cuLaunchKernelEx(self._config, self.function, self._table, 0)[0]:
                raise driver.error(cuda.cuLaunchKernelEx, status)
        finally:
            if is_elsewhere:
                cuda.cuCtxPopCurrent()

    @functools.cached_property
    def node(self) -> Any:
        """The launch as a graph's node. It points to `values`, which the driver reads whenever it is given the node."""
        node = self._sized(driver.api().CUDA_KERNEL_NODE_PARAMS())
        node.func = self.function
        node.kernelParams = self._table
        return node

    def positions_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Among `values`."""
        return [position for position, x in enumerate(self._arguments) if any(x is each for each in tensors)]

    def release_tensors(self) -> list[tuple[int, torch.Tensor]]:
        """Their positions among `values`, which the caller must keep valid from now on."""
        arguments, self._arguments = self._arguments, []
        return [(position, x) for position, x in enumerate(arguments) if isinstance(x, torch.Tensor)]

    def _sized(self, record: Any) -> Any:
        record.gridDimX, record.gridDimY, record.gridDimZ = self._blocks, 1, 1
        record.blockDimX, record.blockDimY, record.blockDimZ = self._binary.threads, 1, 1
        record.sharedMemBytes = self._binary.shared_bytes
        return record


@functools.cache
def _early_start() -> Any:
    """The attribute of a programmatic dependent launch."""
    attribute = driver.api().CUlaunchAttribute()
    attribute.id = driver.api().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _bits(argument: torch.Tensor | int | float) -> int:
    """A kernel reads as many of the low bytes as its parameter has."""
    if isinstance(argument, int):
        return argument
    return int(np.float32(argument).view(np.int32)) if isinstance(argument, float) else argument.data_ptr()
