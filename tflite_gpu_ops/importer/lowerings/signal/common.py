"""What the operators on sound share: their options, their state and their unsigned arithmetic."""

import math

import numpy as np

from ....errors import ModelError
from ....ir.expr import FLOAT32, INT32, Expr
from ....ir.graph import Value
from ....ir.indexing import Shape
from ...builder import Builder
from ...checks import require
from ...file import Tensor
from ..custom import flexible_options

UINT32_MAX = 2**32 - 1


def option(b: Builder, name: str, low: int = 0, high: int = 2**31 - 1) -> int:
    """The runtimes read each as an integer, even if it is stored as a float or a bool."""
    value = flexible_options(b).get(name)
    if not isinstance(value, int | float) or not low <= value <= high:
        raise ModelError(f"its {name} must be a number from {low} to {high}, not {value!r}")
    return int(value)


def vector(b: Builder, position: int) -> Value:
    x = b.input(position)
    require(len(x.shape) == 1 and x.operand.size, f"input {position} must be a vector, not {list(x.shape)}")
    return x


def rows_of(x: Value) -> tuple[int, int]:
    """The number of rows along the last axis, and their length."""
    require(x.shape and x.operand.size, f"it cannot take the shape {list(x.shape)}")
    return math.prod(x.shape[:-1]), x.shape[-1]


def recall(b: Builder, name: str, shape: Shape, dtype: np.dtype) -> Value:
    """A part of the operator's own state, which starts as zeros."""
    b.limits.check_tensor("its state", shape, dtype.itemsize)
    return b.read_state(_state_name(b, name), Tensor(name, shape, frozenset(), dtype.name, None, None))


def keep(b: Builder, name: str, value: Value) -> None:
    b.context.state[_state_name(b, name)] = value


def _state_name(b: Builder, name: str) -> str:
    return f"signal_{b.index}_{b.operator.outputs[0]}_{name}"


def bit_length(x: Expr) -> Expr:
    """Of a positive integer. It is a float's exponent, once no two set bits are neighbours and could round up."""
    return ((x & ~(x >> 1)).cast(FLOAT32).view(INT32) >> 23) - 126
