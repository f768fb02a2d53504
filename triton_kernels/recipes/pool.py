"""Pooling."""

from dataclasses import asdict

from tflite_gpu_ops.arithmetic.packing import pack_epilogue
from tflite_gpu_ops.operations import Pool, Problem
from tflite_gpu_ops.recipe import (
    Recipe,
    Target,
    ceil_div,
    finishing_pass,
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
