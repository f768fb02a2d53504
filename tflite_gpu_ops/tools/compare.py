"""Compares every operator's result with that of another profile, another runtime or a dump."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from ..runtime.model import Model, runner_of
from . import runtimes
from .differences import Differences
from .dumps import Tensors, dumped_inputs, read_dump
from .models import random_input

Inputs = list[torch.Tensor]  # each leads with the samples
Side = Callable[[Inputs, list[int]], Tensors]  # gives at least those of the wanted tensors that it has
_XNNPACK_ONLY = "custom operator 'Convolution2DTransposeBias'"


def compare(model: Model, other: Side, batches: Iterable[Inputs], tolerance: float) -> Differences:
    """Floats may differ by `tolerance`, as a share of their tensor's range."""
    differences = Differences(runner_of(model).subgraph, tolerance)
    for inputs in batches:
        ours = _traced(model, inputs)
        differences.add(ours, other(inputs, list(ours)))
    if not differences.layers:
        raise ValueError("the two sides have no operator's result in common")
    return differences


def compare_with_dump(model: Model, path: Path, batches: Sequence[Inputs], tolerance: float) -> Differences:
    dump, inputs = dump_with_inputs(model, path, batches)
    return compare(model, lambda *_: dump, [inputs], tolerance)


def dump_with_inputs(model: Model, path: Path, batches: Sequence[Inputs]) -> tuple[Tensors, Inputs]:
    """With no batches, the inputs are the dump's."""
    dump = read_dump(path, model)
    if len({tuple(x.shape[1:] for x in inputs) for inputs in batches}) > 1:
        raise ValueError(f"the inputs differ in size, so {path} cannot hold them all")
    return dump, [torch.cat(parts) for parts in zip(*batches, strict=True)] or dumped_inputs(path, model, dump)


def random_batches(model: Model, samples: int, batch_size: int) -> Iterator[Inputs]:
    generator = torch.Generator().manual_seed(0)
    # Where lowering waits for the data, shapes may differ by sample.
    size = 1 if runner_of(model).declared_entry.lowered.remaining else batch_size
    for start in range(0, samples, size):
        yield [random_input(info, min(size, samples - start), generator) for info in model.inputs]


def model_side(model: Model) -> Side:
    return lambda inputs, _: _traced(model, inputs)


def litert_side(model: Model, resolver: str) -> Side:
    """`resolver` names a member of OpResolverType."""
    operators = runner_of(model).subgraph.operators
    if resolver != "AUTO" and any(operator.name == _XNNPACK_ONLY for operator in operators):
        raise ValueError(f"LiteRT runs the {_XNNPACK_ONLY} only under XNNPACK: pass --arithmetic xnnpack")
    return _runtime_side(model, "LiteRT", runtimes.litert_tensors, resolver)


def micro_side(model: Model) -> Side:
    return _runtime_side(model, "tflite-micro", runtimes.micro_tensors)


def _runtime_side(model: Model, runtime: str, function: Callable, *more: str) -> Side:
    runner = runner_of(model)

    def compute(inputs: Inputs, wanted: list[int]) -> Tensors:
        samples = [[x.numpy() for x in sample] for sample in zip(*inputs, strict=True)]
        runs = runtimes.apart(runtime, function, runner.content, runner.main, samples, wanted, *more)
        return {index: np.stack([run[index] for run in runs]) for index in runs[0]}

    return compute


def _traced(model: Model, inputs: Sequence[torch.Tensor]) -> Tensors:
    """What depends on the inputs. A runtime need not keep the rest."""
    if not inputs:
        raise ValueError("verify needs a model with an input")
    runner = runner_of(model)
    batch = runner.checkers[None](inputs, {})
    values = runner.entry(runner.main, batch.shapes, traces=True).lowered.tensors
    return {
        index: x.numpy()
        for index, x in runner.trace(runner.main, batch).items()
        if index not in runner.subgraph.inputs and (index not in values or values[index].constant is None)
    }
