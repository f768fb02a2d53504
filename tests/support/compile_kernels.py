"""Compiles Triton's kernels for one GPU and prints their names. The interpreter must be off, hence its own process."""

import sys

from tflite_gpu_ops import triton_kernels
from tflite_gpu_ops.recipe import Target
from tflite_gpu_ops.triton_kernels.compiler import Specialization

from .problems import sample_problems

if __name__ == "__main__":
    target = Target(*sys.argv[1:], 100)
    for problem in sample_problems():
        recipe = triton_kernels.select(target, problem, 4096).recipe
        assembly = Specialization(problem, recipe, target).compile().asm
        assert assembly["cubin" if target.vendor == "nvidia" else "hsaco"].startswith(b"\x7fELF")
        assert ("griddepcontrol" in assembly.get("ptx", "")) == (target.architecture == "90")
        print(recipe.name)
