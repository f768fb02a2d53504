"""How far each operator's results are from those of another run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..cli.printing import print_table, printable, whole_file
from ..importer import Subgraph

_BAR_WIDTH = 20


@dataclass
class _Layer:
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
            index: _Layer(position, operator.name, tensors[index].name, tensors[index].dtype.kind in "fc")
            for position, operator in enumerate(subgraph.operators)
            for index in operator.outputs
        }

    @property
    def layers(self) -> list[_Layer]:
        return [layer for layer in self._layers.values() if layer.values]

    @property
    def first(self) -> _Layer | None:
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

    def report(self, title: str) -> None:
        if not self.layers:
            raise ValueError("the two sides have no operator's result in common")
        worst, first = max(min(x.share, 1) for x in self.layers), self.first
        if first is None:
            floats = f"; floats are within {worst:.2g} of their range" * any(x.is_float for x in self.layers)
            return print(f"{title}: all {len(self.layers)} tensors agree{floats}")
        print_table(
            [">#", "operator", ">differing", ">largest", ">of range", ""],
            (
                (x.position, x.operator, f"{x.differing / x.values:.3%}", f"{x.largest:.3g}", f"{x.share:.2g}", bar)
                for x in self.layers
                for bar in ["#" * int(np.ceil(_BAR_WIDTH * min(x.share, 1) / worst))]
            ),
        )
        print(
            f"{title}: the first difference is in operator {first.position} ({printable(first.operator)}), tensor "
            f"{first.tensor!r}: {first.differing:,} of {first.values:,} values, by up to {first.largest:.3g}"
            + " step(s)"
            * (not first.is_float)
        )
        if any(x.largest for x in self.layers if x.position < first.position):
            print("Floats before it already differ within the tolerance, which may be the whole cause.")

    def plot(self, title: str, path: Path) -> None:
        from matplotlib.figure import Figure

        figure, positions = Figure(figsize=(9, 5), layout="constrained"), [x.position for x in self.layers]
        upper, lower = figure.subplots(2, sharex=True)
        upper.bar(positions, [100 * min(x.share, 1) for x in self.layers])
        lower.bar(positions, [100 * x.differing / x.values for x in self.layers])
        upper.set(ylabel="Largest error, % of range", ylim=(0, None))
        lower.set(ylabel="Values that differ, %", xlabel="Operator", ylim=(0, None))
        if first := self.first:
            title += f"\nfirst difference: operator {first.position} ({printable(first.operator)})"
            upper.axvline(first.position, color="red", linewidth=1)
        upper.set_title(title, parse_math=False)
        with whole_file(path) as partial:
            figure.savefig(partial, format=path.suffix[1:] or "png")
