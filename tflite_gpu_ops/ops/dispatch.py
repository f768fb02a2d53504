"""From an operation and its tensors to a launch, on the back end that is in force."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from ..backends.kernel import Kernel, Launch
from ..backends.placement import checked_choice, place, warn_once
from ..backends.spec import MAX_TENSOR_BYTES, power_of_two
from ..ir.operations import Computation, Operand, Problem
from ..selectors import GpuInfo, Hints
from ..tensors import numpy_dtype
from .weight_cache import derived, is_declared_weight

CACHED_CALLS = 1024  # how many distinct calls keep their kernels at hand


class _Choice(NamedTuple):
    backend: str = "auto"
    gpu_info: GpuInfo | None = None
    hints: Hints | None = None
    opencl_device: str | None = None


class Run(NamedTuple):
    """Each tensor is a pair: as it was given, and as the kernel took it. Those are one object unless it was copied."""

    kernel: str
    inputs: list[tuple[torch.Tensor, torch.Tensor]]
    output: tuple[torch.Tensor, torch.Tensor]
    launches: list[Launch]


_DEFAULT = _Choice()
choice = ContextVar("choice", default=_DEFAULT)
records: ContextVar[tuple[list[str], ...]] = ContextVar("records", default=())


@contextlib.contextmanager
def use_backend(
    backend: str, gpu_info: GpuInfo | None = None, opencl_device: Any = None, hints: Hints | None = None
) -> Iterator[None]:
    """Run this thread's operators on a back end. It is read when they run, so wrap a compiled call in it.

    With `gpu_info`, that GPU's vendor rules choose the kernels.
    """
    backend, label = checked_choice(backend, gpu_info, hints, opencl_device)
    token = choice.set(_Choice(backend, gpu_info, hints, label))
    try:
        yield
    finally:
        choice.reset(token)


@contextlib.contextmanager
def recorded_kernels() -> Iterator[list[str]]:
    """A list that gains "backend.kernel" for each operator that this thread runs."""
    names: list[str] = []
    token = records.set((*records.get(), names))
    try:
        yield names
    finally:
        records.reset(token)


def run(
    operation: Computation,
    batched: Sequence[torch.Tensor],
    shared: Sequence[torch.Tensor | None],
    output: torch.Tensor,
    residual: torch.Tensor | None = None,
) -> Run:
    """All but the `shared` inputs lead with the sample axis. Absent inputs are left out.

    Kernels are cached by the operation's identity, so it must come from a cache too.
    """
    given = [x for x in (*batched, *shared, residual) if x is not None]
    operands = [(x.shape[1:], x.dtype, False) for x in batched]
    operands += [(x.shape, x.dtype, True) for x in shared if x is not None]
    operands += [(x.shape[1:], x.dtype, False) for x in (residual, output) if x is not None]
    is_large = max([x.nbytes for x in (*given, output)]) > MAX_TENSOR_BYTES
    batch = _typical(output.shape[0])
    kernel = _kernel(operation, tuple(operands), batch, is_large, output.device, choice.get(), os.getpid())
    result = output if output.is_contiguous() else output.new_empty(output.shape)
    if kernel.backend == "opencl":
        inputs = [x.contiguous() for x in given]
        launches = _bound_to_kept_weights(kernel, inputs, [shared for *_, shared in operands[:-1]], result)
    else:
        inputs = [_aligned(x) for x in given]
        launches = kernel.bind(inputs, [result], None)
    for launch in launches:
        launch()
    if result is not output:
        output.copy_(result)
    done = Run(f"{kernel.backend}.{kernel.name}", list(zip(given, inputs, strict=True)), (output, result), launches)
    for names in records.get():
        names.append(done.kernel)
    return done


def runs_triton(device: torch.device) -> bool:
    """Whether Triton's kernels serve this thread's operators there."""
    chosen = choice.get()
    return chosen.backend != "opencl" and "triton" in place(chosen.backend, device).selectors


def _bound_to_kept_weights(
    kernel: Any, inputs: list[torch.Tensor], are_shared: list[bool], output: torch.Tensor
) -> list[Launch]:
    """An OpenCL device keeps its copy of a module's weights until they are written to."""
    copies = {}
    for position, (x, is_shared) in enumerate(zip(inputs, are_shared, strict=True)):
        if is_shared:
            kept = is_declared_weight(x) and derived(kernel.device, _uploaded, [x], kernel.device)
            copies[position] = kept[0] if kept else None
    return kernel.bind(inputs, [output], None, copies)


def _uploaded(x: torch.Tensor, device: Any) -> tuple:
    from ..backends.opencl_fallback.memory import DeviceCopy  # which imports pyopencl

    return (DeviceCopy(device, x),)


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """Kernels load 16 bytes at a time, so a view that starts between those is copied too."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def _typical(samples: int) -> int:
    """Four sizes for each doubling, so that a changing batch seldom chooses tiles anew."""
    step = max(power_of_two(samples) // 8, 1)
    return -(-samples // step) * step


@functools.lru_cache(CACHED_CALLS)
def _kernel(
    operation: Computation,
    operands: tuple,
    batch: int,
    is_large: bool,
    device: torch.device,
    chosen: _Choice,
    process: int,
) -> Kernel:
    """A forked child chooses anew, since it cannot use its parent's OpenCL kernels."""
    *inputs, output = (Operand(tuple(shape), numpy_dtype(dtype), shared) for shape, dtype, shared in operands)
    placement = place(
        chosen.backend, device, chosen.gpu_info, chosen.hints, chosen.opencl_device, has_wide_indices=is_large
    )
    kernel = placement.select(Problem(operation, tuple(inputs), (output,)), batch)
    if kernel.scratch_bytes * batch > MAX_TENSOR_BYTES and not is_large:
        return _kernel(operation, operands, batch, True, device, chosen, process)
    if kernel.backend == "reference" and (placement.selectors or placement.advice):
        warn_once(placement.advice or f"{kernel.name}: {kernel.why}")
    kernel.compile()
    kernel.load(device)
    return kernel
