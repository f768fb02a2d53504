"""Reads .npy and .npz files as a model's inputs, and writes its outputs."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from ...cli.printing import whole_file
from ...runtime.tensor_info import TensorInfo


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise ValueError(f"{path} is damaged, or is not a numpy file of plain numbers") from None


def arrange(path: Path, arrays: Mapping[str, np.ndarray], inputs: Sequence[TensorInfo]) -> list[np.ndarray]:
    """One array for each input: by its name, or by its position in names such as numpy's own arr_0."""
    if len(arrays) == len(inputs) == 1:
        return list(arrays.values())
    found = []
    for position, info in enumerate(inputs):
        names = info.keyword, info.name, f"arr_{position}", f"in{position}"
        name = next((name for name in names if name in arrays), None)
        if name is None:
            raise ValueError(f"{path} has no array for input {info.keyword!r}; it holds {', '.join(map(repr, arrays))}")
        found.append(arrays[name])
    return found


def as_input(path: Path, array: np.ndarray, info: TensorInfo, quantizes: bool) -> torch.Tensor:
    """Only conversions that keep the meaning are made: between floats, and from numpy's default integers."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise ValueError(f"{path}: the array for input {info.name!r} does not hold plain numbers")
    x = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))
    if x.is_floating_point() and (info.dtype.is_floating_point or (quantizes and info.scale)):
        return info.quantize(x)
    if x.dtype == info.dtype or (x.dtype in (torch.int32, torch.int64) and torch.equal(x.to(info.dtype).long(), x)):
        return x.to(info.dtype)
    hint = "; --quantize converts real values" if x.is_floating_point() and info.scale else ""
    needed = str(info.dtype).removeprefix("torch.")
    raise ValueError(f"{path}: input {info.name!r} needs {needed}, but the array is {array.dtype}{hint}")


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """np.savez would take some names for its own keywords."""
    with whole_file(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
