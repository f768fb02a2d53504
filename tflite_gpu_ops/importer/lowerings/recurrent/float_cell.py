"""One step of a float LSTM, whose weights may be dynamic-range."""

import torch
from torch.nn import functional

from ...builder import Builder
from ...checks import quantization
from ...schema.model_generated import ActivationFunctionType
from . import cell as at
from .activations import fused_activation
from .cell import Cell, Step, Tensors, dynamic_mode, gates_of, multiplied, multiplied_dynamically, weights_of


def float_cell(b: Builder) -> Cell:
    values, gates, options = weights_of(b), gates_of(b), b.options
    activation = fused_activation(b)
    cell_clip, projection_clip = options["CellClip"], options["ProjClip"]
    product_clip = torch.finfo(torch.float32).max if b.profile.floats.sums_finite else 0
    # With no activation LiteRT never fills the buffer for the activated cell, and the candidate is still in it.
    outputs_candidate = options["FusedActivationFunction"] == ActivationFunctionType.NONE
    positions = [position for position in range(len(b.operator.inputs)) if position in values]
    scales = {p: float(quantization(b.tensor(p), True).scales[0]) for p in positions if values[p].dtype.itemsize == 1}
    mode = dynamic_mode(b) if scales else None

    is_all_float = not scales and not options["DiagonalRecurrentTensors"]

    def make_step(x: torch.Tensor, tensors: Tensors) -> tuple[torch.Tensor, Step]:
        # Converted once, and not at each step.
        matrices = {p: tensors[p].double() for p in positions if tensors[p].dim() == 2 and p not in scales}

        def real(position: int) -> torch.Tensor:
            return tensors[position].view(torch.int8) * scales[position] if position in scales else tensors[position]

        def product(x: torch.Tensor, position: int) -> torch.Tensor:
            if tensors[position].dim() == 1:
                return x * real(position)
            if mode is None or position not in scales:
                return _clipped(multiplied(x, matrices[position]).float(), product_clip)
            return multiplied_dynamically(x, tensors[position], scales[position], mode)

        def gate(number: int, start: torch.Tensor, output: torch.Tensor, cell: torch.Tensor) -> torch.Tensor:
            bias, normalizer = tensors[at.BIASES + number], tensors.get(at.NORMALIZERS + number)
            total = start[gates.index(number)] + (bias if normalizer is None else 0)
            total = total + product(output, at.RECURRENT_WEIGHTS + number)
            if at.PEEPHOLES.get(number) in tensors:
                total = total + cell * real(at.PEEPHOLES[number])
            if normalizer is not None:
                total = functional.layer_norm(total, total.shape[-1:], eps=1e-8) * normalizer + bias
            return activation(total) if number == at.CANDIDATE else total.sigmoid()

        def step(start: torch.Tensor, output: torch.Tensor, cell: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            output = output.double() if is_all_float else output
            forget = gate(at.FORGET, start, output, cell)
            admitted = gate(at.INPUT, start, output, cell) if at.INPUT in gates else 1 - forget
            candidate = gate(at.CANDIDATE, start, output, cell)
            cell = _clipped(forget * cell + admitted * candidate, cell_clip)
            output = gate(at.OUTPUT, start, output, cell) * (candidate if outputs_candidate else activation(cell))
            if at.PROJECTION in tensors:
                output = _clipped(product(output, at.PROJECTION) + tensors.get(at.PROJECTION_BIAS, 0), projection_clip)
            return output, cell

        starts = torch.stack([product(x, at.INPUT_WEIGHTS + number) for number in gates], 1)
        if (second := tensors.get(at.AUXILIARY_INPUT)) is not None:
            starts = starts + torch.stack([product(second, at.AUXILIARY_WEIGHTS + number) for number in gates], 1)
        return starts, step

    return values, make_step


def _clipped(x: torch.Tensor, limit: float) -> torch.Tensor:
    return x.clamp(-limit, limit) if limit > 0 else x
