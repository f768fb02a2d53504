"""A twin's tensors on a few samples, indexed by where they stand in its structure."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...convert.to_torch.expressions import clamped
from .graph import UNBOUNDED, Key, Node, Twin, Values, Weights, permuted

Frontier = frozenset[Node]  # the products that a tensor follows with no other product between
MOVES = "RESHAPE", "TRANSPOSE"
CLAMPS = "MAXIMUM", "MINIMUM", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"
SCALING = "ADD", "SUB", "MUL", "DIV"
EXACT = 1e-8  # a relative squared error that float32's rounding explains
_MOST_PERMUTED_AXES = 5
_HUGE = 2.0**100
_LARGE = 1024.0  # so that a bias does not swamp a factor


class Match(NamedTuple):
    """How one of the twin's tensors becomes one of the file's."""

    key: Key
    order: tuple[int, ...]
    shape: tuple[int, ...]
    bounds: tuple[float, float] = UNBOUNDED

    def __call__(self, values: Values) -> torch.Tensor:
        x = values[self.key]
        return clamped(permuted(x, self.order).reshape(len(x), *self.shape), *self.bounds)


class Folded(NamedTuple):
    """A product with some of the scalings that follow it, such as batch normalization, folded into its weights."""

    key: Key
    weights: Weights


class Counterparts:
    def __init__(self, twin: Twin, probe: Sequence[torch.Tensor]) -> None:
        self.values = twin(probe)
        self.frontiers: dict[Key, Frontier] = dict.fromkeys(twin.inputs, frozenset())
        self.readers: defaultdict[Key, list[Node]] = defaultdict(list)
        self.products: defaultdict[Frontier, list[Node]] = defaultdict(list)
        for node in twin.nodes:
            frontier = frozenset().union(*(self.frontiers[key] for key in node.inputs))
            if node.weights:
                self.products[frontier].append(node)
            self.frontiers.update(dict.fromkeys(node.outputs, frozenset([node]) if node.weights else frontier))
            for key in node.inputs:
                self.readers[key].append(node)
        self._alike = defaultdict(list)
        for key, x in self.values.items():
            self._alike[self.frontiers[key], x.numel()].append(key)

    def nearest(self, own: torch.Tensor, frontier: Frontier) -> tuple[float, Match | None]:
        """The tensor at this place in the structure that is most like `own`, and their distance."""
        return self.nearest_among(own, self._alike[frontier, own.numel()])

    def nearest_among(self, own: torch.Tensor, keys: Iterable[Key]) -> tuple[float, Match | None]:
        best: tuple[float, Match | None] = math.inf, None
        for key in (key for key in keys if self.values[key].numel() == own.numel()):
            for order in _orders(self.values[key].shape[1:], own.shape[1:]):
                match = Match(key, order, tuple(own.shape[1:]))
                if (error := distance(own, match(self.values))) < best[0] or best[1] is None:
                    best = error, match
                if error < EXACT:
                    return best
        return best

    def foldings(self, product: Node) -> Iterator[Folded]:
        """The product itself, and then with each further step that scales and shifts its channels."""
        assert product.weights is not None
        weights, key = product.weights, product.outputs[0]
        yield Folded(key, weights)
        raw = self.values[key]
        probes = torch.stack([torch.zeros_like(raw[0]), torch.full_like(raw[0], _LARGE)])
        while len(self.readers[key]) == 1 and weights.bounds == UNBOUNDED:
            (node,) = self.readers[key]
            key, axis = node.outputs[0], weights.channel_axis
            y = self.values[key]
            if node.kind not in (*SCALING, "RESHAPE") or len(node.inputs) > 1 or y.numel() != raw.numel():
                return
            (probes,) = node.run(probes)
            by_channel = probes.reshape(2, *raw.shape[1:]).movedim(axis, 1).reshape(2, len(weights.bias), -1)
            shift = by_channel[0, :, 0]
            factor = (by_channel[1, :, 0] - shift) / _LARGE
            if distance(raw.movedim(axis, -1) * factor + shift, y.reshape(raw.shape).movedim(axis, -1)) > EXACT:
                return
            if y.shape == raw.shape or axis == -1:
                matrix, bias = weights.matrix * factor[:, None], weights.bias * factor + shift
                yield Folded(key, weights._replace(matrix=matrix, bias=bias))

    def activation(self, key: Key, passes_pools: bool) -> tuple[float, float]:
        """The bounds of the clamps that alone read a tensor. A converter may move one in front of a max pool."""
        x = self.values[key][0]
        ends = torch.stack([torch.full_like(x, -_HUGE), torch.full_like(x, _HUGE)])
        kinds = *CLAMPS, *MOVES, *["MAX_POOL_2D"] * passes_pools
        while len(self.readers[key]) == 1 and (node := self.readers[key][0]).kind in kinds and len(node.inputs) == 1:
            key, (ends,) = node.outputs[0], node.run(ends)
        low, high = ends[0].min().item(), ends[1].max().item()
        return low if low > -_HUGE else -math.inf, high if high < _HUGE else math.inf

    def with_channels_last(self, folded: Folded, shape: Sequence[int]) -> Match:
        order = list(range(self.values[folded.key].dim() - 1))
        order.append(order.pop(folded.weights.channel_axis))
        return Match(folded.key, tuple(order), tuple(shape), folded.weights.bounds)


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The squared difference, as a share of the larger energy. Masks may hold infinities."""
    a, b = a.float().nan_to_num().double(), b.float().nan_to_num().double()
    return ((a - b).square().sum() / torch.maximum(a.square().sum(), b.square().sum())).nan_to_num().item()


def _orders(source: Sequence[int], target: Sequence[int]) -> list[tuple[int, ...]]:
    """The orders of axes in which a converter may have left a tensor. Axes of 1 come and go freely."""
    axes, sizes = [axis for axis, size in enumerate(source) if size > 1], [size for size in target if size > 1]
    orders = [tuple(axes), (*axes[1:], *axes[:1])]
    if len(axes) <= _MOST_PERMUTED_AXES:
        orders += [order for order in itertools.permutations(axes) if [source[axis] for axis in order] == sizes]
    ones = [axis for axis, size in enumerate(source) if size <= 1]
    return [(*ones, *order) for order in dict.fromkeys(orders)]
