"""Element-wise steps and strided copies, which end in an epilogue."""

import math

import numpy as np

from tflite_gpu_ops.backends.packing import pack_epilogue
from tflite_gpu_ops.backends.spec import (
    Argument,
    Call,
    Input,
    KernelSpec,
    LaunchSpec,
    Scratch,
    Target,
    ceil_div,
    epilogue_launch,
)
from tflite_gpu_ops.ir.epilogue import Epilogue
from tflite_gpu_ops.ir.indexing import Axis, broadcast_strides, merged_axes
from tflite_gpu_ops.ir.operations import Copy, Elementwise, Operand, Problem, Shape, strides_of


def elementwise_recipe(op: Elementwise, problem: Problem, batch: int, target: Target) -> KernelSpec:
    shape, outputs, block = problem.output.shape, problem.output.size, 1024
    channels, channel_stride = 1, 1
    if op.channel_axis is not None:
        channels, channel_stride = shape[op.channel_axis], strides_of(shape)[op.channel_axis]
    axes = {"x_axes": broadcast_axes(problem.inputs[0], shape), "other_axes": broadcast_axes(problem.inputs[-1], shape)}
    only = epilogue_launch(
        "elementwise",
        axes | {"x_offset": 0, "outputs": outputs, "channel_stride": channel_stride, "block": block},
        pack_epilogue(op.epilogue, channels, accumulator_bound=min(256 ** problem.inputs[0].dtype.itemsize, 2**31)),
        lambda samples: ceil_div(samples * outputs, block),
    )
    return KernelSpec("elementwise", "one pass over the result", [only])


def copy_recipe(op: Copy, problem: Problem, batch: int, target: Target) -> KernelSpec:
    only = _strided_pass(op, problem.inputs[0].size, Input(0), Call.OUTPUT, 1024)
    return KernelSpec("copy", "one pass over the result, with a strided read", [only])


def _strided_pass(op: Copy, source_size: int, x: Input, y: Argument, block: int) -> LaunchSpec:
    axes, size = merged_axes([(2, source_size), *zip(op.shape, op.strides, strict=True)]), math.prod(op.shape)
    return epilogue_launch(
        "elementwise",
        {
            "x_axes": axes,
            "other_axes": axes,
            "x_offset": op.offset,
            "outputs": size,
            "channel_stride": 1,
            "block": block,
        },
        pack_epilogue(op.epilogue),
        lambda samples: ceil_div(samples * size, block),
        x=x,
        y=y,
    )


def gathering_pass(x: Input, shape: Shape, strides: Shape, y: Scratch) -> LaunchSpec:
    """Makes floats contiguous. They are a permutation of `x`."""
    copy = _strided_pass(Copy(shape, strides, 0, Epilogue(np.dtype(np.float32))), y.size, x, y, 256)
    return copy.for_samples(1) if y.shared else copy


def broadcast_axes(operand: Operand, shape: Shape) -> tuple[Axis, ...]:
    return merged_axes(zip((2, *shape), broadcast_strides(operand, shape), strict=True))
