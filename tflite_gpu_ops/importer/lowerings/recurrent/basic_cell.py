"""LSTM's BASIC kernel: one step, with one matrix for all gates. Its states are inputs and results."""

import math

import numpy as np

from ....ir.epilogue import Epilogue
from ....ir.expr import INT32, Expr, call
from ....ir.graph import Value
from ....ir.indexing import affine as sum_of
from ....ir.indexing import indices, look_up
from ....ir.operations import Concat, Window
from ....quantization import fixed_point as fixed
from ...builder import Builder, loaded, loaded_at
from ...checks import affine, require
from ..products import _product
from .integer_cell import curves

_INPUT, _OUTPUT_STATE, _WEIGHTS, _BIAS, _CELL_STATE = range(5)
_QUANTIZED_TYPES = ["uint8", "uint8", "uint8", "int32", "int16", "uint8", "int16", "uint8", "int16"]
_CELL_BITS = 4  # before the point, in a quantized cell state


def basic_lstm(b: Builder) -> None:
    """It gives the output, the cell state, its two inputs joined, and the gates before their curves."""
    tensors = [b.subgraph.tensors[index] for index in (*b.operator.inputs, *b.operator.outputs)]
    types = [tensor.type for tensor in tensors]
    require(types in (["float32"] * 9, _QUANTIZED_TYPES), "the BASIC kernel has 5 inputs and 4 outputs of fixed types")
    x, output, weights, bias, cell = b.inputs
    (rows, depth), (_, cells) = x.shape, output.shape
    fits = (weights.shape, bias.shape) == ((4 * cells, depth + cells), (4 * cells,)) and 0 not in (rows, depth, cells)
    require(fits and cell.shape == output.shape == (rows, cells), "its shapes do not agree")
    joined = b.add(Concat(1), [x, output], (rows, depth + cells))
    gates = _gates(b, joined, cells)
    row, unit = indices(cell.shape)
    sums = [loaded_at(gates, sum_of([(row, 4 * cells), (unit, 1)], gate * cells)) for gate in range(4)]
    if x.dtype.kind == "f":
        next_output, next_cell = _float_step(sums, loaded(cell))
    else:
        is_known = abs(math.log2(affine(tensors[6]).scale) + 15 - _CELL_BITS) < 1e-3
        require(is_known, f"its cell state must have the scale 2**{_CELL_BITS - 15}")
        next_output, next_cell = _integer_step(sums, loaded(cell))
    output, cell = b.fused(next_output, cell.shape), b.fused(next_cell, cell.shape, cell.dtype)
    for position, state in (_OUTPUT_STATE, output), (_CELL_STATE, cell):
        if b.tensor(position).is_variable:
            b.write_variable(position, state)
    b.define(output, cell, joined, gates)


def _gates(b: Builder, joined: Value, cells: int) -> Value:
    """Quantized ones have 12 fraction bits, and their inputs the zero point 128, whatever the tensors say."""
    (rows, depth), zero_points = joined.shape, (0, 0)
    if joined.dtype.kind == "f":
        largest = float(np.finfo(joined.dtype).max)
        epilogue = Epilogue(joined.dtype, clamp=(-largest, largest))
    else:
        rounding = b.profile.basic_lstm_gates(2**12 * affine(b.tensor(_BIAS)).scale, rows, 4 * cells, depth)
        epilogue = Epilogue(np.dtype(np.int16), rounding=rounding, clamp=(-(2**15), 2**15 - 1))
        zero_points = 128, affine(b.tensor(_WEIGHTS)).zero_point
    weights, window = (
        b.reshaped(b.input(_WEIGHTS), (4 * cells, 1, 1, depth)),
        Window(rows, 1, 1, depth, 1, 1, 4 * cells),
    )
    return _product(b, joined, weights, b.input(_BIAS), zero_points, window, epilogue, (rows, 4 * cells))


def _float_step(sums: list[Expr], cell: Expr) -> tuple[Expr, Expr]:
    admitted, candidate, kept, shown = map(call, ("sigmoid", "tanh", "sigmoid", "sigmoid"), sums)
    cell = admitted * candidate + kept * cell
    return shown * call("tanh", cell), cell


def _integer_step(sums: list[Expr], cell: Expr) -> tuple[Expr, Expr]:
    def times(x: Expr, y: Expr) -> Expr:
        return fixed.doubling_high_mul(x.cast(INT32), y.cast(INT32), 16).clip(None, 2**15 - 1)

    tables = curves(False, 3)
    admitted, candidate, kept, shown = (
        look_up(tables[curve], x) for curve, x in zip(("logistic", "tanh", "logistic", "logistic"), sums, strict=True)
    )
    cell = fixed.saturated(fixed.rounding_shift_right(times(admitted, candidate), _CELL_BITS) + times(kept, cell), 16)
    output = times(shown, look_up(tables["tanh"], fixed.saturated(cell << (_CELL_BITS - 3), 16)))
    return fixed.saturated(fixed.rounding_shift_right(output, 8), 8) + 128, cell
