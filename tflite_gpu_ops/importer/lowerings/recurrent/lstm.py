"""The fused LSTMs: their tensors and their loop over time. The cells are in float_cell.py and integer_cell.py."""

from ....ir.graph import Value
from ....quantization.profiles import Feature
from ...builder import Builder
from ...checks import require
from ...schema.model_generated import ActivationFunctionType, LSTMKernelType
from ...table import lowers
from .basic_cell import basic_lstm
from .cell import (
    AUXILIARY_WEIGHTS,
    CELL_STATE,
    FORGET,
    INPUT_WEIGHTS,
    NORMALIZERS,
    OUTPUT_STATE,
    PEEPHOLES,
    PROJECTION,
    check_shapes,
)
from .float_cell import float_cell
from .integer_cell import integer_cell
from .sequence import both_ways, scanned, steps_of

_FLOAT_TYPES = [("float32", weights, "float32") for weights in ("float32", "int8", "uint8")]
_TYPES = [*_FLOAT_TYPES, ("int8",) * 3]
_SEQUENCE_TYPES = [*_TYPES, ("int16", "int8", "int16")]


@lowers("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTMOptions", _SEQUENCE_TYPES, at=[0, 2])
@lowers("LSTM", "LSTMOptions", [*_TYPES, ("uint8",) * 3], at=[0, 2])
def lstm(b: Builder) -> None:
    if b.options["KernelType"] == LSTMKernelType.BASIC:
        return basic_lstm(b)
    require(b.result.type != "uint8", "only the BASIC kernel takes uint8")
    require(len(b.operator.inputs) <= AUXILIARY_WEIGHTS, f"it has {len(b.operator.inputs)} inputs")
    b.define(_layer(b, False))


@lowers("BIDIRECTIONAL_SEQUENCE_LSTM", "BidirectionalSequenceLSTMOptions", _FLOAT_TYPES, at=[0, 2])
def bidirectional_lstm(b: Builder) -> None:
    """A second input with weights reaches both layers. Without, it is the backward layer's own input."""
    has_weights, no_normalizers = b.has(41), [None] * 4
    require(has_weights == b.has(45), "both directions or neither must have auxiliary weights")
    second = 39 if has_weights else None
    backward_input = 39 if b.has(39) and not has_weights else 0
    forward = [0, *range(1, 18), 35, 36, *no_normalizers, *range(40, 44), second]
    backward = [backward_input, *range(18, 35), 37, 38, *no_normalizers, *range(44, 48), second]
    both_ways(b, _layer, forward, backward)


def _layer(b: Builder, is_backward: bool) -> Value:
    steps = steps_of(b, is_backward)
    check_shapes(b, steps.rows)
    has_extras = any(map(b.has, (PEEPHOLES[FORGET], PROJECTION, NORMALIZERS + FORGET))) or not b.has(INPUT_WEIGHTS)
    b.profile.needs(
        Feature.LSTM_VARIANTS, has_extras or b.options["FusedActivationFunction"] != ActivationFunctionType.TANH
    )
    cell = float_cell if b.input(0).dtype.kind == "f" else integer_cell
    return scanned(b, steps, (OUTPUT_STATE, CELL_STATE), cell(b))
