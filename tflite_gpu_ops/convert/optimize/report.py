"""The lines that say what `optimize` did, what it left, and why."""

from collections.abc import Iterator
from typing import Any

import torch

from ...backends.trials import gpu_obstacle
from . import costs, fused
from .convolution import Conv2d
from .forward import Plan
from .patterns import Part


def plan_lines(plan: Plan, paths: dict[Any, str]) -> Iterator[str]:
    def label(part: Part) -> str:
        return part if isinstance(part, str) else paths.get(part) or type(part).__name__

    for parts, replacement in plan.changes:
        exceptions = [] if costs.is_forced() else list(_exceptions(replacement))
        but = f", but torch's kernel {' and '.join(exceptions)}" if exceptions else ""
        yield f"{' + '.join(map(label, parts))}: {type(replacement).__name__}{but}"
    for part, reason in plan.left:
        yield f"{label(part)}: left alone, as {reason}"


def device_lines(module: torch.nn.Module) -> Iterator[str]:
    """For each device of the model's tensors that we have no fast kernels for."""
    if costs.is_forced():
        return
    devices = dict.fromkeys(x.device for x in (*module.parameters(), *module.buffers()))
    for device in devices or [torch.device("cpu")]:
        obstacle = gpu_obstacle("triton", device) if device.type == "cuda" else "ours would be slower there"
        if obstacle:
            yield f"on {device}: left to torch's kernels, with norms folded, as {obstacle}"


def _exceptions(replacement: Any) -> Iterator[str]:
    """The inputs on a GPU for which a replacement gives way."""
    if isinstance(replacement, Conv2d) and (weight := replacement.sources()[0]).is_cuda:
        if not replacement.wins(weight, costs.LARGE):
            yield "for large inputs (cuDNN is faster)" if replacement.wins(weight, 1) else "always (cuDNN is faster)"
    elif isinstance(replacement, fused.TwoLinears) and replacement.first.weight.is_cuda:
        if not replacement.wins(costs.LARGE):
            yield "for large inputs (cuBLAS is faster)"
    elif isinstance(replacement, fused.Softmax) and replacement.activation.name is None:
        yield "for small inputs (its call is cheaper)"
    elif isinstance(replacement, fused.Cat):
        yield f"for {'' if replacement.joins_convolutions else 'small or '}NCHW inputs (it is as fast)"
