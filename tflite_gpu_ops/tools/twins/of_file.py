"""A .tflite file as a twin."""

from collections.abc import Sequence

import torch

from ...convert.layers import FloatProduct, check_feed_forward, float_layer, split
from ...ir.indexing import Shape
from ...runtime.model import Model, runner_of
from .graph import AnotherNetworkError, Node, Twin, Weights, input_orders, permuted


def twin_of_file(twin: Model, model: Model, shapes: Sequence[Shape], device: torch.device) -> Twin:
    runner = runner_of(twin)
    check_feed_forward(runner.file, "a float twin")
    positions = _positions(twin, model)
    for orders in input_orders(shapes[position] for position in positions):
        own = tuple(tuple(shapes[at][axis] for axis in order) for at, order in zip(positions, orders, strict=True))
        if all(info.fits(shape) for info, shape in zip(twin.inputs, own, strict=True)):
            break
    else:
        theirs = [list(info.shape) for info in twin.inputs]
        raise AnotherNetworkError(f"its inputs have the shapes {theirs}, and the model's {list(map(list, shapes))}")
    layers, tensors = split(runner, own)
    nodes = []
    for layer in layers:
        function = float_layer(layer, device, saturates=False)
        weights = weights_of(function) if isinstance(function, FloatProduct) else None
        nodes.append(Node(layer.operator.name, layer.inputs, layer.outputs, function, weights))
    outputs = [index for index in runner.subgraph.outputs if tensors[index].stored is None]

    def arrange(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [permuted(inputs[position], order) for position, order in zip(positions, orders, strict=True)]

    return Twin(runner.subgraph.inputs, nodes, outputs, arrange)


def weights_of(function: FloatProduct) -> Weights:
    matrix = function.product.as_matrix(function.weights)
    return Weights(
        matrix, matrix.new_zeros(len(matrix)) if function.bias is None else function.bias, -1, function.bounds
    )


def _positions(twin: Model, model: Model) -> list[int]:
    """For each of the twin's inputs, the model's. Two conversions of one network may list them in different orders."""
    theirs, ours = ([info.keyword for info in each.inputs] for each in (twin, model))
    if len(theirs) != len(ours):
        raise AnotherNetworkError(f"it has {len(theirs)} input(s), and the model {len(ours)}")
    has_names = len({*ours}) == len(ours) and {*ours} == {*theirs}
    return list(map(ours.index, theirs)) if has_names else list(range(len(ours)))
