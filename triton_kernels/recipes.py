"""Tiles the operations that have no weights."""

import math
from collections.abc import Iterable
from dataclasses import asdict

import numpy as np

from tflite_gpu_ops.arithmetic.packing import pack_epilogue
from tflite_gpu_ops.operations import Elementwise, Operand, Pool, Problem, Reduce, Shape, Softmax
from tflite_gpu_ops.recipe import Recipe, Target, ceil_div

Axes = tuple[tuple[int, int], ...]  # size and stride, innermost first


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def pool_recipe(op: Pool, problem: Problem, batch: int, target: Target) -> Recipe | None:
    if op.average and op.window.taps >= 2**23:
        return None
    block = 512
    return Recipe(
        "pool",
        "a loop over the window for each output",
        asdict(op.window) | {"average": op.average, "block": block},
        pack_epilogue(op.epilogue),
        lambda samples: ceil_div(samples * problem.output.size, block),
    )


def reduce_recipe(op: Reduce, problem: Problem, batch: int, target: Target) -> Recipe:
    outputs, axes = problem.output.size, list(enumerate(zip(op.shape, _strides(op.shape), strict=True)))
    kept = _merged([(2, math.prod(op.shape)), *(axis for index, axis in axes if index not in op.axes)])
    summed = _merged(axis for index, axis in axes if index in op.axes)
    # A tile is long on the side that is contiguous, and as narrow as it takes to give every processor work.
    shares = power_of_two(ceil_div(batch * outputs, 4 * target.processors))
    block = min(max(shares, 64), 512) if kept[0][1] == 1 else min(shares, ceil_div(2048, power_of_two(op.count)))
    block = min(block, power_of_two(batch * outputs))
    block_terms = min(power_of_two(op.count), 4096 // block)
    constants = {"outputs": outputs, "terms": op.count, "kept_axes": kept, "summed_axes": summed}
    return Recipe(
        "reduce",
        f"sums of {op.count} values, {block} a program",
        constants | {"block": block, "block_terms": block_terms},
        pack_epilogue(op.epilogue, reach=256 * op.count),
        lambda samples: ceil_div(samples * outputs, block),
    )


def softmax_recipe(op: Softmax, problem: Problem, batch: int, target: Target) -> Recipe:
    rows, block = problem.output.size // op.width, min(power_of_two(op.width), 1024)
    block_rows = min(1024 // block, power_of_two(batch * rows))
    constants = {"rows": rows, "width": op.width, "output_bits": 8 * op.epilogue.dtype.itemsize}
    return Recipe(
        "softmax",
        f"whole rows, {block_rows} a program",
        constants | {"block": block, "block_rows": block_rows},
        pack_epilogue(op.epilogue),
        lambda samples: ceil_div(samples * rows, block_rows),
        weights=np.array([op.beta], np.float32) if op.exponentials is None else op.exponentials.astype(np.int32),
    )


def elementwise_recipe(op: Elementwise, problem: Problem, batch: int, target: Target) -> Recipe:
    shape, outputs, block = problem.output.shape, problem.output.size, 1024
    channels, channel_stride = 1, 1
    if op.channel_axis is not None:
        channels, channel_stride = shape[op.channel_axis], _strides(shape)[op.channel_axis]
    axes = {"x_axes": _broadcast(problem.inputs[0], shape), "other_axes": _broadcast(problem.inputs[-1], shape)}
    return Recipe(
        "elementwise",
        "one pass over the result",
        axes | {"outputs": outputs, "channel_stride": channel_stride, "block": block},
        pack_epilogue(op.epilogue, channels, reach=2**16),
        lambda samples: ceil_div(samples * outputs, block),
    )


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _broadcast(operand: Operand, shape: Shape) -> Axes:
    own = (1,) * (len(shape) - len(operand.shape)) + operand.shape
    strides = [stride * (size > 1) for size, stride in zip(own, _strides(own), strict=True)]
    return _merged([(2, 0 if operand.shared else operand.size), *zip(shape, strides, strict=True)])


def _merged(outermost_first: Iterable[tuple[int, int]]) -> Axes:
    """Fewer axes mean fewer divisions. The sample axis has no end, so any size above 1 stands for it."""
    axes: list[tuple[int, int]] = []
    for size, stride in reversed(list(outermost_first)):
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, stride))
    return tuple(axes) or ((1, 0),)
