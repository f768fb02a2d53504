"""How far each operator's results are from those of another run."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..importer import Subgraph


@dataclass
class Layer:
    position: int
    operator: str
    tensor: str
    is_float: bool
    values: int = 0
    differing: int = 0  # floats count only past the tolerance
    largest: float = 0.0
    share: float = 0.0  # the largest, over the range of the values


class Differences:
    def __init__(self, subgraph: Subgraph, tolerance: float) -> None:
        self._tolerance, tensors = tolerance, subgraph.tensors
        self._layers = {
            index: Layer(position, operator.name, tensors[index].name, tensors[index].dtype.kind in "fc")
            for position, operator in enumerate(subgraph.operators)
            for index in operator.outputs
        }

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self._layers.values() if layer.values]

    @property
    def first(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.differing), None)

    def add(self, ours: Mapping[int, np.ndarray], theirs: Mapping[int, np.ndarray]) -> None:
        for index in ours.keys() & theirs.keys() & self._layers.keys():
            layer, a, b = self._layers[index], ours[index].ravel(), theirs[index].ravel()
            if a.size != b.size:
                raise ValueError(f"tensor {layer.tensor!r} has {a.size:,} values here, and {b.size:,} there")
            unequal = (a != b) & ((a == a) | (b == b))
            wide = np.complex128 if a.dtype.kind == "c" else np.float64
            errors = np.nan_to_num(np.abs(a[unequal].astype(wide) - b[unequal]), nan=np.inf, posinf=np.inf)
            finite = b[np.isfinite(b)].real.astype(np.float64)
            spread = (np.ptp(finite) or np.abs(finite).max() if finite.size else 0) or 1
            layer.values += a.size
            layer.differing += int((errors > self._tolerance * spread).sum() if layer.is_float else len(errors))
            layer.largest = max(layer.largest, errors.max(initial=0))
            layer.share = max(layer.share, errors.max(initial=0) / spread)
