"""A twin as the other side of `verify`."""

import torch

from ...convert.layers import check_feed_forward
from ...runtime.model import Model, runner_of
from ..compare import Inputs, Side
from ..dumps import Tensors
from .network import FloatNetwork, full_precision
from .opening import TwinSource, open_twin


def twin_side(model: Model, source: TwinSource) -> Side:
    """It gives the tensors that the twin has too, rounded to the file's scales."""
    check_feed_forward(runner_of(model).file, "a comparison with a float twin")
    twin = open_twin(source, model)
    networks: dict[tuple, FloatNetwork] = {}

    @torch.no_grad()
    @full_precision()
    def compute(inputs: Inputs, wanted: list[int]) -> Tensors:
        real = [info.dequantize(x) if info.scale else x for info, x in zip(model.inputs, inputs, strict=True)]
        if (shapes := tuple(x.shape[1:] for x in inputs)) not in networks:
            networks[shapes] = FloatNetwork(model, twin, real)
        network = networks[shapes]
        values = network.of_twin([x.to(network.device) for x in real], {*wanted})
        return {index: network.scales[index].quantize(x).cpu().numpy() for index, x in values.items()}

    return compute
