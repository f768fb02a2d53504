"""What a lowering sees: its operator's options and tensors, and the graph so far."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import ModelError
from ..ir.epilogue import Epilogue
from ..ir.expansion import elementwise
from ..ir.expr import Expr, dtype_range, ordered
from ..ir.graph import Node, Value
from ..ir.indexing import (
    Shape,
    flat,
    indices,
    load,
    load_all,
    look_up,
    offset_in,
    size_of,
    store,
    strides_of,
    without_divisions,
)
from ..ir.operations import Copy, Extern, Fused, Operation, View
from ..ir.packed import PackedArray
from ..ir.regions import renamed, sources_of
from ..quantization.profiles import Caveat, Feature, Profile
from .checks import BadValueError, affine, broadcast_shape, known, require
from .context import Context, Fault, stored_value
from .file import Operator, Subgraph, Tensor
from .packed_values import PackedValue
from .schema.model_generated import ActivationFunctionType

# LiteRT ignores a fused TANH or SIGN_BIT on the operators that clamp.
ACTIVATIONS = {
    ActivationFunctionType.RELU: (0.0, np.inf),
    ActivationFunctionType.RELU_N1_TO_1: (-1.0, 1.0),
    ActivationFunctionType.RELU6: (0.0, 6.0),
}
CURVED_ACTIVATIONS = ActivationFunctionType.TANH, ActivationFunctionType.SIGN_BIT
_LARGE_TABLE_BYTES = 2**24

Result = tuple[Sequence[int], DTypeLike]


class Builder:
    operator: Operator
    options: defaultdict[str, Any]  # an absent table reads as zeros, as in LiteRT
    profile: Profile
    merged: list[Value]  # see Visit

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

    def load(self, position: int) -> Expr:
        """An input's value at each place. Its axes are the last of the expression, so that inputs broadcast."""
        return loaded(self.input(position))

    def constant(self, position: int) -> np.ndarray:
        return known(self.input(position))

    def integers(self, position: int) -> list[int]:
        require(self.input(position).dtype.kind in "iu", f"input {position} must hold integers")
        return self.constant(position).ravel().tolist()

    def value(self, index: int) -> Value:
        tensor = self.subgraph.tensors[index]
        if tensor.is_variable:
            return self.read_state(f"{self.index}_{index}", tensor)
        if index in self.values:
            return self.values[index]
        if 0 in tensor.shape:
            return self.context.once(tensor, lambda: literal(np.zeros(tensor.shape, tensor.dtype)))
        require(tensor.stored is not None, f"tensor {tensor.name!r} is read before anything writes it")
        return self.context.once(tensor, lambda: stored_value(tensor, self.context.unpacker))

    def packed(self, array: PackedArray) -> Value:
        return PackedValue(array, self.context.unpacker)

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
                context.take_state(name, initial)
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

    def note(self, caveat: Caveat | None) -> None:
        if caveat:
            self.context.caveats[self.operator.name] = caveat

    def add(
        self, operation: Operation, inputs: Sequence[Value], shape: Sequence[int], dtype: DTypeLike | None = None
    ) -> Value:
        """A step, by default with the result's dtype. With constant inputs it is computed now."""
        return self.add_all(operation, inputs, [(shape, self.result.dtype if dtype is None else dtype)])[0]

    def add_all(self, operation: Operation, inputs: Sequence[Value], results: Sequence[Result]) -> list[Value]:
        outputs = tuple(self._checked(shape, np.dtype(dtype)) for shape, dtype in results)
        node = Node(operation, tuple(inputs), outputs, (self.operator.name,))
        constants = [value.constant for value in inputs if value.constant is not None]
        values = [y if y.operand.size else literal(np.zeros(y.shape, y.dtype)) for y in outputs]
        if not any(y.operand.size for y in outputs):
            return values
        if len(constants) < len(inputs):
            self.context.nodes.append(node)
            if isinstance(operation, View | Copy) and inputs[0] in self.context.index_limits:
                self.context.index_limits[node.output] = self.context.index_limits[inputs[0]]
            return values
        if node.problem is None:
            return [literal(constants[0].reshape(node.output.shape))]
        if not self.context.is_run:
            self.context.folded_bytes += sum(y.operand.nbytes for y in outputs)
            self.limits.check("total_bytes", self.context.folded_bytes, "the size of the constants computed at load")
        return list(map(literal, self.context.evaluate(node.problem, constants)))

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
                value = self.elementwise(Epilogue(value.dtype, clamp=tensor.bounds), [value])
            self.values[index] = value

    def compute(self, value: Expr, shape: Sequence[int]) -> None:
        """The operator's one result."""
        self.define(self.fused(value, shape))

    def fused(self, value: Expr, shape: Sequence[int], dtype: DTypeLike | None = None) -> Value:
        """The expression as a tensor, by default of the result's dtype. Its axes are in order, but may be reshaped."""
        return self.fused_all([value], [(shape, self.result.dtype if dtype is None else dtype)])[0]

    def fused_all(self, values: Sequence[Expr], results: Sequence[Result]) -> list[Value]:
        stores = []
        for position, (value, (shape, dtype)) in enumerate(zip(values, results, strict=True)):
            is_whole = size_of(value.free) == math.prod(shape)
            place = flat(ordered(value.free)) if is_whole else offset_in(shape, indices(shape))
            stores.append(store(position, place, value.cast(dtype)))
        inputs = sorted(sources_of(stores), key=self._rank)
        positioned = renamed(without_divisions(stores), {x: position for position, x in enumerate(inputs)})
        return self.add_all(Fused(self.operator.name.lower(), positioned), inputs, results)

    def elementwise(self, epilogue: Epilogue, inputs: Sequence[Value], channel_axis: int | None = None) -> Value:
        """Stages that a library kernel can also take into its epilogue. A second input is the residual."""
        shape, operands = broadcast_shape(*(x.shape for x in inputs)), tuple(x.operand for x in inputs)
        operation = elementwise(self.operator.name.lower(), epilogue, operands, shape, channel_axis)
        return self.add(operation, inputs, shape, epilogue.dtype if epilogue.table is None else epilogue.table.dtype)

    def looked_up(self, x: Value, table: np.ndarray) -> Value:
        """The table is indexed by the bits of an 8-bit or 16-bit value."""
        if x.dtype.itemsize == table.itemsize == 1:
            return self.elementwise(Epilogue(x.dtype, table=table), [x])
        return self.fused(look_up(table, loaded(x)), x.shape, table.dtype)

    def extern(
        self, function: Callable, inputs: Sequence[Value], shape: Sequence[int], dtype: DTypeLike | None = None
    ) -> Value:
        """`function` takes and gives torch tensors of one sample. Its result is cast and broadcast."""
        operation = Extern(self.operator.name.lower(), lambda *tensors: [function(*tensors)])
        return self.add(operation, inputs, shape, dtype)

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        require(math.prod(shape) == x.operand.size, f"the shape {list(x.shape)} cannot become {list(shape)}")
        if tuple(shape) == x.shape:
            return x
        return self.context.once((x, tuple(shape)), lambda: self._viewed(x, tuple(shape)))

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
        copy, key = Copy(sizes, steps, offset), (x, sizes, steps, offset, tuple(result_shape))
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

    def fail_where(self, is_bad: Expr, message: str) -> None:
        """Makes a call raise if `is_bad` holds anywhere. The operator must still be safe to run."""
        if not all(x.operand.size for x in sources_of([is_bad])):
            return
        flag = self.fused(is_bad.amax(*(axis.value.label[0] for axis in is_bad.free)), (1,), np.uint8)
        message = f"{self.operator.name}: {message}"
        if flag.constant is None:
            self.context.faults.append(Fault(flag, message))
        elif flag.constant.any():
            raise BadValueError(message) if self.context.is_run else ModelError(message)

    def _rank(self, x: Value) -> int:
        """A step's inputs keep the operator's order, by which `to_torch` numbers a module's constants."""
        for rank, index in enumerate(self.operator.inputs):
            data = self.subgraph.tensors[index].stored
            if x is self.values.get(index) or (data is not None and x.constant is data):
                return rank
        return len(self.operator.inputs)

    def _viewed(self, x: Value, shape: Shape) -> Value:
        """A view of a constant makes no bytes, so its size is not limited."""
        if not (x.operand.shared and x.operand.size and min(shape, default=0) >= 0):
            return self.add(View(), [x], shape, x.dtype)
        self.limits.check("rank", len(shape), "the rank of the result")
        if isinstance(x, PackedValue):
            return self.packed(replace(x.packed, shape=shape))
        return literal(known(x).reshape(shape))

    def _checked(self, shape: Sequence[int], dtype: np.dtype) -> Value:
        require(min(shape, default=0) >= 0, f"the result would have the shape {list(shape)}")
        self.limits.check_tensor("the result", tuple(shape), dtype.itemsize)
        return Value(tuple(shape), dtype)


def literal(array: np.ndarray) -> Value:
    return Value(array.shape, array.dtype, array)


def loaded(x: Value, shape: Sequence[int] | None = None) -> Expr:
    """All of `x`, perhaps viewed in another shape."""
    return load_all(x, x.dtype, x.shape if shape is None else shape)


def loaded_at(x: Value, place: Expr) -> Expr:
    """Packed integers stay packed, and so does a large table of float16."""
    if isinstance(x, PackedValue) and (x.packed.codes.dtype.kind != "f" or x.operand.nbytes > _LARGE_TABLE_BYTES):
        return x.packed.at(place, lambda array, at: loaded_at(literal(array), at))
    return load(x, x.dtype, x.operand.size, place)
