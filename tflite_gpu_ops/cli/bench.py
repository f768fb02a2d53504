"""The `bench` command."""

import argparse
import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Sequence

import torch

from ..convert.to_torch import to_torch
from ..errors import BackendError, ModelError
from ..runtime.model import Model, runner_of
from ..runtime.timing import seconds, step_seconds
from ..tools import runtimes
from ..tools.models import open_model, random_input
from .printing import print_table

_MOST_THREADS = 16


@torch.no_grad()
def main(options: argparse.Namespace) -> None:
    model = open_model(options)
    placement, generator = runner_of(model).placement, torch.Generator().manual_seed(0)
    sizes = options.batch_size or ([1, 16, 256] if model.device.type == "cuda" or placement.opencl else [1, 16])
    network, rows = _network(model, options.compile), []
    litert = _litert(model, [random_input(info, 1, generator)[0] for info in model.inputs], options.seconds)
    for size in sizes:
        inputs = [random_input(info, size, generator).to(model.device) for info in model.inputs]
        model.reset_state()
        ours = seconds(functools.partial(model, *inputs), placement.wait, options.seconds)
        real = [info.dequantize(x) if info.scale else x for info, x in zip(model.inputs, inputs, strict=True)]
        peers = litert(size), network and seconds(functools.partial(network, *real), placement.wait, options.seconds)
        cells = (text for peer in peers for text in ((f"{size / peer:,.0f}", f"{peer / ours:.2f}") if peer else "--"))
        rows.append((size, f"{ours * 1e3:,.3f}", f"{size / ours:,.0f}", *cells))
    print(f"On {placement.where}. LiteRT is XNNPACK at its best of 1 and {_threads()} threads, batched or not.")
    print(f"torch is the float32 network on {model.device}, {'compiled' if options.compile else 'eager'}.")
    print_table([">batch", ">latency, ms", ">samples/s", ">LiteRT/s", ">speed-up", ">torch/s", ">speed-up"], rows)
    _print_steps(model, sizes)


def _threads() -> int:
    return min(os.cpu_count() or 1, _MOST_THREADS)


def _network(model: Model, compiles: bool) -> Callable | None:
    try:
        network = to_torch(model).to(model.device)
    except ValueError as error:
        warnings.warn(f"torch is left out: {error}", stacklevel=1)
        return None
    for layer in network.children():
        if isinstance(layer, torch.nn.Conv2d):  # as the file's images are
            layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)
    return torch.compile(network, dynamic=False) if compiles else network


def _litert(model: Model, sample: Sequence[torch.Tensor], budget: float) -> Callable[[int], float | None]:
    """Gives the seconds for a number of samples."""

    def best(batch: int) -> float:
        job = "LiteRT", runtimes.litert_seconds, runner_of(model).loaded.content, [x.numpy() for x in sample], batch
        return min(runtimes.apart(*job, threads, budget) for threads in {1, _threads()})

    try:
        single = best(1)
    except BackendError as error:
        warnings.warn(f"LiteRT is left out: {error}", stacklevel=1)
        return lambda size: None

    def timed(size: int) -> float:
        with contextlib.suppress(BackendError):  # it cannot batch many files
            return size * (min(single, best(size)) if size > 1 else single)
        return size * single

    return timed


def _print_steps(model: Model, sizes: Sequence[int]) -> None:
    try:
        steps = model.steps(max(sizes))
    except ModelError:
        return
    columns = [step_seconds(runner_of(model).engine, runner_of(model).loaded.declared_key(), size) for size in sizes]
    print("\nEach step alone, in µs for a batch:")
    rows = (
        (number, "+".join(step.operators), f"{step.backend}.{step.kernel}", *(f"{x * 1e6:,.1f}" for x in times))
        for number, (step, *times) in enumerate(zip(steps, *columns, strict=False))
    )
    print_table([">#", "operators", "kernel", *(f">batch {size}" for size in sizes)], rows)
