"""Turns a recipe into something that launches: a cached cubin on NVIDIA, and Triton's own launcher elsewhere."""

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tflite_gpu_ops.arithmetic import softmax
from tflite_gpu_ops.arithmetic.packing import LAYOUT
from tflite_gpu_ops.backend import Launch
from tflite_gpu_ops.kernel_cache import cached, fingerprint
from tflite_gpu_ops.nvidia.kernel import Binary, NvidiaKernel
from tflite_gpu_ops.operations import Problem
from tflite_gpu_ops.recipe import Recipe, Target
from tflite_gpu_ops.tensors import torch_dtype, upload

_SOURCES = (
    *sorted(Path(__file__).with_name("sources").glob("*.py")),
    *map(Path, (__file__, softmax.__file__)),
)
_POINTERS = "x", "other", "y", "weights", "words"


class Specialization:
    """All that decides a kernel's code."""

    def __init__(self, problem: Problem, recipe: Recipe, target: Target) -> None:
        self.name, self.target = recipe.name, target
        operands = problem.inputs[0], problem.inputs[-1], problem.output, recipe.weights, recipe.epilogue.words
        self.dtypes: list[np.dtype] = [operand.dtype for operand in operands]
        self.constants = LAYOUT | asdict(recipe.epilogue.form) | recipe.constants
        self.constants |= {"is_nvidia": target.vendor == "nvidia", "overlaps_launches": target.overlaps_launches}
        # Contracting a product and a sum into one instruction would change float bits.
        self.options = {"num_warps": recipe.warps, "enable_fp_fusion": False}

    def __repr__(self) -> str:
        return repr((self.name, self.target.architecture, self.dtypes, self.constants, self.options))

    def function(self) -> tuple[Any, Any]:
        """The kernel and its last argument. This imports Triton."""
        from .sources.common import Constants

        return import_module(f"{__package__}.sources.{self.name}").kernel, Constants(self.constants)

    def compile(self) -> Any:
        """Needs no GPU."""
        import triton
        from triton.backends.compiler import GPUTarget

        kernel, constants = self.function()
        types = [f"*{dtype.kind.replace('f', 'fp')}{8 * dtype.itemsize}" for dtype in self.dtypes]
        signature = dict(zip(_POINTERS, types, strict=True)) | {"samples": "i32", "C": "constexpr"}
        aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(_POINTERS))}
        architecture = self.target.architecture
        gpu = ("cuda", int(architecture), 32) if self.target.vendor == "nvidia" else ("hip", architecture, 64)
        source = triton.compiler.ASTSource(kernel, signature, {"C": constants}, aligned)
        return triton.compile(source, GPUTarget(*gpu), self.options)


class CubinKernel(NvidiaKernel):
    backend = "triton"

    def build(self) -> Binary:
        specialization = Specialization(self.problem, self.recipe, self.target)

        def serialized() -> bytes:
            kernel = specialization.compile()
            header = kernel.metadata.name, 32 * kernel.metadata.num_warps, kernel.metadata.shared
            return json.dumps(header).encode() + b"\n" + kernel.asm["cubin"]

        stored = cached(f"{_triton_version()} {fingerprint(*_SOURCES)} {specialization}", serialized)
        header, _, cubin = stored.partition(b"\n")
        return Binary(cubin, *json.loads(header))


class JitKernel:
    """For AMD GPUs and for Triton's interpreter."""

    backend = "triton"

    def __init__(self, problem: Problem, recipe: Recipe, target: Target) -> None:
        self.recipe, self.name, self.why = recipe, recipe.name, recipe.why
        self.specialization = Specialization(problem, recipe, target)

    def compile(self) -> None:
        self._kernel, self._constants = self.specialization.function()
        if self.specialization.target.vendor != "interpreter":
            dtypes = map(torch_dtype, self.specialization.dtypes)
            self._kernel.warmup(*dtypes, 1, self._constants, grid=(1,), **self.specialization.options)

    def load(self, device: torch.device) -> None:
        self._tensors = upload(self.recipe.weights, device), upload(self.recipe.epilogue.words, device)

    def bind(self, inputs: Sequence[torch.Tensor], output: torch.Tensor) -> Launch:
        arguments = inputs[0], inputs[-1], output, *self._tensors, len(output), self._constants
        launcher = self._kernel[(self.recipe.blocks(len(output)),)]
        return functools.partial(launcher, *arguments, **self.specialization.options)


@functools.cache
def _triton_version() -> str:
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:  # torch's nightly builds ship it under another name
        return import_module("triton").__version__
