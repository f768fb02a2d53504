"""A compiled kernel, and a launch of it with its arguments bound."""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from ctypes import addressof, byref, c_float, c_int, c_void_p
from dataclasses import dataclass

import torch

from ...ir.operations import Problem
from ..spec import LaunchSpec, Target, flattened
from . import driver

_MAX_DYNAMIC_SHARED_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = (c_int * 18)(6, 0, 1)  # a CUlaunchAttribute: id, padding, value
_SCRATCH_POINTERS = 0, 0  # Triton appends two arguments, which these kernels leave unused


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    entry: str
    threads: int
    shared_bytes: int = 0


@functools.cache  # Modules are small and are never unloaded: a graph that the caller captured may still use them.
def _function(binary: Binary, device: torch.device) -> c_void_p:
    module = driver.create("cuModuleLoadData", binary.cubin)
    function = driver.create("cuModuleGetFunction", module, binary.entry.encode())
    driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes)
    return function


class NvidiaFunction:
    """A pass that runs through the driver. A back end adds `build`."""

    def __init__(self, problem: Problem, description: LaunchSpec, target: Target) -> None:
        self.problem, self.description, self.target = problem, description, target

    def build(self) -> Binary:
        raise NotImplementedError

    def compile(self) -> None:
        self.binary = self.build()

    def load(self, device: torch.device) -> None:
        with driver.setting_up(device):
            self.handle = _function(self.binary, device)
        self.device, self.overlaps = device, self.target.overlaps_launches and driver.version() >= 12030

    def bind(self, arguments: tuple, blocks: int) -> "KernelLaunch":
        return KernelLaunch(self, arguments, blocks)


class KernelLaunch:
    def __init__(self, function: NvidiaFunction, arguments: tuple, blocks: int) -> None:
        self.function, self.device, self.overlaps = function.handle, function.device, function.overlaps
        self.sizes = (blocks, 1, 1), (function.binary.threads, 1, 1), function.binary.shared_bytes
        self._arguments = list(flattened(arguments))  # the tensors must live as long as their addresses
        self.values = array("q", [*map(_bits, self._arguments), *_SCRATCH_POINTERS])
        first = self.values.buffer_info()[0]
        self._addresses = array("Q", range(first, first + 8 * len(self.values), 8))
        self._table = c_void_p(self._addresses.buffer_info()[0])
        self._config = driver.LaunchConfig(*self.sizes, 0, addressof(_PROGRAMMATIC_STREAM_SERIALIZATION), self.overlaps)

    def __call__(self) -> None:
        """One thread at a time."""
        self._config.stream = driver.current_stream(self.device)
        driver.call_on(self.device, "cuLaunchKernelEx", byref(self._config), self.function, self._table, None)

    def node(self) -> ctypes.Structure:
        return driver.KernelNode(self.function, *self.sizes, self._table)

    def positions_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Among `values`."""
        return [position for position, x in enumerate(self._arguments) if any(x is each for each in tensors)]

    def release_tensors(self) -> list[tuple[int, torch.Tensor]]:
        """Their positions among `values`, which the caller must keep valid from now on."""
        arguments, self._arguments = self._arguments, []
        return [(position, x) for position, x in enumerate(arguments) if isinstance(x, torch.Tensor)]


def _bits(argument: torch.Tensor | int | float) -> int:
    """A kernel reads as many of the low bytes as its parameter has."""
    if isinstance(argument, int):
        return argument
    return c_int.from_buffer(c_float(argument)).value if isinstance(argument, float) else argument.data_ptr()
