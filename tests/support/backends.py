"""Loads a model on a back end, with or without a GPU, and counts the kernels that run."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops import cuda_kernels
from tflite_gpu_ops.recipe import Target
from tflite_gpu_ops.runtime import model as model_module
from tflite_gpu_ops.runtime.placement import Placement
from tflite_gpu_ops.runtime.program import Program
from tflite_gpu_ops.tensors import upload

HAS_GPU = torch.cuda.is_available()
HOPPER = Target("nvidia", "90", 132)
# A misaligned access stops the process here, as it would stop a kernel on a GPU.
_GXX = "g++ -x c++ -std=c++17 -O1 -w -shared -fPIC -fwrapv -fno-strict-aliasing -ffp-contract=off -fno-gnu-unique"
_GXX += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"


def load(source, backend, **options):
    if backend != "cuda" or HAS_GPU:
        return tgo.load(source, backend=backend, **options)
    with mock.patch.object(
        model_module, "place", return_value=Placement(torch.device("cpu"), {"cuda": _select_emulated})
    ):
        return tgo.load(source, backend=backend, **options)


@contextlib.contextmanager
def launched_kernels():
    """Collects "backend.kernel" for the kernels of each program that is bound, which is done only to run it."""
    names, bind = [], Program.bind

    def recording(program, arena, samples):
        names.extend(f"{kernel.backend}.{kernel.name}" for kernel in program.kernels(samples).values())
        return bind(program, arena, samples)

    with mock.patch.object(Program, "bind", recording):
        yield names


def _select_emulated(problem, batch):
    kernel = cuda_kernels.select(HOPPER, problem, batch)
    return kernel and EmulatedKernel(kernel)


class EmulatedKernel:
    """A CUDA kernel's own source and packed weights, on the CPU."""

    backend = "cuda"

    def __init__(self, kernel):
        self.kernel, self.name, self.why = kernel, kernel.name, kernel.why

    def compile(self):
        self.library = _compiled(self.kernel.source(Path(__file__).with_name("cuda_on_cpu.h")))

    def load(self, device):
        arrays = self.kernel.recipe.weights, self.kernel.recipe.epilogue.words
        self.constants = [upload(array, device).clone() for array in arrays]  # torch aligns what it allocates

    def bind(self, inputs, output):
        pointers = (ctypes.c_void_p * 5)(*(t.data_ptr() for t in (inputs[0], inputs[-1], output, *self.constants)))
        arguments = getattr(self.library, self.name), self.kernel.recipe.blocks(len(output)), pointers, len(output)
        return functools.partial(self.library.launch, *arguments)


@functools.cache
def _compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*_GXX.split(), "-", "-o", f"{folder}/kernel.so"], input=source.encode(), check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")
