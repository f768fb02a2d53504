"""Steps with one thread for each value: epilogues, arithmetic and tables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflite_gpu_ops.backends.spec import Input
from tflite_gpu_ops.ir.epilogue import Epilogue
from tflite_gpu_ops.ir.indexing import Axis, broadcast_strides, merged_axes
from tflite_gpu_ops.ir.meanings import Arithmetic, Lookup
from tflite_gpu_ops.ir.operations import Copy, Elementwise, Problem

from ..spec import (
    ClKernelSpec,
    ClLaunchSpec,
    ClTarget,
    EpilogueCode,
    PerSample,
    Tensor,
    epilogue_code,
    reading,
    threads,
    type_name,
)

_ON_INTEGERS = "maximum", "minimum"
_ON_FLOATS = (
    *("abs", "ceil", "cos", "div", "elu", "exp", "floor", "leaky_relu", "log", "mul", "neg", "pow"),
    *("prelu", "round", "rsqrt", "sin", "sqrt", "square", "squared_difference", "sub", *_ON_INTEGERS),
)


def elementwise_recipe(op: Elementwise, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec:
    channels = 1 if op.channel_axis is None else problem.output.shape[op.channel_axis]
    code = epilogue_code(problem, op.epilogue, channels, min(256 ** problem.inputs[0].dtype.itemsize, 2**31))
    only = _pass(problem, code, _broadcast(problem, -1, op.channel_axis))
    return ClKernelSpec("elementwise", "a thread for each value", [only])


def copy_recipe(op: Copy, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec:
    axes = merged_axes([(2, problem.inputs[0].size), *zip(op.shape, op.strides, strict=True)])
    only = _pass(problem, epilogue_code(problem, op.epilogue), axes, start=op.offset)
    return ClKernelSpec("copy", "a thread for each value, with a strided read", [only])


def arithmetic_recipe(op: Arithmetic, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec | None:
    dtype = problem.output.dtype
    if op.function not in (_ON_FLOATS if dtype.kind == "f" else _ON_INTEGERS):
        return None
    code = _with_second(problem, epilogue_code(problem, Epilogue(dtype, clamp=op.clamp)), len(problem.inputs) > 1)
    function = f"near_{op.function}" if op.approximates else f"of_{op.function}"
    only = _pass(problem, code, _broadcast(problem, -1), {"function": function}, alpha=op.alpha)
    return ClKernelSpec(op.function, "a thread for each value", [only])


def lookup_recipe(op: Lookup, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec | None:
    table, has_second = problem.inputs[-1], len(problem.inputs) > 2
    if table.dtype.kind == "f":
        return None
    code = _with_second(problem, epilogue_code(problem, Epilogue(table.dtype)), has_second)
    macros = {"table_type": type_name(table.dtype), "table_mask": table.size - 1}
    only = _pass(problem, code, _broadcast(problem, int(has_second)), macros, Input(-1))
    return ClKernelSpec("lookup", f"a table of {table.size} values", [only])


def axis_table(axes: Sequence[Axis]) -> np.ndarray:
    """As `locate` reads it: a size and three strides."""
    return np.array([(*axis, 0, 0)[:4] for axis in axes], np.int32)


def _with_second(problem: Problem, code: EpilogueCode, has_second: bool) -> EpilogueCode:
    """The second operand takes the residual's place."""
    if not has_second:
        return code
    macros = code.macros | {"has_second": True, "other_type": type_name(problem.inputs[1].dtype)}
    return replace(code, macros=macros, arguments=(Input(1), *code.arguments[1:]))


def _broadcast(problem: Problem, other: int, channel_axis: int | None = None) -> Sequence[Axis]:
    shape = problem.output.shape
    channel_strides = [0, *(int(axis == channel_axis) for axis in range(len(shape)))]
    strides = [broadcast_strides(problem.inputs[position], shape) for position in (0, other)]
    return merged_axes(zip((2, *shape), *strides, channel_strides, strict=True))


def _pass(
    problem: Problem,
    code: EpilogueCode,
    axes: Sequence[Axis],
    macros: dict[str, Any] | None = None,
    table: Tensor = None,
    start: int = 0,
    alpha: float = 0.0,
) -> ClLaunchSpec:
    numbers = len(axes), PerSample(problem.output.size), start, float(alpha)
    return ClLaunchSpec(
        (*code.sources, "elementwise"),
        reading(problem.inputs[0].dtype) | code.macros | (macros or {}),
        (Input(0), table, *code.arguments, axis_table(axes), *numbers),
        threads(problem.output.size),
    )
