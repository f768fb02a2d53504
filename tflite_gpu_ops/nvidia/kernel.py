"""A compiled kernel, and a launch of it with its arguments bound."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import addressof, byref, c_int, c_uint64, c_void_p
from dataclasses import dataclass

import torch

from ..operations import Problem
from ..recipe import Recipe, Target
from ..tensors import upload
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


class NvidiaKernel:
    """A recipe that runs through the driver. A back end adds `backend` and `build`."""

    backend: str

    def __init__(self, problem: Problem, recipe: Recipe, target: Target) -> None:
        self.problem, self.recipe, self.target = problem, recipe, target
        self.name, self.why = recipe.name, recipe.why

    def build(self) -> Binary:
        raise NotImplementedError

    def compile(self) -> None:
        self.binary = self.build()

    def load(self, device: torch.device) -> None:
        self.function = _function(self.binary, device)
        self.constants = upload(self.recipe.weights, device), upload(self.recipe.epilogue.words, device)

    def bind(self, inputs: Sequence[torch.Tensor], output: torch.Tensor) -> "KernelLaunch":
        return KernelLaunch(self, (inputs[0], inputs[-1], output, *self.constants), len(output))


class KernelLaunch:
    def __init__(self, kernel: NvidiaKernel, tensors: Sequence[torch.Tensor], samples: int) -> None:
        self.function, self.tensors, self.device = kernel.function, tensors, tensors[0].device
        self.sizes = (kernel.recipe.blocks(samples), 1, 1), (kernel.binary.threads, 1, 1), kernel.binary.shared_bytes
        self.overlaps = kernel.target.overlaps_launches and driver.version() >= 12030
        self._values = [c_uint64(value) for value in (*(t.data_ptr() for t in tensors), samples, *_SCRATCH_POINTERS)]
        self.arguments = (c_void_p * len(self._values))(*map(addressof, self._values))

    def __call__(self) -> None:
        stream, attribute = driver.current_stream(self.device), addressof(_PROGRAMMATIC_STREAM_SERIALIZATION)
        config = driver.LaunchConfig(*self.sizes, stream, attribute, self.overlaps)
        driver.call("cuLaunchKernelEx", byref(config), self.function, self.arguments, None)

    def node(self) -> ctypes.Structure:
        return driver.KernelNode(self.function, *self.sizes, addressof(self.arguments))
