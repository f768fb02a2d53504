"""One step of a float LSTM, whose weights may be dynamic-range."""

from ....ir.expr import FLOAT32, Expr, call, param
from ....ir.graph import Value
from ....ir.indexing import indices
from ...builder import Builder, loaded
from ...schema.model_generated import ActivationFunctionType
from . import cell as at
from .activations import fused_activation
from .cell import early_biases, gates_of, of_gate
from .products import joined, real_products, real_weights
from .sequence import Cell

_EPSILON = 1e-8  # of the layer norm


def float_cell(b: Builder) -> Cell:
    gates, activation = gates_of(b), fused_activation(b)
    # With no activation LiteRT never fills the buffer for the activated cell, and the candidate is still in it.
    outputs_candidate = b.options["FusedActivationFunction"] == ActivationFunctionType.NONE

    def step(start: Expr, output: Value, cells: Value) -> list[Value]:
        rows, units = cells.shape
        (unit,) = indices([units])
        totals = b.fused(start + loaded(_recurrent_products(b, output, units)), (rows, len(gates) * units), FLOAT32)

        def gate(number: int, cell: Expr) -> Expr:
            total, normalizer = of_gate(totals, gates, number), at.NORMALIZERS + number
            if number in at.PEEPHOLES and b.has(at.PEEPHOLES[number]):
                total += cell * real_weights(b, at.PEEPHOLES[number], unit)
            if b.has(normalizer):
                total = _normalized(total, units) * b.load(normalizer) + b.load(at.BIASES + number)
            return activation(total) if number == at.CANDIDATE else call("sigmoid", total)

        cell = loaded(cells)
        forget = gate(at.FORGET, cell)
        admitted = gate(at.INPUT, cell) if at.INPUT in gates else 1 - forget
        candidate = gate(at.CANDIDATE, cell)
        cell = _clipped(forget * cell + admitted * candidate, b.options["CellClip"])
        result = gate(at.OUTPUT, cell) * (candidate if outputs_candidate else activation(cell))
        output, cells = b.fused_all([result, cell], [(cells.shape, FLOAT32)] * 2)
        return [_projected(b, output) if b.has(at.PROJECTION) else output, cells]

    return Cell(_starts(b), step)


def _starts(b: Builder) -> Value:
    gates = gates_of(b)
    products = _products(b, b.input(0), [at.INPUT_WEIGHTS + number for number in gates])
    total = loaded(products)
    if b.has(at.AUXILIARY_INPUT):
        total += loaded(_products(b, b.input(at.AUXILIARY_INPUT), [at.AUXILIARY_WEIGHTS + number for number in gates]))
    return b.fused(total + loaded(early_biases(b)), products.shape, FLOAT32)


def _products(b: Builder, x: Value, positions: list[int]) -> Value:
    return real_products(b, x, positions, b.profile.floats.sums_finite)


def _recurrent_products(b: Builder, output: Value, units: int) -> Value:
    positions, (rows, size) = [at.RECURRENT_WEIGHTS + number for number in gates_of(b)], output.shape
    if not b.options["DiagonalRecurrentTensors"]:
        return _products(b, output, positions)
    weights = joined(b, [b.fused(real_weights(b, each, *indices([units])), (1, units), FLOAT32) for each in positions])
    return b.fused(loaded(output, (rows, 1, size)) * loaded(weights), (rows, weights.operand.size), FLOAT32)


def _projected(b: Builder, hidden: Value) -> Value:
    products = _products(b, hidden, [at.PROJECTION])
    total = loaded(products)
    if b.has(at.PROJECTION_BIAS):
        total += b.load(at.PROJECTION_BIAS)
    return b.fused(_clipped(total, b.options["ProjClip"]), products.shape, FLOAT32)


def _normalized(x: Expr, cells: int) -> Expr:
    centered = x - x.sum(-1) / cells
    return centered * call("rsqrt", (centered * centered).sum(-1) / cells + _EPSILON)


def _clipped(x: Expr, limit: float) -> Expr:
    return x.clip(param(-limit, FLOAT32), param(limit, FLOAT32)) if limit > 0 else x
