"""Steps with one thread for each value: epilogues, arithmetic and tables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflite_gpu_ops.arithmetic.epilogue import Epilogue
from tflite_gpu_ops.axes import Axis, broadcast_strides, merged_axes
from tflite_gpu_ops.meanings import Arithmetic, Lookup
from tflite_gpu_ops.operations import Copy, Elementwise, Problem
from tflite_gpu_ops.recipe import Input

from ..passes import Ending, Pass, PerSample, Recipe, Target, Tensor, ending_of, reading, threads, type_name

_ON_INTEGERS = "maximum", "minimum"
_ON_FLOATS = (
    *("abs", "ceil", "cos", "div", "elu", "exp", "floor", "leaky_relu", "log", "mul", "neg", "pow"),
    *("prelu", "round", "rsqrt", "sin", "sqrt", "square", "squared_difference", "sub", *_ON_INTEGERS),
)


def elementwise_recipe(op: Elementwise, problem: Problem, batch: int, target: Target) -> Recipe:
    channels = 1 if op.channel_axis is None else problem.output.shape[op.channel_axis]
    ending = ending_of(problem, op.epilogue, channels, min(256 ** problem.inputs[0].dtype.itemsize, 2**31))
    only = _pass(problem, ending, _broadcast(problem, -1, op.channel_axis))
    return Recipe("elementwise", "a thread for each value", [only])


def copy_recipe(op: Copy, problem: Problem, batch: int, target: Target) -> Recipe:
    axes = merged_axes([(2, problem.inputs[0].size), *zip(op.shape, op.strides, strict=True)])
    only = _pass(problem, ending_of(problem, op.epilogue), axes, start=op.offset)
    return Recipe("copy", "a thread for each value, with a strided read", [only])


def arithmetic_recipe(op: Arithmetic, problem: Problem, batch: int, target: Target) -> Recipe | None:
    dtype = problem.output.dtype
    if op.function not in (_ON_FLOATS if dtype.kind == "f" else _ON_INTEGERS):
        return None
    ending = _with_second(problem, ending_of(problem, Epilogue(dtype, clamp=op.clamp)), len(problem.inputs) > 1)
    only = _pass(problem, ending, _broadcast(problem, -1), {"function": f"of_{op.function}"}, alpha=op.alpha)
    return Recipe(op.function, "a thread for each value", [only])


def lookup_recipe(op: Lookup, problem: Problem, batch: int, target: Target) -> Recipe | None:
    table, has_second = problem.inputs[-1], len(problem.inputs) > 2
    if table.dtype.kind == "f":
        return None
    ending = _with_second(problem, ending_of(problem, Epilogue(table.dtype)), has_second)
    macros = {"table_type": type_name(table.dtype), "table_mask": table.size - 1}
    only = _pass(problem, ending, _broadcast(problem, int(has_second)), macros, Input(-1))
    return Recipe("lookup", f"a table of {table.size} values", [only])


def axis_table(axes: Sequence[Axis]) -> np.ndarray:
    """As `locate` reads it: a size and three strides."""
    return np.array([(*axis, 0, 0)[:4] for axis in axes], np.int32)


def _with_second(problem: Problem, ending: Ending, has_second: bool) -> Ending:
    """The second operand takes the residual's place."""
    if not has_second:
        return ending
    macros = ending.macros | {"has_second": True, "other_type": type_name(problem.inputs[1].dtype)}
    return replace(ending, macros=macros, arguments=(Input(1), *ending.arguments[1:]))


def _broadcast(problem: Problem, other: int, channel_axis: int | None = None) -> Sequence[Axis]:
    shape = problem.output.shape
    channel_strides = [0, *(int(axis == channel_axis) for axis in range(len(shape)))]
    strides = [broadcast_strides(problem.inputs[position], shape) for position in (0, other)]
    return merged_axes(zip((2, *shape), *strides, channel_strides, strict=True))


def _pass(
    problem: Problem,
    ending: Ending,
    axes: Sequence[Axis],
    macros: dict[str, Any] | None = None,
    table: Tensor = None,
    start: int = 0,
    alpha: float = 0.0,
) -> Pass:
    numbers = len(axes), PerSample(problem.output.size), start, float(alpha)
    return Pass(
        (*ending.sources, "elementwise"),
        reading(problem.inputs[0].dtype) | ending.macros | (macros or {}),
        (Input(0), table, *ending.arguments, axis_table(axes), *numbers),
        threads(problem.output.size),
    )
