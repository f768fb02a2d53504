"""Element-wise functions, casts and tables."""

import math

from tflite_gpu_ops.backends.spec import Call, Input, KernelSpec, LaunchSpec, Target, ceil_div
from tflite_gpu_ops.ir.meanings import Arithmetic, Cast, Lookup
from tflite_gpu_ops.ir.operations import Problem

from .elementwise import broadcast_axes

_ON_INTEGERS = "add", "floor_div", "maximum", "minimum", "mul", "sub"
_ON_FLOATS = "abs", "div", "leaky_relu", "mul", "neg", "prelu", "rsqrt", "sqrt", "square", "squared_difference", "sub"
_BLOCK = 1024


def arithmetic_recipe(op: Arithmetic, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    is_served = op.function in (
        (*_ON_FLOATS, "maximum", "minimum") if problem.output.dtype.kind == "f" else _ON_INTEGERS
    )
    return _recipe(op, problem, len(problem.inputs)) if is_served else None


def cast_recipe(op: Cast, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    """Floats that become integers are left out, because what NaN becomes depends on the profile."""
    cuts = problem.inputs[0].dtype.kind == "f" and problem.output.dtype.kind != "f"
    return None if cuts else _recipe(Arithmetic("cast"), problem, 1)


def lookup_recipe(op: Lookup, problem: Problem, batch: int, target: Target) -> KernelSpec:
    return _recipe(Arithmetic("lookup"), problem, len(problem.inputs) - 1, Input(-1))


def _recipe(op: Arithmetic, problem: Problem, operands: int, table: Input | None = None) -> KernelSpec:
    shape, outputs = problem.output.shape, problem.output.size
    constants = {
        "function": op.function,
        "alpha": float(op.alpha),
        "approximates": op.approximates,
        "bounds": op.clamp or (-math.inf, math.inf),
        "x_axes": broadcast_axes(problem.inputs[0], shape),
        "other_axes": broadcast_axes(problem.inputs[operands - 1], shape),
        "table_mask": problem.inputs[-1].size - 1 if table else 0,
        "outputs": outputs,
        "block": _BLOCK,
    }
    arguments = Input(0), Input(1) if operands > 1 else None, Call.OUTPUT, table, Call.SAMPLES
    only = LaunchSpec("arithmetic", arguments, constants, lambda samples: ceil_div(samples * outputs, _BLOCK))
    return KernelSpec(op.function, "one pass over the result", [only])
