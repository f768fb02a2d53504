"""How an OpenCL kernel is described. Nothing here touches a device."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tflite_gpu_ops.backends.packing import PackedEpilogue, pack_epilogue
from tflite_gpu_ops.backends.printer import grid_of
from tflite_gpu_ops.backends.spec import Call, Input, Output, ceil_div, round_up
from tflite_gpu_ops.backends.vendor_rules import VendorRules
from tflite_gpu_ops.ir.dtypes import is_bfloat16, is_floating
from tflite_gpu_ops.ir.epilogue import Epilogue
from tflite_gpu_ops.ir.operations import Problem

from .device import Capacity
from .printer import CPrinter

Triple = tuple[int, int, int]

_FORM_MACROS = (
    "scaling",
    "addition",
    "adds_bias",
    "masks",
    "rounds_negatives",
    "looks_up",
    "looks_up_floats",
    "is_float",
)


@dataclass(frozen=True)
class ClTarget:
    capacity: Capacity
    rules: VendorRules


@dataclass(frozen=True, eq=False)
class Memory:
    """Bytes that one launch writes and a later one reads. Those for each sample are scratch, and the rest are kept."""

    size: int
    per_sample: bool = False


@dataclass(frozen=True, eq=False)
class Texture:
    """An image with four values in a texel. With `per_sample`, each sample has `height` rows of it."""

    width: int
    height: int
    dtype: np.dtype
    per_sample: bool = False


@dataclass(frozen=True)
class PerSample:
    """A number that is multiplied by the batch size."""

    count: int


@dataclass(frozen=True)
class Local:
    """Local memory, in bytes."""

    per_thread: int
    least: int = 0


# An array is a constant tensor, and None a tensor that this form of the kernel does not read.
Tensor = Input | Output | Call | Memory | np.ndarray | None
Argument = Tensor | Texture | PerSample | Local | int | float
Groups = Callable[[int, Triple], int]


@dataclass(frozen=True, eq=False)
class ClLaunchSpec:
    """One launch, as a row of work groups."""

    sources: tuple[str, ...]  # files or `Generated` text, of which the last has the kernel
    macros: dict[str, Any]
    arguments: tuple[Argument, ...]
    groups: Groups  # for a number of samples, and the work group that the device grants
    work_group: Triple = 64, 1, 1
    is_setup: bool = False  # it reads only what all samples share, so a model runs it once


@dataclass(frozen=True, eq=False)
class ClKernelSpec:
    name: str
    why: str
    launches: Sequence[ClLaunchSpec]


@dataclass(frozen=True, eq=False)
class EpilogueCode:
    """What turns a kernel's sums into its result: the EPILOGUE of the sources."""

    sources: tuple[str, ...]
    macros: dict[str, Any]
    arguments: tuple[Argument, ...]


def epilogue_code(
    problem: Problem,
    epilogue: Epilogue,
    channels: int = 1,
    accumulator_bound: np.ndarray | int = 2**31,
    is_aligned: bool = False,
) -> EpilogueCode:
    """`is_aligned` says that every slice of the result is whole, and starts at a multiple of four values."""
    return packed_epilogue_code(problem, pack_epilogue(epilogue, row_length(channels), accumulator_bound), is_aligned)


def packed_epilogue_code(
    problem: Problem, packed: PackedEpilogue, is_aligned: bool, y: Tensor = Call.OUTPUT
) -> EpilogueCode:
    form, unbounded = asdict(packed.form), (-np.inf, np.inf)
    macros = {name: form[name] for name in _FORM_MACROS}
    macros |= {"per_channel": packed.form.row_length > 1, "y_aligned": is_aligned}
    macros["y_type"] = type_name(problem.output.dtype) if y is Call.OUTPUT else "f32"
    if packed.form.addition:
        macros["other_type"] = type_name(problem.inputs[-1].dtype)
    bounds = [float(x) for name in ("bounds", "sum_bounds") for x in packed.float_bounds.get(name, unbounded)]
    other = Input(-1) if packed.form.addition else None
    arguments = other, y, packed.words, packed.form.row_length, *bounds
    if packed.tail is None:
        return EpilogueCode(("exact", "epilogue"), macros, arguments)
    printer = CPrinter(grid_of([packed.tail], problem))
    sources = "exact", printer.tail(), "epilogue"
    tensors: list[Any] = [memory.argument for memory in printer.memories]
    return EpilogueCode(
        sources, macros | {"has_tail": True}, (*arguments, *tensors, np.array([*printer.words, 0], np.int32))
    )


def row_length(channels: int) -> int:
    """A slice may start at the last channel."""
    return round_up(channels + 3, 4) if channels > 1 else 1


def reading(dtype: np.dtype) -> dict[str, Any]:
    return {"x_type": type_name(dtype), "sums_floats": is_floating(dtype)}


def type_name(dtype: np.dtype) -> str:
    return "bf16" if is_bfloat16(dtype) else f"{dtype.kind}{8 * dtype.itemsize}"


def threads(per_sample: int) -> Groups:
    return lambda samples, work_group: ceil_div(samples * per_sample, work_group[0])
