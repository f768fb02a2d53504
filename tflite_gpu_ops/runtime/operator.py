"""A model's call as one operator, for torch.compile and torch.export.

A compiled graph names a live model by its key. An exported one holds the file, so that it runs in any process.
"""

import json
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import wrapt
from torch.utils.weak import WeakIdKeyDictionary

from ..tensors import untraced
from .batching import Batch
from .options import Options
from .runner import Runner, runners
from .signature import Outputs as Outputs  # a stored program may give these

Tensor = torch.Tensor

_library = torch.library.Library("tflite_gpu", "FRAGMENT")
# `model` is a key, or with `file` the options. `results` has each one's dtype and its shape for a sample, in JSON.
# A model with state takes its `turn` and gives a next one, which keeps the calls in order.
_library.define(
    "model(Tensor? file, str model, int subgraph, Tensor[] inputs, Tensor? turn, SymInt batch, str results) "
    "-> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
_opened = WeakIdKeyDictionary()  # for the file tensor of each exported program, a runner by options and device
_files: "weakref.WeakKeyDictionary[Runner, Tensor]" = weakref.WeakKeyDictionary()


@torch._disable_dynamo
def traced_call(
    key: str, name: str | None, turn: Tensor | None, inputs: Sequence[Tensor], named: dict[str, Tensor]
) -> list[Tensor]:
    """A call on tensors that may be fake, and whose batch size may be a symbol."""
    runner = runners[key]
    batch, subgraph = runner.checkers[name](inputs, named), runner.subgraph_index(name)
    if not any(map(torch._subclasses.fake_tensor.is_fake, batch.inputs)) and torch._guards.active_fake_mode() is None:
        return batch.present_all(runner.run(subgraph, batch))  # the graph broke here, or runs as Python
    file, model = None, key
    if torch.compiler._is_exporting_flag:  # torch 2.11 takes `is_exporting()` for true under torch.compile too
        if turn is not None:
            raise RuntimeError("a model with state cannot be exported, since the program could not hold that state")
        file, model = _file_of(runner), json.dumps(runner.options.stored())
    results = torch.ops.tflite_gpu.model(
        file, model, subgraph, batch.inputs, turn, batch.size, _described_results(runner, subgraph, batch)
    )
    if turn is not None:
        turn.copy_(results.pop())
    return batch.present_all(results)


def _file_of(runner: Runner) -> Tensor:
    """One tensor for all calls, so that a program holds the file once."""
    if runner not in _files:
        with untraced():
            _files[runner] = torch.frombuffer(bytearray(runner.content), dtype=torch.uint8)
    return _files[runner]


def _described_results(runner: Runner, subgraph: int, batch: Batch) -> str:
    """A size that depends on the data is None."""
    shapes = tuple(tuple(map(int, shape)) for shape in batch.shapes)
    with untraced():
        known = runner.entry(subgraph, shapes).lowered.tensors
    graph, results = runner.file.subgraphs[subgraph], []
    for index in graph.outputs:
        tensor = graph.tensors[index]
        sizes: list[int | None] = list(known[index].shape) if index in known else [None] * len(tensor.shape)
        if index not in known and batch.replaces_leading_one and tensor.shape[:1] == (1,):
            sizes[0] = 1
        results.append((tensor.dtype.name, sizes))
    return json.dumps(results)


@torch.library.impl(_library, "model", "CompositeExplicitAutograd")
def _run(
    file: Tensor | None, model: str, subgraph: int, inputs: list[Tensor], turn: Tensor | None, batch: int, results: str
) -> list[Tensor]:
    runner = runners[model] if file is None else _runner_of(file, model, inputs)
    outputs = runner.run(subgraph, Batch(inputs, tuple(tuple(x.shape[1:]) for x in inputs), batch, has_axis=True))
    if "null" in results:
        for y, (_, sizes) in zip(outputs, json.loads(results), strict=True):
            if y.dim() != 1 + len(sizes) or any(a not in (None, b) for a, b in zip(sizes, y.shape[1:], strict=True)):
                raise RuntimeError(f"an output was traced with the shape {sizes}, but has {list(y.shape[1:])}")
    return outputs if turn is None else [*outputs, turn + 1]


def _runner_of(file: Tensor, options: str, inputs: Sequence[Tensor]) -> Runner:
    device = inputs[0].device if inputs and inputs[0].is_cuda else None
    opened = _opened.setdefault(file, {})
    if (options, device) not in opened:
        restored = Options.restore(json.loads(options))
        content = file.cpu().numpy().tobytes()
        opened[options, device] = Runner(content, restored, None if restored.backend == "opencl" else device)
    return opened[options, device]


@torch.library.register_fake("tflite_gpu::model", lib=_library)
def _allocate(
    file: Tensor | None, model: str, subgraph: int, inputs: list[Tensor], turn: Tensor | None, batch: Any, results: str
) -> list[Tensor]:
    device = inputs[0].device if inputs else runners[model].device if file is None else torch.get_default_device()
    outputs = []
    for dtype, sizes in json.loads(results):
        shape = [torch.library.get_ctx().new_dynamic_size() if size is None else size for size in sizes]
        outputs.append(torch.empty((batch, *shape), dtype=getattr(torch, dtype), device=device))
    return outputs if turn is None else [*outputs, torch.empty_like(turn)]


# Importing torch's compiler takes seconds, so this waits until something else has loaded it.
wrapt.register_post_import_hook(lambda dynamo: dynamo.allow_in_graph(traced_call), "torch._dynamo")
