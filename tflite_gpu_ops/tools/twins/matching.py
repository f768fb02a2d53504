"""Finds each of a file's layers in its twin. Names play no part.

Products, the layers with weights, are paired by their sizes and by the products that lead to them. Between products,
and where the structure leaves a choice, values on a few samples decide.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from ...convert.layers import FloatLayer, FloatProduct, Layer
from .counterparts import CLAMPS, EXACT, MOVES, SCALING, Counterparts, Folded, Frontier, Match, distance
from .graph import UNBOUNDED, AnotherNetworkError, Node, Twin
from .of_file import weights_of
from .restoring import restored

Tensors = dict[int, torch.Tensor]
_CLOSE = 0.02  # a distance that the rounding of constants explains
_ROUNDED = 1e-4  # one that is usual for 8 bits
# Parts of the names of operators inside which a module may have products.
_HIDING_PRODUCTS = "COMPOSITE", "CONV", "FULLY_CONNECTED", "MATMUL", "WHILE", "custom"
_RELATED = 0.3  # the least cosine of two layers' filters


class Matching:
    """`matches` has the file's tensors that the twin has too, and `approximate` those of them that the file's own
    constants do not give. `restored` has the products that give the twin's results with the twin's weights.
    """

    def __init__(
        self,
        functions: Mapping[Layer, FloatLayer],
        inputs: Mapping[int, torch.Tensor],
        outputs: Sequence[int],
        twin: Twin,
    ) -> None:
        self.matches: dict[int, Match] = {}
        self.approximate: set[int] = set()
        self.restored: dict[Layer, FloatProduct] = {}
        self._twin = Counterparts(twin, list(inputs.values()))
        self._values = dict(inputs)
        self._frontiers: dict[int, Frontier] = dict.fromkeys(inputs, frozenset())
        self._waiting = {layer: each for layer, each in functions.items() if isinstance(each, FloatProduct)}
        self._pairs: dict[Layer, tuple[FloatProduct, Node, Folded]] = {}
        self._readers = defaultdict(list)
        for layer in functions:
            for index in layer.inputs:
                self._readers[index].append(layer)
        for index, x in inputs.items():
            self._take(index, self._twin.nearest_among(x, twin.inputs)[1], is_exact=True)
        related = []
        for layer, function in functions.items():
            results = function(*(self._values[index] for index in layer.inputs))
            self._values.update(zip(layer.outputs, results, strict=True))
            frontier = frozenset().union(*(self._frontiers[index] for index in layer.inputs))
            if isinstance(function, FloatProduct):
                related.append(self._match_product(layer, frontier))
            else:
                self._match_other(layer, frontier)
        if len(related) > 1 and sum(related) < len(related) / 3:
            count = len(related) - sum(related)
            raise AnotherNetworkError(f"it has the same layers, but other weights in {count} of {len(related)}")
        self._drop_false_matches(functions)
        self._match_outputs([index for index in outputs if index in self._values], twin)
        for layer, (product, node, folded) in self._pairs.items():
            x, y = self._values[layer.inputs[0]], self._values[layer.outputs[0]]
            if found := restored(product, folded.weights, x, self._twin.values[node.inputs[0]], y):
                self.restored[layer] = found

    def _take(self, index: int, match: Match | None, is_exact: bool = False) -> None:
        if match:
            self.matches[index] = match
        if match and not is_exact:
            self.approximate.add(index)
            self._values[index] = match(self._twin.values)

    def _match_other(self, layer: Layer, frontier: Frontier) -> None:
        """The pieces into which a converter cuts an operation have no counterpart."""
        has_rounded_constants = any(x.stored is not None and x.quantization for x in layer.tensors.values())
        keys = {self.matches[index].key if index in self.matches else None for index in layer.inputs}
        nodes = (node for key in keys for node in self._twin.readers[key] if {*node.inputs} == keys)
        kind = None if layer.operator.name in MOVES else layer.operator.name  # the layouts may differ
        namesakes = [key for node in nodes if node.kind == kind for key in node.outputs]
        for index in layer.outputs:
            self._frontiers[index] = frontier
            error, match = self._twin.nearest(self._values[index], frontier)
            if error > (_CLOSE if has_rounded_constants else EXACT):
                error, match = self._twin.nearest_among(self._values[index], namesakes)
            if not match and any(part in layer.operator.name for part in _HIDING_PRODUCTS):
                error, match = self._twin.nearest_among(self._values[index], self._twin.values)
                match = match if error < _CLOSE else None
                self._frontiers[index] = self._twin.frontiers[match.key] if match else frontier
            self._take(index, match, error <= EXACT)

    def _match_product(self, layer: Layer, frontier: Frontier) -> bool:
        """Gives whether the two have related weights."""
        function, (index,) = self._waiting.pop(layer), layer.outputs
        own, matrix = self._values[index], weights_of(function).matrix
        options = {
            node: self._folded(layer, function, node)
            for node in self._twin.products[frontier]
            if node.weights and node.weights.matrix.shape == matrix.shape
            if self._twin.values[node.outputs[0]].numel() == own.numel()
        }
        if not options:
            shape = list(function.weights.shape)
            raise AnotherNetworkError(
                f"it has nothing in the place of operator {layer.position}, a {layer.operator.name} with weights of "
                f"the shape {shape} and a result of {list(layer.result.shape)}"
            )
        node = min(options, key=lambda node: options[node][0])
        if options[node][0] > _CLOSE and len(options) > 1:
            node = max(options, key=lambda node: self._claim(matrix, options[node][1].weights.matrix))
        self._twin.products[frontier].remove(node)
        self._frontiers[index] = frozenset([node])
        error, folded = options[node]
        bounds = folded.weights.bounds
        if bounds == UNBOUNDED and self._next_step(layer) not in CLAMPS:  # else the file has that as an operator too
            bounds = self._twin.activation(folded.key, passes_pools=function.bounds != UNBOUNDED)
        folded = Folded(folded.key, folded.weights._replace(bounds=bounds))
        match = self._twin.with_channels_last(folded, layer.result.shape)
        if error > _CLOSE:  # the converter may have folded a scaling that stands behind a transpose
            other_error, other = self._twin.nearest(own, self._frontiers[index])
            if other and other_error < min(_CLOSE, error / 16):
                error, match = other_error, other._replace(bounds=bounds)
        self._take(index, match)
        self._pairs[layer] = function, node, folded
        return error < _RELATED or _cosine(matrix, folded.weights.matrix) > _RELATED

    def _folded(self, layer: Layer, function: FloatProduct, node: Node) -> tuple[float, Folded]:
        """A converter folds all the scalings that the file does not have as operators, unless the values say not."""
        own, options = self._values[layer.outputs[0]], []
        for folded in self._twin.foldings(node):
            match = self._twin.with_channels_last(folded, own.shape[1:])._replace(bounds=function.bounds)
            options.append((distance(own, match(self._twin.values)), folded))
        likely = options[0 if self._next_step(layer) in SCALING else -1]
        best = min(options, key=lambda pair: pair[0])
        return best if best[0] < min(likely[0] / 4, _RELATED) else likely

    def _next_step(self, layer: Layer) -> str | None:
        """The operator that alone reads a layer's result, past any that only move it, if it has no other input."""
        readers = self._readers[layer.outputs[0]]
        if len(readers) != 1 or len(readers[0].inputs) != 1:
            return None
        return self._next_step(readers[0]) if readers[0].operator.name in MOVES else readers[0].operator.name

    def _claim(self, ours: torch.Tensor, theirs: torch.Tensor) -> float:
        """A spoiled layer is like none of the candidates, so it gets the one that no later layer is like."""
        rivals = (weights_of(function).matrix for function in self._waiting.values())
        return _cosine(ours, theirs) - max((_cosine(x, theirs) for x in rivals if x.shape == ours.shape), default=0)

    def _drop_false_matches(self, functions: Mapping[Layer, FloatLayer]) -> None:
        """A spoiled result makes the next matches worse. One that makes them better is something that the twin never
        computes, since the converter moved a factor or a shift from one layer to another.
        """
        for layer, function in functions.items():
            if self.approximate.isdisjoint(layer.outputs):
                continue
            own = dict(zip(layer.outputs, function(*(self._values[index] for index in layer.inputs)), strict=True))
            if all(distance(y, self._values[index]) < _ROUNDED for index, y in own.items()):
                continue
            error, between = self._continued(own, functions)
            if error < self._continued({index: self._values[index] for index in own}, functions)[0] / 4:
                self._values |= between
                self.approximate -= own.keys()
                self.matches = {index: match for index, match in self.matches.items() if index not in own}

    def _continued(self, start: Tensors, functions: Mapping[Layer, FloatLayer]) -> tuple[float, Tensors]:
        """The distances of the next matches that follow from these values, and the tensors on the way to them."""
        error, values = 0.0, dict(start)
        for layer, function in functions.items():
            if not values.keys().isdisjoint(layer.inputs):
                results = function(*(values.get(index, self._values[index]) for index in layer.inputs))
                for index, y in zip(layer.outputs, results, strict=True):
                    if index in self.matches:
                        error += distance(y, self._values[index])
                    else:
                        values[index] = y
        return error, values

    def _match_outputs(self, outputs: Sequence[int], twin: Twin) -> None:
        """Either side may go on where the other ends, as with a softmax. Otherwise their outputs correspond."""
        known = {match.key for match in self.matches.values()}
        for index in outputs:
            own, frontier = self._values[index], self._frontiers[index]
            theirs = [key for key in twin.outputs if key not in known and self._twin.frontiers[key] == frontier]
            if index not in self.matches and not any(map(self._is_in_file, theirs)):
                self._take(index, self._twin.nearest_among(own, theirs)[1])
        ends = frozenset().union(*(self._twin.frontiers[key] for key in twin.outputs))
        spare = [node for nodes in self._twin.products.values() for node in nodes]
        if spare and ends.isdisjoint(frozenset().union(*(self._frontiers[index] for index in outputs))):
            raise AnotherNetworkError(f"it has {len(spare)} more layer(s) with weights than the model")

    def _is_in_file(self, key: object) -> bool:
        alike = (x for index, x in self._values.items() if self._frontiers[index] == self._twin.frontiers[key])
        return any(self._twin.nearest_among(x, [key])[0] < EXACT for x in alike)


def _cosine(a: torch.Tensor, b: torch.Tensor) -> float:
    """Over the channels that have weights on both sides, or on the twin's."""
    a, b = (x / x.abs().amax(1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny) for x in (a, b))
    return (torch.cosine_similarity(a, b).sum() / b.any(1).sum().clamp(min=1)).item()
