"""One step of an integer LSTM. Gates are int16 with 12 fraction bits before their curves, and 15 after."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

from ....ir.epilogue import values_by_byte
from ....ir.expr import INT32, INT64, Expr, param, quotient, select
from ....ir.graph import Value
from ....ir.indexing import indices
from ....ir.rounding import double_rounding, short_rounding, split
from ....ir.stages import rounded
from ....quantization import fixed_point as fixed
from ....quantization import tables
from ...builder import Builder, literal, loaded, loaded_at
from ...checks import affine, require
from . import cell as at
from .cell import early_biases, gates_of, of_gate
from .products import integer_products
from .sequence import Cell

_single = np.float32


def integer_cell(b: Builder) -> Cell:
    gates, width = gates_of(b), 8 * b.result.dtype.itemsize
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
    curve_tables = {name: literal(table) for name, table in curves(is_micro, 15 + power).items()}

    def factor(position: int, source: float, target: float) -> ArrayLike:
        real = float if is_micro else _single
        return real(affine(b.tensor(position), allow_zero_scale=True).scale) * real(source) / real(target)

    factors: dict[int, ArrayLike] = {}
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
    hidden_factor = 2.0**-30 / hidden.scale if is_micro else _single(2.0**-30 / hidden.scale)
    cell_clip = int(min(max(b.options["CellClip"], 0) / cell_state.scale, 32767))
    projection_clip = int(min(max(b.options["ProjClip"], 0) / state.scale, 127))

    def curve(name: str, a: Expr) -> Expr:
        return loaded_at(curve_tables[name], a & 0xFFFF)

    def narrowed(a: Expr, bits: int) -> Expr:
        """From a product of two int16 values."""
        if is_micro:
            return fixed.saturated(_rescaled(a, 2.0**-bits * (2.0**power / cell_state.scale) ** (bits != 15)), 16)
        return fixed.wrapped(fixed.rounding_shift_right(a, param(bits, INT32, (15, 21))), 16)

    def scaled_sums(sums: Value, positions: list[int], bias: Value | None = None) -> Expr:
        total, (column,) = loaded(sums) + loaded(bias) if bias else loaded(sums), indices(sums.shape[1:])
        multipliers = split(np.repeat([factors[position] for position in positions], sums.shape[1] // len(positions)))
        if width == 8:
            return rounded(total.cast(INT32), double_rounding(*multipliers), column)
        return rounded(total, short_rounding(*multipliers), column).cast(INT32)

    def gate(number: int, totals: Value, cell: Expr) -> Expr:
        total, normalizer, bias = of_gate(totals, gates, number), at.NORMALIZERS + number, at.BIASES + number
        if (position := at.PEEPHOLES.get(number, -1)) in factors:
            total = fixed.saturated(total + _rescaled(cell * b.load(position), factors[position]), 16)
        if normalizer in factors:
            total = _normalized(total, b.input(bias).shape[0], guards[normalizer]) * b.load(normalizer) + b.load(bias)
            total = fixed.saturated(_rescaled(fixed.rounding_shift_right(total, 10), factors[normalizer]), 16)
        return curve("tanh" if number == at.CANDIDATE else "logistic", total)

    def step(start: Expr, output: Value, cells: Value) -> list[Value]:
        positions = [at.RECURRENT_WEIGHTS + number for number in gates]
        sums = integer_products(b, output, state.zero_point, positions)
        recurrent = scaled_sums(sums, positions)
        recurrent = fixed.saturated(recurrent, 16) if is_micro else recurrent
        totals = b.fused(fixed.saturated(start + recurrent, 16), sums.shape, np.int16)
        cell = loaded(cells)
        forget = gate(at.FORGET, totals, cell)
        admitted = gate(at.INPUT, totals, cell) if at.INPUT in gates else 32767 - forget
        added = narrowed(admitted * gate(at.CANDIDATE, totals, cell), 30 + power)
        cell = _clipped(fixed.saturated(narrowed(forget * cell, 15) + added, 16), cell_clip)
        result = _rescaled(gate(at.OUTPUT, totals, cell) * curve("cell tanh", cell), hidden_factor)
        zero_point = param(hidden.zero_point, INT32)
        if at.PROJECTION in factors:  # LiteRT takes the zero point off here, and adds it again in the product
            result = fixed.saturated(result - zero_point, 8)
        else:
            result = fixed.saturated(result + zero_point, width)
        output, cells = b.fused_all([result, cell], [(cells.shape, output.dtype), (cells.shape, cells.dtype)])
        return [projected(output) if at.PROJECTION in factors else output, cells]

    def projected(steps: Value) -> Value:
        sums = integer_products(b, steps, -hidden.zero_point, [at.PROJECTION])
        bias = b.input(at.PROJECTION_BIAS) if b.has(at.PROJECTION_BIAS) else None
        result = scaled_sums(sums, [at.PROJECTION], bias) + param(state.zero_point, INT32)
        return b.fused(_clipped(fixed.saturated(result, 8), projection_clip), sums.shape, steps.dtype)

    positions = [at.INPUT_WEIGHTS + number for number in gates]
    sums = integer_products(b, b.input(0), x.zero_point, positions)
    return Cell(b.fused(fixed.saturated(scaled_sums(sums, positions, early_biases(b)), 16), sums.shape, np.int16), step)


@functools.cache
def curves(is_micro: bool, cell_bits: int) -> dict[str, np.ndarray]:
    if is_micro:
        cell_tanh = tables.int16_curve(True, 3 << max(cell_bits - 3, 0), max(3 - cell_bits, 0))
        made = tables.int16_curve(False, 3, 0), tables.int16_curve(True, 3, 0), cell_tanh
    else:
        every = values_by_byte(np.dtype(np.int16))
        made = fixed.logistic(every, 3, 16), fixed.tanh(every, 3, 16), fixed.tanh(every, cell_bits, 16)
    return {name: table.astype(np.int16) for name, table in zip(("logistic", "tanh", "cell tanh"), made, strict=True)}


def _rescaled(a: Expr, factor: ArrayLike) -> Expr:
    return rounded(a.cast(INT32), double_rounding(*split(factor)))


def _normalized(narrow: Expr, cells: int, least_variance: int) -> Expr:
    """With 10 fraction bits."""
    x = narrow.cast(INT64)
    mean = quotient(1024 * x.sum(-1), cells)
    variance = ((x * x).sum(-1) * (2**20 // cells) - mean * mean) >> 20
    variance = select(variance < 1, param(least_variance, INT64), variance)
    return fixed.rescaled(1024 * x - mean, *fixed.inverse_square_root(variance))


def _clipped(x: Expr, limit: int) -> Expr:
    return x.clip(param(-limit, INT32), param(limit, INT32)) if limit else x
