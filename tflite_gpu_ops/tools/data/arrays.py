"""Reads and writes .npy and .npz files."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...files import whole_file
from ...runtime.tensor_info import TensorInfo

_LONGEST_NAME = 8192  # a zip allows 65,535 bytes


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            return {name: np.asarray(array) for name, array in arrays.items()}  # other members come as bytes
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


def write_arrays(path: Path, arrays: Sequence[tuple[str, np.ndarray]]) -> None:
    """Writes an .npz file. np.savez would take some names for its own keywords."""
    members = _member_names([name for name, _ in arrays])
    with whole_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, (_, array) in zip(members, arrays, strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _member_names(names: Sequence[str]) -> list[str]:
    """Distinct names that unpack inside their folder on any system. One that does so already is kept."""
    members: dict[str, None] = {}
    originals = set(names)
    for position, name in enumerate(names):
        member = "".join(letter if letter.isprintable() else "_" for letter in name[:_LONGEST_NAME])
        member = re.sub(r"\\|(?<=^[A-Za-z]):(?!\d+$)", "_", member)  # but "y:0" is TensorFlow's, and no drive
        member = (
            "/".join(part if part.strip(". ") else "_" for part in member.split("/")) if name else f"output{position}"
        )
        while member in members or (member != name and member in originals):
            member += f"_{position}"
        members[member] = None
    return list(members)
