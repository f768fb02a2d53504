"""The `verify` command."""

import argparse
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from ..quantization.profiles import PROFILES
from ..runtime.model import Model, runner_of
from ..tools import runtimes
from ..tools.data.arrays import read_arrays
from ..tools.data.samples import batches
from ..tools.differences import Differences
from ..tools.models import open_model, random_input
from .printing import check_destination

Tensors = dict[int, np.ndarray]  # by index in the file; each leads with the samples
_XNNPACK_ONLY = "custom operator 'Convolution2DTransposeBias'"


def main(options: argparse.Namespace) -> int:
    other = options.against or ("tflite-micro" if options.arithmetic == "micro" else "litert")
    dump = Path(other) if other.lower().endswith(".npz") else None
    check_destination(options.plot, [options.model, dump, *options.inputs])
    arithmetic = options.arithmetic or ("micro" if other.lower() == "tflite-micro" else "reference")
    model = open_model(options, arithmetic=arithmetic)
    subgraph = runner_of(model).loaded.file.subgraphs[0]
    differences = Differences(subgraph, options.tolerance)
    if dump:
        title, tensors = str(dump), _read_dump(dump, model)
        inputs = _dumped_inputs(model, tensors, options)
        differences.add(_traced(model, inputs), tensors)
    else:
        title, compute = _other_side(other.lower(), model, arithmetic, options)
        for inputs in _batches(model, options):
            differences.add(ours := _traced(model, inputs), compute(inputs, list(ours)))
    title = f"the {arithmetic} profile against {title}"
    differences.report(title)
    if options.plot:
        differences.plot(title, options.plot)
    return int(differences.first is not None)


def _batches(model: Model, options: argparse.Namespace) -> Iterator[list[torch.Tensor]]:
    if options.inputs:
        yield from (inputs for _, inputs in batches(model.inputs, options))
        return
    generator, entry = (torch.Generator().manual_seed(0), runner_of(model).loaded.declared_entry)
    size = 1 if entry.lowered.remaining else options.batch_size  # its shapes may differ by sample
    for start in range(0, options.samples, size):
        yield [random_input(info, min(size, options.samples - start), generator) for info in model.inputs]


def _traced(model: Model, inputs: Sequence[torch.Tensor]) -> Tensors:
    """What depends on the inputs. A runtime need not keep the rest."""
    if not inputs:
        raise ValueError("verify needs a model with an input")
    runner = runner_of(model)
    batch = runner.loaded.checkers[None](inputs, {})
    values = runner.entry(0, batch.shapes, traces=True).lowered.tensors
    return {
        index: x.numpy()
        for index, x in runner.trace(0, batch).items()
        if index not in runner.loaded.file.subgraphs[0].inputs
        and (index not in values or values[index].constant is None)
    }


def _other_side(
    name: str, model: Model, arithmetic: str, options: argparse.Namespace
) -> tuple[str, Callable[[list[torch.Tensor], list[int]], Tensors]]:
    if name in PROFILES:
        second = open_model(options, arithmetic=name)
        return f"the {name} profile", lambda inputs, _: _traced(second, inputs)

    def in_runtime(runtime: str, function: Callable, *more: bool) -> Callable:
        def compute(inputs: list[torch.Tensor], wanted: list[int]) -> Tensors:
            samples = [[x.numpy() for x in sample] for sample in zip(*inputs, strict=True)]
            runs = runtimes.apart(runtime, function, runner_of(model).loaded.content, samples, wanted, *more)
            return {index: np.stack([run[index] for run in runs]) for index in runs[0]}

        return compute

    if name == "litert":
        if arithmetic != "xnnpack" and any(
            op.name == _XNNPACK_ONLY for op in runner_of(model).loaded.file.subgraphs[0].operators
        ):
            raise ValueError(f"LiteRT runs the {_XNNPACK_ONLY} only under XNNPACK: pass --arithmetic xnnpack")
        kernels = "XNNPACK" if arithmetic == "xnnpack" else "reference kernels"
        return f"LiteRT's {kernels}", in_runtime("LiteRT", runtimes.litert_tensors, arithmetic == "xnnpack")
    if name == "tflite-micro":
        return name, in_runtime(name, runtimes.micro_tensors)
    raise ValueError(f"--against is {name!r}; it must be litert, tflite-micro, {', '.join(PROFILES)} or an .npz file")


def _read_dump(path: Path, model: Model) -> Tensors:
    """Arrays are named by a tensor's name or index. They may be flat, or the tensor's raw bytes."""
    tensors, found, unknown = runner_of(model).loaded.file.subgraphs[0].tensors, {}, []
    indices = {str(index): index for index in range(len(tensors))} | {x.name: n for n, x in enumerate(tensors)}
    for name, array in read_arrays(path).items():
        if name not in indices:
            unknown.append(name)
            continue
        tensor = tensors[indices[name]]
        if array.dtype == np.uint8 and array.nbytes % tensor.dtype.itemsize == 0:
            array = array.ravel().view(tensor.dtype) if tensor.dtype.itemsize > 1 else array.view(tensor.dtype)
        is_float = array.dtype.kind == tensor.dtype.kind == "f"
        if array.dtype.kind not in "biufc" or not (is_float or np.array_equal(array.astype(tensor.dtype), array, True)):
            raise ValueError(f"{path}: {name!r} holds {array.dtype} values, but the tensor is {tensor.dtype}")
        found[indices[name]] = array.astype(tensor.dtype)
    if not found:
        raise ValueError(f"{path} has no array with the name or the index of one of the model's tensors")
    if unknown:
        warnings.warn(f"{path}: {unknown[0]!r} and {len(unknown) - 1} more are no tensors of the model", stacklevel=1)
    return found


def _dumped_inputs(model: Model, dump: Tensors, options: argparse.Namespace) -> list[torch.Tensor]:
    if options.inputs:
        return [torch.cat(parts) for parts in zip(*_batches(model, options), strict=True)]
    inputs = []
    for index, info in zip(runner_of(model).loaded.file.subgraphs[0].inputs, model.inputs, strict=True):
        x = dump.get(index)
        if x is None or not (info.fits(x.shape) or (x.size and x.size % max(math.prod(info.shape), 1) == 0)):
            raise ValueError(f"{options.against} needs the input {info.name!r} {list(info.shape)}, or name input files")
        is_one = info.fits(x.shape) and not (info.shape[:1] == (1,) and x.shape[1:] == info.shape[1:] != ())
        inputs.append(torch.from_numpy(x[None] if is_one else x.reshape(-1, *info.shape)))
    return inputs
