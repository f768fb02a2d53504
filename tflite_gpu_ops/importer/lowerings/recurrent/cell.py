"""Where an LSTM's tensors are among its inputs. Gates are numbered 0 to 3, and the input gate may be absent."""

from collections.abc import Callable, Hashable

import torch

from ....ir.graph import Value
from ....ir.indexing import Shape
from ....quantization.profiles import DynamicLayer, DynamicQuantMode
from ...builder import Builder
from ...checks import require
from .dynamic_range import quantized_rows

INPUT, FORGET, CANDIDATE, OUTPUT = range(4)
INPUT_WEIGHTS, RECURRENT_WEIGHTS, BIASES, NORMALIZERS = 1, 5, 12, 20  # each starts a run of four
PEEPHOLES = {INPUT: 9, FORGET: 10, OUTPUT: 11}
PROJECTION, PROJECTION_BIAS, OUTPUT_STATE, CELL_STATE = 16, 17, 18, 19
AUXILIARY_WEIGHTS, AUXILIARY_INPUT = 24, 28  # one direction of a two-way LSTM has these after the others

Tensors = dict[Hashable, torch.Tensor]
# From a step's share of the input, the output and the cell state to the next output and cell state.
Step = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
# The values that a cell needs, and what takes the sequence and them to every step's share and the step.
Cell = tuple[dict[Hashable, Value], Callable[[torch.Tensor, Tensors], tuple[torch.Tensor, Step]]]


def gates_of(b: Builder) -> range:
    return range(INPUT if b.has(INPUT_WEIGHTS) else FORGET, OUTPUT + 1)


def weights_of(b: Builder) -> dict[Hashable, Value]:
    """By their positions."""
    positions = filter(b.has, range(1, len(b.operator.inputs)))
    return {position: b.input(position) for position in positions if position not in (OUTPUT_STATE, CELL_STATE)}


def check_shapes(b: Builder, rows: int) -> tuple[int, int]:
    """Gives the numbers of cells and of outputs."""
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
    for position, shape in (needed | {at: shape for at, shape in optional.items() if b.has(at)}).items():
        got = b.input(position)
        fits = got.operand.size == rows * shape[-1] if position in (OUTPUT_STATE, CELL_STATE) else got.shape == shape
        name = b.tensor(position).name
        require(fits and 0 not in shape, f"{name!r} must have the shape {list(shape)}, not {list(got.shape)}")
    return cells, outputs


def multiplied(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """In float64, which holds integer sums exactly and which TF32 and autocast leave alone."""
    return x.double() @ weights.double().T


def dynamic_mode(b: Builder) -> DynamicQuantMode:
    return b.profile.dynamic_range(DynamicLayer(b.operator.name, b.options["AsymmetricQuantizeInputs"]))[0]


def multiplied_dynamically(
    x: torch.Tensor, weights: torch.Tensor, scale: float, mode: DynamicQuantMode
) -> torch.Tensor:
    rows = quantized_rows(x, mode)
    sums = multiplied(rows.stored - rows.zero_point, weights.view(torch.int8))
    return sums.float() * (rows.step * scale)
