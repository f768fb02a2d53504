"""What a lowering sees: its operator's options and tensors, and the graph so far."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import ModelError
from ..ir.epilogue import Epilogue, dtype_range
from ..ir.graph import Node, Value
from ..ir.meanings import Meaning
from ..ir.operations import Copy, Elementwise, Formula, Operand, Operation, Shape, View, strides_of
from ..quantization.profiles import Feature, Profile
from .checks import BadValueError, affine, broadcast_shape, known, require
from .context import Context
from .file import Operator, Subgraph, Tensor
from .schema.model_generated import ActivationFunctionType

# LiteRT ignores a fused TANH or SIGN_BIT on the operators that clamp.
ACTIVATIONS = {
    ActivationFunctionType.RELU: (0.0, np.inf),
    ActivationFunctionType.RELU_N1_TO_1: (-1.0, 1.0),
    ActivationFunctionType.RELU6: (0.0, 6.0),
}
CURVED_ACTIVATIONS = ActivationFunctionType.TANH, ActivationFunctionType.SIGN_BIT


class Builder:
    operator: Operator
    options: defaultdict[str, Any]  # an absent table reads as zeros, as in LiteRT
    profile: Profile

    def __init__(self, context: Context, index: int) -> None:
        self.context, self.limits, self.index = context, context.limits, index
        self.subgraph: Subgraph = context.file.subgraphs[index]
        self.values: dict[int, Value] = {}

    @property
    def result(self) -> Tensor:
        return self.subgraph.tensors[self.operator.outputs[0]]

    @property
    def inputs(self) -> list[Value]:
        return [self.input(position) for position in range(len(self.operator.inputs))]

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] >= 0

    def tensor(self, position: int) -> Tensor:
        require(self.has(position), f"input {position} is missing")
        return self.subgraph.tensors[self.operator.inputs[position]]

    def input(self, position: int) -> Value:
        require(self.has(position), f"input {position} is missing")
        return self.value(self.operator.inputs[position])

    def constant(self, position: int) -> np.ndarray:
        return known(self.input(position))

    def integers(self, position: int) -> list[int]:
        require(self.input(position).dtype.kind in "iu", f"input {position} must hold integers")
        return self.constant(position).ravel().tolist()

    def value(self, index: int) -> Value:
        tensor = self.subgraph.tensors[index]
        if tensor.is_variable:
            return self.read_state(f"{self.index}_{index}", tensor)
        if index not in self.values:
            data = np.zeros(tensor.shape, tensor.dtype) if 0 in tensor.shape else tensor.data
            require(data is not None, f"tensor {tensor.name!r} is read before anything writes it")
            return self.context.once(tensor, lambda: Value(tensor.shape, tensor.dtype, data))
        return self.values[index]

    def read_state(self, name: str, tensor: Tensor) -> Value:
        context = self.context
        if name not in context.state:
            initial = context.initial_state.get(name)
            if initial is None:  # as LiteRT resets a variable tensor
                zero = tensor.quantization.zero_points[0] if tensor.quantization and tensor.type == "int8" else 0
                initial = np.broadcast_to(np.array(zero).astype(tensor.dtype), tensor.shape)
            if context.is_run or not context.file.changes_state:
                context.state[name] = literal(initial)
            else:
                context.state[name] = Value(context.state_shapes.get(name, initial.shape), initial.dtype)
                context.state_inputs[name] = context.state[name], initial
        require(context.state[name].dtype == tensor.dtype, f"{tensor.name!r} does not have its variable's type")
        return context.state[name]

    def write_variable(self, position: int, value: Value) -> None:
        require(self.tensor(position).is_variable, f"input {position} must be a variable")
        self.context.state[f"{self.index}_{self.operator.inputs[position]}"] = value

    def clamp(self) -> tuple[float, float]:
        """The range of the result under the fused activation. Even with none, a profile may keep floats finite."""
        self.profile.needs(Feature.CURVED_ACTIVATION, self.options["FusedActivationFunction"] in CURVED_ACTIVATIONS)
        low, high = ACTIVATIONS.get(self.options["FusedActivationFunction"], (-np.inf, np.inf))
        if self.result.dtype.kind == "f":
            largest = float(np.finfo(self.result.dtype).max) if self.profile.floats.keeps_finite else np.inf
            return max(low, -largest), min(high, largest)
        least, most = dtype_range(self.result.dtype)
        if np.isinf(low) or not self.result.is_quantized:
            return int(max(low, least)), int(min(high, most))
        result = affine(self.result)
        return self.profile.activation_bound(low, result), self.profile.activation_bound(high, result)

    def add(
        self, operation: Operation, inputs: Sequence[Value], shape: Sequence[int], dtype: DTypeLike | None = None
    ) -> Value:
        """A step, by default with the result's dtype. With constant inputs it is computed now."""
        output = self._checked(shape, self.result.dtype if dtype is None else np.dtype(dtype))
        node = Node(operation, tuple(inputs), output, (self.operator.name,))
        constants = [value.constant for value in inputs if value.constant is not None]
        if output.operand.size == 0:
            return literal(np.zeros(output.shape, output.dtype))
        if len(constants) < len(inputs):
            self.context.nodes.append(node)
            return output
        if node.problem is None:
            return literal(constants[0].reshape(output.shape))
        if not self.context.is_run:
            self.context.folded_bytes += output.operand.nbytes
            self.limits.check("total_bytes", self.context.folded_bytes, "the size of the constants computed at load")
        return literal(self.context.evaluate(node.problem, constants))

    def emit(self, operation: Operation, inputs: Sequence[Value], shape: Sequence[int]) -> None:
        self.define(self.add(operation, inputs, shape))

    def define(self, *values: Value) -> None:
        """The operator's results."""
        require(len(values) == len(self.operator.outputs), f"it must have {len(values)} output(s)")
        for index, value in zip(self.operator.outputs, values, strict=True):
            tensor = self.subgraph.tensors[index]
            require(index not in self.values, f"tensor {tensor.name!r} is written twice")
            require(value.dtype == tensor.dtype, f"tensor {tensor.name!r} must be {value.dtype}, not {tensor.type}")
            if tensor.bounds:
                value = self.add(Elementwise(Epilogue(value.dtype, clamp=tensor.bounds)), [value], value.shape, "f4")
            self.values[index] = value

    def formula(
        self,
        function: Callable,
        inputs: Sequence[Value],
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        meaning: Meaning | None = None,
    ) -> Value:
        """`function` takes and gives torch tensors of one sample. Its result is cast and broadcast."""
        return self.add(Formula(self.operator.name.lower(), function, meaning=meaning), inputs, shape, dtype)

    def formulas(
        self,
        function: Callable,
        inputs: Sequence[Value],
        results: Sequence[tuple[Shape, np.dtype]],
        is_foreign: bool = False,
        meaning: Meaning | None = None,
    ) -> list[Value]:
        """For several results. They pass through one tensor of bytes."""
        parts = tuple(self._checked(shape, dtype).operand for shape, dtype in results)
        starts = np.cumsum([0, *(part.nbytes for part in parts)]).tolist()
        joined = self.add(
            Formula(self.operator.name.lower(), function, parts, is_foreign, meaning), inputs, starts[-1:], np.uint8
        )
        return [self._part(joined, start, part) for start, part in zip(starts, parts, strict=False)]

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        require(math.prod(shape) == x.operand.size, f"the shape {list(x.shape)} cannot become {list(shape)}")
        if tuple(shape) == x.shape:
            return x
        return self.context.once((x, tuple(shape)), lambda: self.add(View(), [x], shape, x.dtype))

    def strided(
        self,
        x: Value,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int = 0,
        result_shape: Sequence[int] | None = None,
    ) -> Value:
        result_shape = shape if result_shape is None else result_shape
        axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
        sizes, steps = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
        if math.prod(shape) == x.operand.size and offset == 0 and steps == strides_of(sizes):
            return self.reshaped(x, result_shape)
        ends = [offset + sum(side((size - 1) * stride, 0) for size, stride in axes) for side in (min, max)]
        require(0 in shape or (ends[0] >= 0 and ends[1] < x.operand.size), "it reads outside its input")
        copy, key = Copy(sizes, steps, offset, Epilogue(x.dtype)), (x, sizes, steps, offset, tuple(result_shape))
        return self.context.once(key, lambda: self.add(copy, [x], result_shape, x.dtype))

    def permuted(self, x: Value, order: Sequence[int], shape: Shape | None = None) -> Value:
        """`x` is first viewed as `shape`."""
        shape = x.shape if shape is None else shape
        require(
            math.prod(shape) == x.operand.size and min(shape, default=0) >= 0,
            f"the shape {list(x.shape)} does not divide into {list(shape)}",
        )
        return self.strided(x, [shape[axis] for axis in order], [strides_of(shape)[axis] for axis in order])

    def broadcast(self, x: Value, shape: Shape) -> Value:
        require(broadcast_shape(x.shape, shape) == shape, f"{list(x.shape)} does not broadcast to {list(shape)}")
        strides = [stride * (size > 1) for size, stride in zip(x.shape, strides_of(x.shape), strict=True)]
        return self.strided(x, shape, [0] * (len(shape) - len(strides)) + strides)

    def fail_where(self, is_bad: Callable, x: Value, message: str, meaning: Meaning | None = None) -> None:
        """Makes a call raise if `is_bad` holds for any value of `x`. The operator must still be safe to run."""
        flag = self.formula(lambda x: is_bad(x).any(), [x], (1,), np.uint8, meaning)
        message = f"{self.operator.name}: {message}"
        if flag.constant is None:
            self.context.faults.append((flag, message))
        elif flag.constant.any():
            raise BadValueError(message) if self.context.is_run else ModelError(message)

    def _checked(self, shape: Sequence[int], dtype: np.dtype) -> Value:
        require(min(shape, default=0) >= 0, f"the result would have the shape {list(shape)}")
        self.limits.check_tensor("the result", tuple(shape), dtype.itemsize)
        return Value(tuple(shape), dtype)

    def _part(self, joined: Value, start: int, part: Operand) -> Value:
        raw = self.strided(joined, (part.nbytes,), (1,), start)
        if raw.constant is not None:
            return literal(raw.constant.view(part.dtype).reshape(part.shape))
        return self.add(View(), [raw], part.shape, part.dtype)


def literal(array: np.ndarray) -> Value:
    return Value(array.shape, array.dtype, array)
