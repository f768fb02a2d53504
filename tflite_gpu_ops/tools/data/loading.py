"""Reads labelled data in worker processes."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...runtime.model import Model, runner_of
from .datasets import LabelledData


def loader(
    data: LabelledData, batches: Sequence[range], workers: int | None, model: Model, local_processes: int = 1
) -> torch.utils.data.DataLoader:
    if workers is None:
        cores = (os.cpu_count() or 1) // local_processes // (4 if _computes_on_cpu(model) else 1)
        workers = min(max(cores, 1), data.most_workers) if len(batches) > 1 else 0
    pins = model.device.type == "cuda"
    if pins:
        torch.cuda.set_device(model.device)
    return torch.utils.data.DataLoader(
        data,
        None,
        sampler=batches,
        num_workers=min(workers, len(batches)),
        collate_fn=_as_it_is,
        pin_memory=pins,
        worker_init_fn=_give_way if pins else None,
        generator=torch.Generator(),  # or it would draw from the user's random numbers
    )


@contextlib.contextmanager
def cores_for_workers(model: Model) -> Iterator[None]:
    """torch's threads would wait for cores that the workers hold."""
    threads = torch.get_num_threads()
    if not _computes_on_cpu(model):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _computes_on_cpu(model: Model) -> bool:
    return model.device.type == "cpu" and not runner_of(model).placement.opencl


def _give_way(worker: int) -> None:
    """The workers fill every core, and the threads that feed the GPU must not queue behind them."""
    if sys.platform != "win32":
        os.nice(5)


def _as_it_is(loaded: Any) -> Any:
    return loaded
