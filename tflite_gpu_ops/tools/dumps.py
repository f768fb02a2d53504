"""Reads the tensors that were dumped from a device."""

import math
import warnings
from pathlib import Path

import numpy as np
import torch

from ..runtime.model import Model, runner_of
from .data.arrays import read_arrays

Tensors = dict[int, np.ndarray]  # by index in the file; each leads with the samples


def read_dump(path: Path, model: Model) -> Tensors:
    """Arrays are named by a tensor's name or index. They may be flat, or the tensor's raw bytes."""
    tensors, found, unknown = runner_of(model).subgraph.tensors, {}, []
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


def dumped_inputs(path: Path, model: Model, dump: Tensors) -> list[torch.Tensor]:
    inputs, indices = [], runner_of(model).subgraph.inputs
    shapes = [dump[index].shape if index in dump else () for index in indices]
    splits_rows = runner_of(model).checkers[None].rows_are_samples(shapes)
    for index, info in zip(indices, model.inputs, strict=True):
        x = dump.get(index)
        if x is None or not (info.fits(x.shape) or (x.size and x.size % max(math.prod(info.shape), 1) == 0)):
            raise ValueError(f"{path} needs the input {info.name!r} {list(info.shape)}, or name input files")
        has_rows = splits_rows and info.shape[:1] == (1,) and x.shape[1:] == info.shape[1:] != ()
        is_one = info.fits(x.shape) and not has_rows
        inputs.append(torch.from_numpy(x[None] if is_one else x.reshape(-1, *info.shape)))
    return inputs
