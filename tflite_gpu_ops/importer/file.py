"""What a .tflite file says, as plain values whose indices and sizes have been checked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..operations import Shape


@dataclass(frozen=True, eq=False)
class Quantization:
    """One scale and zero point, or one for each index along `axis`."""

    scales: np.ndarray
    zero_points: np.ndarray
    axis: int


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    dynamic_axes: frozenset[int]
    type: str  # such as "int8", or "sparse float16" where more than the element type decides what can read it
    quantization: Quantization | None
    data: np.ndarray | None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.type)


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    inputs: tuple[int, ...]  # -1 stands for an absent one
    outputs: tuple[int, ...]
    options_type: str
    options: dict[str, Any]  # by the schema's accessor names, such as "StrideH"


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    subgraph: int
    inputs: dict[str, int]


@dataclass(frozen=True, eq=False)
class ModelFile:
    subgraphs: tuple[Subgraph, ...]
    signatures: dict[str, Signature]
