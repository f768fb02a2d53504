"""Makes a `LaunchSpec` runnable: a cached cubin on NVIDIA, and Triton's own launcher elsewhere."""

import functools
import json
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tflite_gpu_ops.backends.kernel import Launch
from tflite_gpu_ops.backends.kernel_cache import cached, fingerprint
from tflite_gpu_ops.backends.nvidia.kernel import Binary, NvidiaFunction
from tflite_gpu_ops.backends.packing import LAYOUT
from tflite_gpu_ops.backends.printer import Generated
from tflite_gpu_ops.backends.spec import (
    Argument,
    Call,
    Input,
    LaunchSpec,
    Output,
    Scratch,
    Target,
    mapped,
    slot_constants,
)
from tflite_gpu_ops.ir.dtypes import is_bfloat16
from tflite_gpu_ops.ir.operations import Problem
from tflite_gpu_ops.quantization import softmax

_SOURCES = (
    *sorted(Path(__file__).with_name("kernels").glob("*.py")),
    *map(Path, (__file__, softmax.__file__)),
)

_KINDS = {"f": "fp", "i": "i", "u": "u", "b": "u"}


class Specialization:
    """All that decides a kernel's code."""

    def __init__(self, problem: Problem, description: LaunchSpec, target: Target) -> None:
        self.source, self.target = description.source, target
        self.types = mapped(functools.partial(_type, problem, target), description.arguments)
        layout = {} if isinstance(self.source, Generated) else LAYOUT | slot_constants(problem.slot)
        self.constants = layout | description.constants
        self.constants |= {
            "is_nvidia": target.vendor == "nvidia",
            "is_interpreted": target.vendor == "interpreter",
            "overlaps_launches": target.overlaps_launches,
            "has_matrix_cores": target.has_matrix_cores,
            "has_wide_indices": target.has_wide_indices,
        }
        # Contracting a product and a sum into one instruction would change the bits of a rounding.
        is_library = not isinstance(self.source, Generated) and not self.constants.get("tail_multiplies")
        contracts = is_library and self.constants.get("is_float", True) and not self.constants.get("scaling")
        self.options = {"num_warps": description.warps, "num_stages": description.stages, "enable_fp_fusion": contracts}

    def __repr__(self) -> str:
        return repr((self.source, self.target.architecture, self.types, self.constants, self.options))

    def function(self) -> tuple[Any, Any]:
        """The kernel and its last argument. This imports Triton."""
        from .kernels.common import Constants
        from .kernels.generated import function_of

        constants = Constants(self.constants)
        if self.constants.get("tail"):
            constants.replace("tail", function_of(self.constants["tail"]))
        if isinstance(self.source, Generated):
            return function_of(self.source), constants
        module, _, name = self.source.partition(".")
        return getattr(import_module(f"{__package__}.kernels.{module}"), name or "kernel"), constants

    def compile(self) -> Any:
        """Needs no GPU."""
        import triton
        from triton.backends.compiler import GPUTarget

        kernel, constants = self.function()
        signature = dict(zip(kernel.arg_names, (*self.types, "constexpr"), strict=True))
        fixed = {name: None for name, kind in signature.items() if kind == "constexpr"} | {"C": constants}
        leaves: dict[tuple, str] = {(index,): kind for index, kind in enumerate(self.types) if isinstance(kind, str)}
        for index, kinds in enumerate(self.types):
            leaves |= {(index, inner): kind for inner, kind in enumerate(kinds) if isinstance(kinds, tuple)}
        aligned = {path: [["tt.divisibility", 16]] for path, kind in leaves.items() if kind.startswith("*")}
        architecture = self.target.architecture
        lanes = 64 if architecture.startswith("gfx9") else 32
        gpu = ("cuda", int(architecture), 32) if self.target.vendor == "nvidia" else ("hip", architecture, lanes)
        source = triton.compiler.ASTSource(kernel, signature, fixed, aligned)
        return triton.compile(source, GPUTarget(*gpu), self.options)


def _type(problem: Problem, target: Target, argument: Argument) -> str:
    match argument:
        case None:
            return "constexpr"
        case float():
            return "fp32"
        case Input(position):
            dtype = problem.inputs[position].dtype
        case Output(position):
            dtype = problem.outputs[position].dtype
        case Scratch() | np.ndarray():
            dtype = argument.dtype
        case Call.OUTPUT:
            dtype = problem.output.dtype
        case _:
            return "i64" if target.has_wide_indices else "i32"
    return "*bf16" if is_bfloat16(dtype) else f"*{_KINDS[dtype.kind]}{8 * dtype.itemsize}"


class CubinFunction(NvidiaFunction):
    def build(self) -> Binary:
        specialization = Specialization(self.problem, self.description, self.target)

        def serialized() -> bytes:
            kernel = specialization.compile()
            header = kernel.metadata.name, 32 * kernel.metadata.num_warps, kernel.metadata.shared
            return json.dumps(header).encode() + b"\n" + kernel.asm["cubin"]

        stored = cached(f"{_triton_version()} {fingerprint(*_SOURCES)} {specialization}", serialized)
        header, _, cubin = stored.partition(b"\n")
        return Binary(cubin, *json.loads(header))


class JitFunction:
    """For AMD GPUs, Triton's interpreter, and installs without cuda-bindings. It compiles when it is first launched."""

    def __init__(self, problem: Problem, description: LaunchSpec, target: Target) -> None:
        self.specialization = Specialization(problem, description, target)

    def compile(self) -> None:
        self._kernel, self._constants = self.specialization.function()

    def load(self, device: torch.device) -> None:
        self._device = device

    def bind(self, arguments: tuple, blocks: int) -> Launch:
        def launch() -> None:
            # The interpreter computes in numpy, which warns of the infinities in masked lanes.
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1), np.errstate(all="ignore"):
                self._kernel[(blocks,)](*arguments, self._constants, **self.specialization.options)

        return launch


@functools.cache
def _triton_version() -> str:
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:  # torch's nightly builds ship it under another name
        return import_module("triton").__version__
