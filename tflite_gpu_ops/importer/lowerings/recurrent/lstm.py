"""The fused LSTMs: their tensors and their loop over time. The cells are in float_cell.py and integer_cell.py."""

import torch

from ....ir.operations import Extern
from ....quantization.profiles import Feature
from ...builder import Builder
from ...checks import require
from ...schema.model_generated import ActivationFunctionType
from ...table import lowers
from .cell import CELL_STATE, FORGET, INPUT_WEIGHTS, NORMALIZERS, OUTPUT_STATE, PEEPHOLES, PROJECTION, check_shapes
from .float_cell import float_cell
from .integer_cell import integer_cell

_TYPES = [("float32", weights, "float32") for weights in ("float32", "int8", "uint8")] + [("int8",) * 3]
_SEQUENCE_TYPES = [*_TYPES, ("int16", "int8", "int16")]


@lowers("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTMOptions", _SEQUENCE_TYPES, at=[0, 2])
@lowers("LSTM", "LSTMOptions", _TYPES, at=[0, 2])
def lstm(b: Builder) -> None:
    x, output, cell = b.input(0), b.input(OUTPUT_STATE), b.input(CELL_STATE)
    require(len(x.shape) == (2 if b.operator.name == "LSTM" else 3), f"the input has the shape {list(x.shape)}")
    is_time_major = len(x.shape) == 2 or b.options["TimeMajor"]
    turns, rows = (1, *x.shape[:-1])[-2:][:: 1 if is_time_major else -1]
    b.limits.check("loop_turns", turns, "the length of the sequence")
    cells, outputs = check_shapes(b, rows)
    require(turns > 0, "the sequence is empty")
    has_extras = any(map(b.has, (PEEPHOLES[FORGET], PROJECTION, NORMALIZERS + FORGET))) or not b.has(INPUT_WEIGHTS)
    b.profile.needs(
        Feature.LSTM_VARIANTS, has_extras or b.options["FusedActivationFunction"] != ActivationFunctionType.TANH
    )
    constants, make_step = (float_cell if x.dtype.kind == "f" else integer_cell)(b)

    def run(x: torch.Tensor, output: torch.Tensor, cell: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
        x = x.reshape(turns, rows, -1) if is_time_major else x.transpose(0, 1)
        results = []
        starts, step = make_step(x, dict(zip(constants, tensors, strict=True)))
        output, cell = output.reshape(rows, outputs), cell.reshape(rows, cells)
        for start in starts:
            output, cell = step(start, output, cell)
            results.append(output)
        return [torch.stack(results, 0 if is_time_major else 1), output, cell]

    shapes = [((*x.shape[:-1], outputs), x.dtype), (output.shape, output.dtype), (cell.shape, cell.dtype)]
    result, output, cell = b.add_all(
        Extern(b.operator.name.lower(), run), [x, output, cell, *constants.values()], shapes
    )
    b.write_variable(OUTPUT_STATE, output)
    b.write_variable(CELL_STATE, cell)
    b.define(result)
