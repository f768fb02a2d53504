"""Loads a model on a back end, with or without a GPU, and counts the kernels that run."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends import cuda, triton_kernels
from tflite_gpu_ops.backends.placement import Placement
from tflite_gpu_ops.backends.spec import Target
from tflite_gpu_ops.runtime import runner
from tflite_gpu_ops.runtime.program import Program

HAS_GPU = torch.cuda.is_available()
HOPPER = Target("nvidia", "90", 132)
# A misaligned access stops the process here, as it would stop a kernel on a GPU.
_GXX = "g++ -x c++ -std=c++17 -O1 -w -shared -fPIC -fwrapv -fno-strict-aliasing -ffp-contract=off -fno-gnu-unique"
_GXX += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"
_GXX += " -U_FORTIFY_SOURCE"  # it would refuse a longjmp to another stack

# CUDA has kernels for 8-bit convolutions only.
each_general_backend = pytest.mark.parametrize(
    "backend", ["reference", "triton", pytest.param("opencl", marks=pytest.mark.opencl)]
)


def has_hopper():
    return HAS_GPU and torch.cuda.get_device_capability() == (9, 0)


def load(source, backend, **options):
    if backend != "cuda" or HAS_GPU:
        return tgo.load(source, backend=backend, **options)
    return load_on_cpu(source, {"cuda": _select_emulated}, backend=backend, **options)


def selectors_for(target):
    return {"cuda": functools.partial(cuda.select, target), "triton": functools.partial(triton_kernels.select, target)}


def load_on_cpu(source, selectors, **options):
    """With the kernels that these selectors choose, whatever devices are present."""
    with mock.patch.object(runner, "place", return_value=Placement(torch.device("cpu"), selectors)):
        return tgo.load(source, **options)


@contextlib.contextmanager
def launched_kernels(counts_reference_models=True):
    """Collects "backend.kernel" for the kernels of each program that is bound, which is done only to run it."""
    names, bind = [], Program._plan

    def recording(program, arena, samples, steps):
        if counts_reference_models or program.placement.selectors:
            names.extend(f"{kernel.backend}.{kernel.name}" for kernel in program.kernels(samples).values())
        return bind(program, arena, samples, steps)

    with mock.patch.object(Program, "_plan", recording):
        yield names


def assert_ran_on(backend, kernels, plain_torch="none"):
    """`plain_torch` says how many of the kernels may be plain torch: "none", "some" or "all"."""
    ran = {name.partition(".")[0] for name in kernels}
    if kernels and plain_torch != "all":
        hint = "; without an 8-bit convolution, use @each_general_backend" if backend == "cuda" else ""
        assert backend in ran, f"no {backend} kernel ran, only {kernels}{hint}"
    is_emulated = backend == "cuda" and not HAS_GPU  # plain torch then stands in for Triton
    if plain_torch == "none" and not is_emulated:
        assert "reference" not in ran, f"plain torch ran in a test without the mark plain_torch: {kernels}"


def _select_emulated(problem, batch):
    with mock.patch.object(cuda, "CudaFunction", emulated(cuda.CudaFunction)):
        return cuda.select(HOPPER, problem, batch)


def emulated(function_class, *stand_ins):
    """A CUDA kernel's own source and packed weights, on the CPU. The headers stand in for its further intrinsics."""

    class Emulated(function_class):
        def compile(self):
            source = self.source(*(Path(__file__).with_name(name) for name in ("cuda_on_cpu.h", *stand_ins)))
            call = f"call_with({self.description.source}, values);"
            self.library = _compiled(f'{source}extern "C" void run(long long* values) {{ {call} }}')

        def load(self, device):
            self.constants = {}

        def bind(self, arguments, blocks):
            arguments = list(arguments)
            for at, described in enumerate(self.description.arguments):
                if isinstance(described, np.ndarray):  # torch aligns its own
                    arguments[at] = self.constants.setdefault(at, arguments[at].clone())
            values = torch.tensor([x if isinstance(x, int) else x.data_ptr() for x in arguments])
            return lambda: self.library.launch(self.library.run, blocks, (ctypes.c_void_p * 5)(values.data_ptr()), 0)

    return Emulated


@functools.cache
def _compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*_GXX.split(), "-", "-o", f"{folder}/kernel.so"], input=source.encode(), check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")
