"""The table of lowerings, and the walk that turns a subgraph into a graph for given input shapes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tflite import ActivationFunctionType

from ..arithmetic.epilogue import dtype_range
from ..arithmetic.profiles import Affine, Profile
from ..errors import ModelError
from ..graph.graph import Graph, Node, Value
from ..limits import Limits
from ..operations import Operation, Problem, Shape
from .file import ModelFile, Operator, Quantization, Subgraph, Tensor
from .reader import PLAIN_TYPES

# Computes a step on constants. The caller supplies it, so that the importer needs no back end.
Evaluate = Callable[[Problem, Sequence[np.ndarray]], np.ndarray]

# LiteRT ignores a fused TANH or SIGN_BIT on these operators.
_ACTIVATIONS = {
    ActivationFunctionType.RELU: (0.0, np.inf),
    ActivationFunctionType.RELU_N1_TO_1: (-1.0, 1.0),
    ActivationFunctionType.RELU6: (0.0, 6.0),
}


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    tensors: dict[int, Value]  # the inputs and every operator's result, by index in the file


class Builder:
    """What a lowering sees: its operator's options and tensors, and the graph so far."""

    operator: Operator
    options: defaultdict[str, Any]  # an absent table reads as zeros, as in LiteRT

    def __init__(self, subgraph: Subgraph, profile: Profile, limits: Limits, evaluate: Evaluate) -> None:
        self.subgraph, self.profile, self.limits, self.evaluate = subgraph, profile, limits, evaluate
        self.values: dict[int, Value] = {}
        self.nodes: list[Node] = []

    @property
    def result(self) -> Tensor:
        return self.subgraph.tensors[self.operator.outputs[0]]

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] >= 0

    def tensor(self, position: int) -> Tensor:
        return self.subgraph.tensors[self.operator.inputs[position]]

    def input(self, position: int) -> Value:
        return self.value(self.operator.inputs[position])

    def constant(self, position: int, role: str) -> np.ndarray:
        constant = self.input(position).constant
        if constant is None:
            raise ModelError(f"{role} computed at run time is not supported")
        return constant

    def value(self, index: int) -> Value:
        if index in self.values:
            return self.values[index]
        tensor = self.subgraph.tensors[index]
        require(tensor.type in PLAIN_TYPES, f"tensor {tensor.name!r} is {tensor.type}, which is not supported")
        data = np.zeros(tensor.shape, tensor.dtype) if 0 in tensor.shape else tensor.data
        require(data is not None, f"tensor {tensor.name!r} is read before anything writes it")
        return Value(tensor.shape, tensor.dtype, data)

    def clamp(self) -> tuple[float, float]:
        """The range of the result under the fused activation. Even with none, LiteRT keeps floats finite."""
        low, high = _ACTIVATIONS.get(self.options["FusedActivationFunction"], (-np.inf, np.inf))
        if self.result.dtype.kind == "f":
            largest = float(np.finfo(self.result.dtype).max)
            return max(low, -largest), min(high, largest)
        if np.isinf(low):
            return dtype_range(self.result.dtype)
        result = affine(self.result)
        return self.profile.activation_bound(low, result), self.profile.activation_bound(high, result)

    def emit(self, operation: Operation, inputs: Sequence[Value], shape: Shape) -> None:
        """Define the operator's result. With constant inputs it is computed now."""
        index, dtype = self.operator.outputs[0], self.result.dtype
        require(index not in self.values, f"tensor {self.result.name!r} is written twice")
        self.limits.check_tensor("the result", shape, dtype.itemsize)
        node = Node(operation, tuple(inputs), Value(shape, dtype), (self.operator.name,))
        constants = [value.constant for value in inputs if value.constant is not None]
        if len(constants) < len(inputs):
            self.nodes.append(node)
            self.values[index] = node.output
        else:
            data = self.evaluate(node.problem, constants) if node.problem else np.resize(constants[0], shape)
            self.values[index] = Value(shape, dtype, data.astype(dtype, copy=False))


