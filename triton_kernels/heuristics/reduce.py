"""Sums over axes. Other recipes use them as passes of their own."""

import math
from dataclasses import replace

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
    power_of_two,
)
from tflite_gpu_ops.ir.epilogue import Epilogue
from tflite_gpu_ops.ir.indexing import reduction_axes
from tflite_gpu_ops.ir.operations import Problem, Reduce

_LONG_SUM = 2048


def reduce_recipe(op: Reduce, problem: Problem, batch: int, target: Target) -> KernelSpec:
    """A long sum with few outputs cannot fill a GPU or its loads, so its outermost axis is summed first and apart."""
    outer, *inner = sorted(op.axes) or [0]
    is_scarce = batch * problem.output.size < 512 * target.processors
    if op.count >= _LONG_SUM and is_scarce and inner and 8 <= op.shape[outer] <= op.count // 8:
        shape = *op.shape[:outer], 1, *op.shape[outer + 1 :]
        partial = Scratch(math.prod(shape), np.dtype(np.float32 if problem.inputs[0].dtype.kind == "f" else np.int32))
        first = reduce_pass(Reduce(op.shape, (outer,), Epilogue(partial.dtype)), batch, target, y=partial)
        second = reduce_pass(replace(op, shape=shape), batch, target, x=partial, count=op.count)
        return KernelSpec("reduce_in_stages", f"sums of {op.shape[outer]} values, and then of those", [first, second])
    only = reduce_pass(op, batch, target)
    return KernelSpec("reduce", f"sums of {op.count} values, {only.constants['block']} a program", [only])


def reduce_pass(
    op: Reduce, batch: int, target: Target, x: Argument = Input(0), y: Argument = Call.OUTPUT, count: int = 0
) -> LaunchSpec:
    """If the terms are sums themselves, `count` is that of the values in all."""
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
    return epilogue_launch(
        "reduce",
        constants
        | {
            "block": block,
            "block_terms": block_terms,
            "unrolled": min(ceil_div(op.count, block_terms), 8 if block_terms == 1 else 2),
        },
        pack_epilogue(op.epilogue, accumulator_bound=2**16 * (count or op.count)),
        lambda samples: ceil_div(samples * outputs, block),
        x=x,
        y=y,
    )
