"""One step of an integer LSTM. Gates are int16 with 12 fraction bits before their curves, and 15 after."""

import functools
import math

import numpy as np
import torch

from ....ir.epilogue import values_by_byte
from ....ir.rounding import scaling
from ....quantization import fixed_point as fixed
from ....quantization import tables
from ...builder import Builder, literal
from ...checks import affine, require
from . import cell as at
from .cell import Cell, Step, Tensors, gates_of, multiplied, weights_of

_single = np.float32


def integer_cell(b: Builder) -> Cell:
    values, gates, width = weights_of(b), gates_of(b), 8 * b.result.dtype.itemsize
    is_micro = b.profile.has_table_lstm or width == 16  # no other runtime has it in 16 bits
    x, state, cell_state = (affine(b.tensor(position)) for position in (0, at.OUTPUT_STATE, at.CELL_STATE))
    require((state.dtype, cell_state.dtype) == (x.dtype, np.int16), f"its states must be {x.dtype} and int16")
    power, between = (
        round(math.log2(cell_state.scale)),
        [b.subgraph.tensors[index] for index in b.operator.intermediates],
    )
    require(-15 <= power <= -9, f"the cell state's scale is {cell_state.scale}")
    is_power_of_two = abs(math.log2(cell_state.scale) - power) < 1e-3
    require(is_micro or is_power_of_two, f"the cell state's scale {cell_state.scale} is no power of two")
    require(is_micro or len(between) == 5, "it needs five intermediate tensors")
    hidden = state if is_micro else affine(between[4])
    values |= {name: literal(table) for name, table in curves(is_micro, 15 + power).items()}

    def factor(position: int, source: float, target: float) -> tuple[int, int]:
        real = float if is_micro else _single
        return scaling(real(affine(b.tensor(position), allow_zero_scale=True).scale) * real(source) / real(target))

    factors: dict[int, tuple[int, int]] = {}
    guards: dict[int, int] = {}
    for number in gates:
        scale = 2.0**-12
        if b.has(position := at.NORMALIZERS + number):
            scale, factors[position] = affine(between[number]).scale, factor(position, 4096, 1)
            guards[position] = max(1, int(_single(10000) * _single(affine(b.tensor(position)).scale)))
        sources = {at.INPUT_WEIGHTS + number: x.scale, at.RECURRENT_WEIGHTS + number: state.scale}
        sources |= {position: 2.0**power for position in [at.PEEPHOLES.get(number)] if position and b.has(position)}
        factors |= {position: factor(position, source, scale) for position, source in sources.items()}
    if b.has(at.PROJECTION):
        factors[at.PROJECTION] = factor(at.PROJECTION, hidden.scale, state.scale)
    hidden_factor = scaling(2.0**-30 / hidden.scale if is_micro else _single(2.0**-30 / hidden.scale))
    cell_clip = int(min(max(b.options["CellClip"], 0) / cell_state.scale, 32767))
    projection_clip = int(min(max(b.options["ProjClip"], 0) / state.scale, 127))

    def narrowed(a: torch.Tensor, bits: int) -> torch.Tensor:
        """From a product of two int16 values."""
        if is_micro:
            return fixed.saturated(
                fixed.rescaled(a, *scaling(2.0**-bits * (2.0**power / cell_state.scale) ** (bits != 15))), 16
            )
        return fixed.wrapped(fixed.rounding_shift_right(a, bits), 16)

    def make_step(sequence: torch.Tensor, tensors: Tensors) -> tuple[torch.Tensor, Step]:
        def product(steps: torch.Tensor, position: int, bias: torch.Tensor | int = 0) -> torch.Tensor:
            rescaled = fixed.rescaled if width == 8 else fixed.rescaled_wide
            return rescaled(multiplied(steps, tensors[position]).long() + bias, *factors[position])

        def gate(number: int, start: torch.Tensor, output: torch.Tensor, cell: torch.Tensor) -> torch.Tensor:
            recurrent = product(output - state.zero_point, at.RECURRENT_WEIGHTS + number)
            total = fixed.saturated(
                start[gates.index(number)] + (fixed.saturated(recurrent, 16) if is_micro else recurrent), 16
            )
            if (position := at.PEEPHOLES.get(number, -1)) in factors:
                total = fixed.saturated(total + fixed.rescaled(cell * tensors[position], *factors[position]), 16)
            if (position := at.NORMALIZERS + number) in factors:
                total = _normalized(total, guards[position]) * tensors[position] + tensors[at.BIASES + number]
                total = fixed.saturated(fixed.rescaled(fixed.rounding_shift_right(total, 10), *factors[position]), 16)
            return tensors["tanh" if number == at.CANDIDATE else "logistic"][total].long()

        def step(start: torch.Tensor, output: torch.Tensor, cell: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            output, cell = output.long(), cell.long()
            forget = gate(at.FORGET, start, output, cell)
            admitted = gate(at.INPUT, start, output, cell) if at.INPUT in gates else 32767 - forget
            added = narrowed(admitted * gate(at.CANDIDATE, start, output, cell), 30 + power)
            cell = _clipped(fixed.saturated(narrowed(forget * cell, 15) + added, 16), cell_clip)
            result = fixed.rescaled(gate(at.OUTPUT, start, output, cell) * tensors["cell tanh"][cell], *hidden_factor)
            if at.PROJECTION not in factors:
                return fixed.saturated(result + hidden.zero_point, width), cell
            steps = fixed.saturated(result - hidden.zero_point, 8) + hidden.zero_point
            result = product(steps, at.PROJECTION, tensors.get(at.PROJECTION_BIAS, 0)) + state.zero_point
            return _clipped(fixed.saturated(result, 8), projection_clip), cell

        steps = sequence.long() - x.zero_point
        biases = {number: 0 if at.NORMALIZERS + number in factors else tensors[at.BIASES + number] for number in gates}
        starts = [product(steps, at.INPUT_WEIGHTS + number, bias) for number, bias in biases.items()]
        return fixed.saturated(torch.stack(starts, 1), 16), step

    return values, make_step


@functools.cache
def curves(is_micro: bool, cell_bits: int) -> dict[str, np.ndarray]:
    if is_micro:
        cell_tanh = tables.int16_curve(True, 3 << max(cell_bits - 3, 0), max(3 - cell_bits, 0))
        made = tables.int16_curve(False, 3, 0), tables.int16_curve(True, 3, 0), cell_tanh
    else:
        every = values_by_byte(np.dtype(np.int16))
        made = fixed.logistic(every, 3, 16), fixed.tanh(every, 3, 16), fixed.tanh(every, cell_bits, 16)
    return {name: table.astype(np.int16) for name, table in zip(("logistic", "tanh", "cell tanh"), made, strict=True)}


def _normalized(x: torch.Tensor, least_variance: int) -> torch.Tensor:
    """With 10 fraction bits."""
    mean = (1024 * x.sum(-1, keepdim=True)).div(x.shape[-1], rounding_mode="trunc")
    variance = x.square().sum(-1, keepdim=True) * (2**20 // x.shape[-1]) - mean.square() >> 20
    return fixed.rescaled(
        1024 * x - mean, *fixed.inverse_square_root(torch.where(variance < 1, least_variance, variance))
    )


def _clipped(x: torch.Tensor, limit: int) -> torch.Tensor:
    return x.clamp(-limit, limit) if limit else x