def quantization(tensor: Tensor, allow_zero_scale: bool = False) -> Quantization:
    if tensor.quantization is None:
        raise ModelError(f"tensor {tensor.name!r} is {tensor.type} but has no scale")
    scales, zero_points = tensor.quantization.scales, tensor.quantization.zero_points
    usable = np.isfinite(scales) & (scales >= 0 if allow_zero_scale else scales > 0)
    require(usable.all(), f"tensor {tensor.name!r} has the scale {scales[usable.argmin()]}")
    low, high = dtype_range(tensor.dtype)
    require(low <= zero_points.min() <= zero_points.max() <= high, f"{tensor.name!r} has a zero point out of range")
    return tensor.quantization


def affine(tensor: Tensor, allow_zero_scale: bool = False) -> Affine:
    parameters = quantization(tensor, allow_zero_scale)
    require(parameters.scales.size == 1, f"tensor {tensor.name!r} must have one scale, not one for each channel")
    return Affine(float(parameters.scales[0]), int(parameters.zero_points[0]), tensor.dtype)


@dataclass(frozen=True)
class Lowering:
    function: Callable[[Builder], None]
    options_type: str
    types: frozenset[tuple[str, ...]]  # those of the leading inputs, then that of the result

    def refuses(self, operator: Operator, subgraph: Subgraph) -> str | None:
        """The operator with its types, if they are not among those served."""
        count = len(next(iter(self.types))) - 1
        indices = (*operator.inputs[:count], *operator.outputs[:1])
        require(len(indices) > count and min(indices) >= 0, f"the file is damaged: a {operator.name} lacks a tensor")
        types = tuple(subgraph.tensors[index].type for index in indices)
        return None if types in self.types else f"{operator.name} ({', '.join(types[:-1])} -> {types[-1]})"


LOWERINGS: dict[str, Lowering] = {}


def lowers(name: str, options_type: str, types: Sequence[tuple[str, ...]]) -> Callable[[Callable], Callable]:
    def register(function: Callable[[Builder], None]) -> Callable[[Builder], None]:
        LOWERINGS[name] = Lowering(function, options_type, frozenset(types))
        return function

    return register


def check_supported(file: ModelFile) -> None:
    refusals = {
        LOWERINGS[operator.name].refuses(operator, subgraph) if operator.name in LOWERINGS else operator.name
        for subgraph in file.subgraphs
        for operator in subgraph.operators
    }
    unsupported = sorted(filter(None, refusals))
    require(not unsupported, f"unsupported operators: {', '.join(unsupported)}")


def lower(subgraph: Subgraph, shapes: Sequence[Shape], profile: Profile, limits: Limits, evaluate: Evaluate) -> Lowered:
    """Shapes are inferred from `shapes`, those of the inputs, as LiteRT does. The declared ones may be stale."""
    builder = Builder(subgraph, profile, limits, evaluate)
    for index, shape in zip(subgraph.inputs, shapes, strict=True):
        tensor = subgraph.tensors[index]
        require(tensor.type in PLAIN_TYPES, f"input {tensor.name!r} is {tensor.type}, which is not supported")
        limits.check_tensor(f"input {tensor.name!r}", shape, tensor.dtype.itemsize)
        builder.values[index] = Value(shape, tensor.dtype)
    for position, operator in enumerate(subgraph.operators):
        lowering = LOWERINGS[operator.name]
        builder.operator = operator
        builder.options = defaultdict(int, operator.options if operator.options_type == lowering.options_type else {})
        try:
            lowering.function(builder)
        except ModelError as error:
            raise ModelError(f"operator {position} ({operator.name}): {error}") from None
    inputs, outputs = (tuple(map(builder.value, indices)) for indices in (subgraph.inputs, subgraph.outputs))
    return Lowered(Graph(inputs, tuple(builder.nodes), outputs), builder.values)
