"""Where an LSTM's tensors are among its inputs. Gates are numbered 0 to 3, and the input gate may be absent."""

import numpy as np

from ....ir.expr import Expr
from ....ir.graph import Value
from ....ir.indexing import Shape, affine, indices
from ...builder import Builder, literal, loaded_at
from ...checks import require
from .products import joined

INPUT, FORGET, CANDIDATE, OUTPUT = range(4)
INPUT_WEIGHTS, RECURRENT_WEIGHTS, BIASES, NORMALIZERS = 1, 5, 12, 20  # each starts a run of four
PEEPHOLES = {INPUT: 9, FORGET: 10, OUTPUT: 11}
PROJECTION, PROJECTION_BIAS, OUTPUT_STATE, CELL_STATE = 16, 17, 18, 19
AUXILIARY_WEIGHTS, AUXILIARY_INPUT = 24, 28  # one direction of a two-way LSTM has these after the others


def gates_of(b: Builder) -> range:
    return range(INPUT if b.has(INPUT_WEIGHTS) else FORGET, OUTPUT + 1)


def early_biases(b: Builder) -> Value:
    """Those of all gates, side by side. A gate with a layer norm has zeros here, and gets its bias after the norm."""
    biases = {gate: b.input(BIASES + gate) for gate in gates_of(b)}
    return joined(
        b, [literal(np.zeros(x.shape, x.dtype)) if b.has(NORMALIZERS + gate) else x for gate, x in biases.items()]
    )


def of_gate(totals: Value, gates: range, number: int) -> Expr:
    """Each row of `totals` has those of all gates, side by side."""
    rows, width = totals.shape
    cells = width // len(gates)
    row, cell = indices((rows, cells))
    return loaded_at(totals, affine([(row, width), (cell, 1)], gates.index(number) * cells))


def check_shapes(b: Builder, rows: int) -> None:
    cells, depth = b.input(INPUT_WEIGHTS + OUTPUT).shape[0], b.input(0).shape[-1]
    outputs = b.input(PROJECTION).shape[0] if b.has(PROJECTION) else cells
    needed: dict[int, Shape] = {OUTPUT_STATE: (rows, outputs), CELL_STATE: (rows, cells)}
    for gate in gates_of(b):
        recurrent = (cells,) if b.options["DiagonalRecurrentTensors"] else (cells, outputs)
        needed |= {INPUT_WEIGHTS + gate: (cells, depth), RECURRENT_WEIGHTS + gate: recurrent, BIASES + gate: (cells,)}
    if b.has(AUXILIARY_INPUT):
        second_depth = b.input(AUXILIARY_INPUT).shape[-1]
        needed[AUXILIARY_INPUT] = *b.input(0).shape[:-1], second_depth
        needed |= {AUXILIARY_WEIGHTS + gate: (cells, second_depth) for gate in gates_of(b)}
    optional: dict[int, Shape] = dict.fromkeys([*PEEPHOLES.values(), *range(NORMALIZERS, NORMALIZERS + 4)], (cells,))
    optional |= {PROJECTION: (outputs, cells), PROJECTION_BIAS: (outputs,)}
    require(
        outputs in (1, cells) or not b.options["DiagonalRecurrentTensors"],
        "diagonal weights need an output for each cell",
    )
    for position, shape in (needed | {at: shape for at, shape in optional.items() if b.has(at)}).items():
        got = b.input(position)
        fits = got.operand.size == rows * shape[-1] if position in (OUTPUT_STATE, CELL_STATE) else got.shape == shape
        name = b.tensor(position).name
        require(fits and 0 not in shape, f"{name!r} must have the shape {list(shape)}, not {list(got.shape)}")
