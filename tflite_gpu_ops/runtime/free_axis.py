"""Decides what N rows along a free first axis are: the samples of a batch, or one larger input."""

from collections.abc import Callable
from dataclasses import replace

from ..backends.reference import evaluate
from ..errors import ModelError
from ..importer import Importer, Lowered, ModelFile
from ..importer.context import Visit
from ..ir.indexing import Shape
from ..limits import Limits
from ..quantization.profiles import REFERENCE
from ..tensors import untraced
from .rows import COMBINING, PROBED_ROWS, Proof

Shapes = tuple[Shape, ...]
_REMEMBERED = 1024


class FreeAxis:
    """Its methods take a subgraph, its inputs' shapes with one row, and the positions of the inputs that have more."""

    def __init__(self, file: ModelFile, limits: Limits, lower_one_row: Callable[[int, Shapes], Lowered]) -> None:
        self._file, self._limits, self._lower_one_row = file, limits, lower_one_row
        self._verdicts: dict[tuple, bool | None] = {}

    def is_batch(self, index: int, shapes: Shapes, grown: tuple[int, ...], rows: int) -> bool:
        """A file that cannot take the rows whole, such as one with a 1 in a RESHAPE, still runs them apart."""
        verdict = self._remembered(self._probe, index, shapes, grown)
        if verdict is None:
            verdict = self._remembered(self._is_refused, index, shapes, grown, int(rows))
        return bool(verdict)

    def _remembered(self, decide: Callable[..., bool | None], *key: object) -> bool | None:
        verdicts = self._verdicts
        if key not in verdicts:
            if len(verdicts) >= _REMEMBERED:
                verdicts = self._verdicts = {}
            with untraced():
                verdicts[key] = decide(*key)
        return verdicts[key]

    def _is_refused(self, index: int, shapes: Shapes, grown: tuple[int, ...], rows: int) -> bool:
        return self._lowered(index, shapes, grown, rows, {}, []) is None

    def _probe(self, index: int, shapes: Shapes, grown: tuple[int, ...]) -> bool | None:
        """Whether the rows stay apart, or None if the file does not take as many as are tried."""
        try:
            one = self._lower_one_row(index, shapes)
        except ModelError:
            return False
        state_shapes: dict[str, Shape] = {}
        for _ in range(len(one.context.state) + 1):  # each call may carry the rows into more of the variables
            visits: list[Visit] = []
            many = self._lowered(index, shapes, grown, PROBED_ROWS, state_shapes, visits)
            proof = Proof(one.context.visits, visits)
            if many is None:
                return False if proof.obstacle in COMBINING else None
            if not _gives_rows(proof, one, many):
                return False
            with_rows = {
                name: x.shape for name, x in many.context.state.items() if x.shape != one.context.state[name].shape
            }
            if with_rows == state_shapes:
                return True
            state_shapes = with_rows
        return False

    def _lowered(
        self,
        index: int,
        shapes: Shapes,
        grown: tuple[int, ...],
        rows: int,
        state_shapes: dict[str, Shape],
        visits: list[Visit],
    ) -> Lowered | None:
        """Only its shapes are read, so any profile serves. The limits are for one row."""
        factor, own = max(rows, 1), self._limits
        limits = replace(own, tensor_bytes=own.tensor_bytes * factor, total_bytes=own.total_bytes * PROBED_ROWS)
        whole = [(rows, *shape[1:]) if position in grown else shape for position, shape in enumerate(shapes)]
        try:
            importer = Importer(self._file, REFERENCE, limits, evaluate, keeps_loops=True)
            return importer.lower(index, whole, state_shapes, visits)
        except ModelError:
            return None


def _gives_rows(proof: Proof, one: Lowered, many: Lowered) -> bool:
    """Whether every output leads with the rows, and every variable does so or holds none, and keeps its shape."""
    if proof.obstacle or one.remaining or many.remaining or len(one.context.visits) != len(many.context.visits):
        return False
    for name, x in one.context.state.items():
        first, _ = one.context.state_inputs.get(name, (x, None))
        if first.shape != x.shape or not proof.is_kept_apart(x, many.context.state[name]):
            return False
    outputs = one.context.file.subgraphs[one.subgraph].outputs
    return all(proof.leads_with_rows(one.tensors[output], many.tensors[output]) for output in outputs)
