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

from . import workers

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
        if description.registers and target.vendor == "nvidia":
            self.options["maxnreg"] = description.registers

    def __repr__(self) -> str:
        return repr((self.source, self.target.architecture, self.types, self.constants, self.options))

    def job(self) -> tuple:
        """The arguments of `building.compiled`."""
        architecture = self.target.architecture
        lanes = 64 if architecture.startswith("gfx9") else 32
        gpu = ("cuda", int(architecture), 32) if self.target.vendor == "nvidia" else ("hip", architecture, lanes)
        return self.source, self.constants, self.types, gpu, self.options

    def compile(self) -> Any:
        """In this process, which then imports Triton."""
        from .kernels import building

        return building.compiled(*self.job())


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
            code, *header = workers.cubin(*specialization.job())
            return json.dumps(header).encode() + b"\n" + code

        stored = cached(f"{_triton_version()} {fingerprint(*_SOURCES)} {specialization}", serialized)
        header, _, cubin = stored.partition(b"\n")
        return Binary(cubin, *json.loads(header))


class JitFunction:
    """For AMD GPUs, Triton's interpreter, and installs without cuda-bindings. It compiles when it is first used."""

    def __init__(self, problem: Problem, description: LaunchSpec, target: Target) -> None:
        self.specialization = Specialization(problem, description, target)

    def compile(self) -> None:
        from .kernels import building

        self._kernel, self._constants = building.function(self.specialization.source, self.specialization.constants)

    def load(self, device: torch.device) -> None:
        self._device = device

    def bind(self, arguments: tuple, blocks: int) -> Launch:
        from .kernels import building

        arguments, options = (*arguments, self._constants), self.specialization.options
        if self.specialization.target.vendor == "nvidia":
            with torch.cuda.device(self._device):
                building.split_packed_sums_once(self._kernel.warmup(*arguments, grid=(blocks,), **options))

        def launch() -> None:
            # The interpreter computes in numpy, which warns of the infinities in masked lanes.
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1), np.errstate(all="ignore"):
                self._kernel[(blocks,)](*arguments, **options)

        return launch


@functools.cache
def _triton_version() -> str:
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:  # torch's nightly builds ship it under another name
        return import_module("triton").__version__
