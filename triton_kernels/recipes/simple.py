"""Tiles pooling, reductions and element-wise steps. Other recipes use the last two as passes of their own."""

import math
from dataclasses import asdict

import numpy as np

from tflite_gpu_ops.arithmetic.epilogue import Epilogue
from tflite_gpu_ops.arithmetic.packing import pack_epilogue
from tflite_gpu_ops.operations import Copy, Elementwise, Operand, Pool, Problem, Reduce, Shape, strides_of
from tflite_gpu_ops.recipe import (
    Argument,
    Axis,
    Call,
    Input,
    Pass,
    Recipe,
    Scratch,
    Target,
    broadcast_strides,
    ceil_div,
    finishing_pass,
    merged_axes,
    power_of_two,
    reduction_axes,
)


def pool_recipe(op: Pool, problem: Problem, batch: int, target: Target) -> Recipe | None:
    if op.average and op.window.taps >= 2**23:
        return None
    block = 512
    only = finishing_pass(
        "pool",
        asdict(op.window) | {"average": op.average, "block": block},
        pack_epilogue(op.epilogue),
        lambda samples: ceil_div(samples * problem.output.size, block),
    )
    return Recipe("pool", "a loop over the window for each output", [only])


def reduce_recipe(op: Reduce, problem: Problem, batch: int, target: Target) -> Recipe:
    only = reduce_pass(op, batch, target)
    return Recipe("reduce", f"sums of {op.count} values, {only.constants['block']} a program", [only])


def reduce_pass(op: Reduce, batch: int, target: Target, x: Argument = Input(0), y: Argument = Call.OUTPUT) -> Pass:
    (kept, summed), outputs = reduction_axes(op), math.prod(op.shape) // op.count
    # A tile is long on the side that is contiguous, and as narrow as it takes to give every processor work.
    shares = power_of_two(ceil_div(batch * outputs, 4 * target.processors))
    is_across = kept[0][1] == 1
    block = (
        min(max(shares, 64 if op.count <= 1024 else 16), 512)
        if is_across
        else min(shares, ceil_div(2048, power_of_two(op.count)))
    )
    block = min(block, power_of_two(batch * outputs))
    block_terms = 1 if is_across and block == 512 else min(power_of_two(op.count), 4096 // block)
    constants = {"outputs": outputs, "terms": op.count, "kept_axes": kept, "summed_axes": summed}
    return finishing_pass(
        "reduce",
        constants
        | {
            "block": block,
            "block_terms": block_terms,
            "unrolled": min(ceil_div(op.count, block_terms), 8 if block_terms == 1 else 2),
        },
        pack_epilogue(op.epilogue, reach=2**16 * op.count),
        lambda samples: ceil_div(samples * outputs, block),
        x=x,
        y=y,
    )


def elementwise_recipe(op: Elementwise, problem: Problem, batch: int, target: Target) -> Recipe:
    shape, outputs, block = problem.output.shape, problem.output.size, 1024
    channels, channel_stride = 1, 1
    if op.channel_axis is not None:
        channels, channel_stride = shape[op.channel_axis], strides_of(shape)[op.channel_axis]
    axes = {"x_axes": broadcast_axes(problem.inputs[0], shape), "other_axes": broadcast_axes(problem.inputs[-1], shape)}
    only = finishing_pass(
        "elementwise",
        axes | {"x_offset": 0, "outputs": outputs, "channel_stride": channel_stride, "block": block},
        pack_epilogue(op.epilogue, channels, reach=min(256 ** problem.inputs[0].dtype.itemsize, 2**31)),
        lambda samples: ceil_div(samples * outputs, block),
    )
    return Recipe("elementwise", "one pass over the result", [only])


def copy_recipe(op: Copy, problem: Problem, batch: int, target: Target) -> Recipe:
    only = _strided_pass(op, problem.inputs[0].size, Input(0), Call.OUTPUT, 1024)
    return Recipe("copy", "one pass over the result, with a strided read", [only])


def _strided_pass(op: Copy, source_size: int, x: Input, y: Argument, block: int) -> Pass:
    axes, size = merged_axes([(2, source_size), *zip(op.shape, op.strides, strict=True)]), math.prod(op.shape)
    return finishing_pass(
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


def gathering_pass(x: Input, shape: Shape, strides: Shape, y: Scratch) -> Pass:
    """Makes floats contiguous. They are a permutation of `x`."""
    copy = _strided_pass(Copy(shape, strides, 0, Epilogue(np.dtype(np.float32))), y.size, x, y, 256)
    return copy.for_samples(1) if y.shared else copy


def broadcast_axes(operand: Operand, shape: Shape) -> tuple[Axis, ...]:
    return merged_axes(zip((2, *shape), broadcast_strides(operand, shape), strict=True))
