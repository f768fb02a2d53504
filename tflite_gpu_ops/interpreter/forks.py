"""LiteRT works in a forked child, also with its parent's interpreters. CUDA and OpenMP's threads do not."""

import os
from typing import Any

import torch

from ..backends.opencl_fallback import forking
from ..backends.placement import warn_once
from ..runtime.model import Model, runner_of

_ADVICE = (
    "Running with plain torch on the CPU, since CUDA does not survive a fork. "
    "To keep the GPU, start workers with multiprocessing.set_start_method('spawn')."
)
_settled_process = os.getpid()


def options_for_this_process(options: dict[str, Any]) -> dict[str, Any]:
    _settle_threads()
    if _has_lost_cuda() and options.get("device") is None and options.get("backend", "auto") == "auto":
        warn_once(_ADVICE)
        return options | {"device": "cpu"}
    return options


def prepare_to_run(model: Model) -> None:
    """A model that its parent put on a GPU moves to the CPU, unless that GPU was asked for or holds its state."""
    _settle_threads()
    if not _has_lost_cuda() or model.device.type != "cuda":
        return
    runner = runner_of(model)
    if runner.requested_device or runner.options.backend != "auto" or runner.state.tensors:
        raise RuntimeError("CUDA does not survive a fork; use multiprocessing.set_start_method('spawn')")
    warn_once(_ADVICE)
    forking.abandon(runner.engine)
    runner.move(torch.device("cpu"))


def _settle_threads() -> None:
    """A child would wait for ever on the threads of its parent's pool. DataLoader's workers do the same."""
    global _settled_process
    if os.getpid() != _settled_process:
        _settled_process = os.getpid()
        torch.set_num_threads(1)


def _has_lost_cuda() -> bool:
    return torch.cuda._is_in_bad_fork()
