"""Compiles Triton's kernels for one GPU and prints their names. The interpreter must be off, hence its own process."""

import functools
import sys

from tflite_gpu_ops.backends import triton_kernels
from tflite_gpu_ops.backends.printer import Generated
from tflite_gpu_ops.backends.spec import Target
from tflite_gpu_ops.backends.triton_kernels.compiler import Specialization

from .problems import model_problems, operator_problems

if __name__ == "__main__":
    target = Target(*sys.argv[1:], 100)
    select = functools.partial(triton_kernels.select, target)
    compiled = set()
    for problem, batch in *model_problems(select), *operator_problems():
        for each in select(problem, batch).specs:
            name = "generated" if isinstance(each.source, Generated) else each.source
            if target.architecture == "90" and name in compiled:
                continue  # the GPU tests run every form there
            compiled.add(name)
            kernel = Specialization(problem, each, target).compile()
            assembly = kernel.asm
            assert kernel.metadata.shared <= target.shared_bytes
            assert assembly["cubin" if target.vendor == "nvidia" else "hsaco"].startswith(b"\x7fELF")
            assert ("griddepcontrol" in assembly.get("ptx", "")) == (target.architecture == "90")
            print(name)
