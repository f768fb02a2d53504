"""One call of a model: the batched graph, then its checks, whatever depends on the data, and last the new state."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..importer.context import Fault
from ..tensors import upload
from .batching import Batch
from .engine import Engine
from .entry import Entry
from .state import State


def run(entry: Entry, engine: Engine, held: State, batch: Batch) -> list[torch.Tensor]:
    """A call that raises leaves the state as it was."""
    device = engine.placement.device
    home = batch.inputs[0].device if batch.inputs else device
    if entry.is_plain:
        return engine.run(entry, batch.inputs, batch.size, home, batch.in_place)
    with engine.turn() as order:
        state = State(held.tensors)
        state.check_batch(batch.size)
        if not state.is_ready(entry.reads, device):
            with order.setting_up():
                state.start(entry.reads, batch.size, device)
        inputs = [*batch.inputs, *(state.tensors[name] for name in entry.reads)]
        results = engine.run(entry, inputs, batch.size, device, batch.in_place)
        if entry.faults:
            _check(results.pop(), entry.faults, order.is_captured())
        results, written = (
            results[: len(entry.carried)],
            dict(zip(entry.writes, results[len(entry.carried) :], strict=True)),
        )
        if entry.lowered.remaining:
            if order.is_captured():
                raise RuntimeError("this model's control flow or shapes depend on the data, so it cannot be captured")
            results, written = _finish(entry, results, state.tensors | written, batch.size, device)
        if not entry.traces and batch.size:
            state.update(written)
            held.tensors = state.tensors
        return [result.to(home) for result in results]


def _check(flags: torch.Tensor, faults: Sequence[Fault], is_captured: bool) -> None:
    """Nothing can raise from inside the caller's graph. There a bad index is only clamped."""
    if not is_captured and (flags := flags.cpu()).any():
        sample, fault = flags.nonzero()[0].tolist()
        raise faults[fault].error(f"{faults[fault].message} (sample {sample})")


def _finish(
    entry: Entry, carried: Sequence[torch.Tensor], state: Mapping[str, torch.Tensor], size: int, device: torch.device
) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    if size == 0:
        raise ValueError("this model's shapes depend on the data, so it needs at least one sample")
    tensors, arrays = _on_host(dict(zip(entry.carried, carried, strict=True))), _on_host(state)
    results, states = zip(
        *(entry.lowered.finish(_row(tensors, n), _row(arrays, n), entry.wanted) for n in range(size)), strict=True
    )
    names = [name for name in states[0] if entry.lowered.context.file.changes_state]
    written = {name: _stacked([each.get(name) for each in states], device) for name in names}
    return [_stacked(samples, device) for samples in zip(*results, strict=True)], written


def _on_host(tensors: Mapping) -> dict:
    return {key: x.cpu().numpy() for key, x in tensors.items()}


def _row(arrays: Mapping, sample: int) -> dict:
    return {key: array[sample, ...] for key, array in arrays.items()}


def _stacked(samples: Sequence, device: torch.device) -> torch.Tensor:
    if len(shapes := {None if x is None else x.shape for x in samples}) > 1:
        raise ValueError(
            f"the samples give a tensor different shapes ({', '.join(map(str, shapes))}); run them one by one"
        )
    return upload(np.stack(samples), device)
