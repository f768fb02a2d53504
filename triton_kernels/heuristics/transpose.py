"""Transposes the NCHW images and weights that a convolution's kernels do not take as they lie."""

import math
from dataclasses import replace

from tflite_gpu_ops.backends.spec import (
    Argument,
    Call,
    Input,
    KernelSpec,
    LaunchSpec,
    Scratch,
    ceil_div,
    mapped,
    power_of_two,
)
from tflite_gpu_ops.ir.indexing import Shape
from tflite_gpu_ops.ir.operations import DynamicConvolution, Layouts, Problem

_CELLS = 4096


def with_transposes(spec: KernelSpec, op: DynamicConvolution, problem: Problem, layouts: Layouts) -> KernelSpec:
    """The kernels of `spec` get channels-last scratch in the place of the images that `layouts` has in NCHW."""
    window = op.window
    scratches: dict[Input | Call, Scratch] = {}
    before, after = [], []
    if layouts.input_is_nchw:
        x = scratches[Input(0)] = Scratch(problem.inputs[0].size, problem.inputs[0].dtype)
        before.append(transpose_launch(window.input_shape, Input(0), x, to_nchw=False))
    if layouts.output_is_nchw:
        y = scratches[Call.OUTPUT] = Scratch(problem.output.size, problem.output.dtype)
        after.append(transpose_launch(window.output_shape, y, Call.OUTPUT, to_nchw=True))
    if layouts.output_is_nchw and op.epilogue.residual:
        residual = scratches[Input(-1)] = Scratch(problem.output.size, problem.inputs[-1].dtype)
        before.append(transpose_launch(window.output_shape, Input(-1), residual, to_nchw=False))
    if not scratches:
        return spec

    def redirected(argument: Argument) -> Argument:
        return scratches.get(argument, argument) if isinstance(argument, Input | Call) else argument

    launches = [replace(each, arguments=mapped(redirected, each.arguments)) for each in spec.launches]
    return KernelSpec(spec.name, f"{spec.why}, on transposed images", [*before, *launches, *after])


def transpose_launch(shape: Shape, x: Argument, y: Argument, to_nchw: bool) -> LaunchSpec:
    """`shape` is that of a channels-last sample."""
    places, channels = math.prod(shape[:3]), shape[3]
    columns = min(power_of_two(channels), 64)
    rows = min(_CELLS // columns, 512)
    chunks = ceil_div(channels, columns)
    constants = {"places": places, "channels": channels, "to_nchw": to_nchw}
    constants |= {"block_rows": rows, "block_columns": columns, "chunks": chunks}
    return LaunchSpec(
        "transpose", (x, y, Call.SAMPLES), constants, lambda samples: ceil_div(samples * places, rows) * chunks
    )
