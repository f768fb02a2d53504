"""A twin as a list of operations, whether it came from a file or from a module."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

Key = Hashable  # names one of the twin's tensors
Values = dict[Key, torch.Tensor]  # each leads with the samples
UNBOUNDED = -math.inf, math.inf


class AnotherNetworkError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the float twin is another network: {reason}")


class Weights(NamedTuple):
    """Of a convolution or a matrix product. A row of the matrix is a channel's filter, in the order HWI."""

    matrix: torch.Tensor
    bias: torch.Tensor
    channel_axis: int  # of the result, counted from its end
    bounds: tuple[float, float] = UNBOUNDED  # of its activation


@dataclass(frozen=True, eq=False)
class Node:
    kind: str  # TFLite's name for the operator, where it has one
    inputs: tuple[Key, ...]  # without the constants
    outputs: tuple[Key, ...]
    run: Callable[..., Sequence[torch.Tensor]]
    weights: Weights | None = None


class Twin:
    """`arrange` turns the file's inputs into the twin's, whose order and layout may differ."""

    def __init__(
        self,
        inputs: Sequence[Key],
        nodes: Sequence[Node],
        outputs: Sequence[Key],
        arrange: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]],
    ) -> None:
        self.inputs, self.outputs, self._arrange = inputs, outputs, arrange
        self.nodes: list[Node] = []
        needed = set(outputs)
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                self.nodes.append(node)
        self.nodes.reverse()
        self._last_readers = {key: node for node in self.nodes for key in node.inputs}

    def __call__(self, inputs: Sequence[torch.Tensor], wanted: Collection[Key] | None = None) -> Values:
        values = dict(zip(self.inputs, self._arrange(inputs), strict=True))
        for node in self.nodes:
            values.update(zip(node.outputs, node.run(*(values[key] for key in node.inputs)), strict=True))
            for key in node.inputs:
                if wanted is not None and key not in wanted and self._last_readers[key] is node:
                    del values[key]
        return values


def input_orders(shapes: Iterable[Sequence[int]]) -> list[list[tuple[int, ...]]]:
    """The orders of axes in which a twin may take these inputs: as they are, with channels first, or with them last."""
    plain = [tuple(range(len(shape))) for shape in shapes]
    moved = [[order if len(axes) == 4 else axes for axes in plain] for order in ((0, 3, 1, 2), (0, 2, 3, 1))]
    return [plain, *(orders for orders in moved if orders != plain)]


def permuted(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The order is of one sample's axes."""
    return x.permute(0, *(axis + 1 for axis in order))
