"""Compiles a sum of pairs of 16-bit integers for Hopper, and counts such instructions before and after the split."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.tools.disasm import get_sass

from tflite_gpu_ops.backends.triton_kernels.kernels.building import split_packed_sums_once


@triton.jit
def add_pairs(x):
    x += tl.arange(0, 128)
    pairs = [tl.load(x), tl.load(x + 128)]
    tl.store(x, tl.inline_asm_elementwise("add.s16x2 $0, $1, $2;", "=r,r,r", pairs, tl.int32, is_pure=True, pack=1))


if __name__ == "__main__":
    kernel = triton.compile(triton.compiler.ASTSource(add_pairs, {"x": "*i32"}), GPUTarget("cuda", 90, 32))
    print(get_sass(kernel.kernel).count("16x2"))
    split_packed_sums_once(kernel)
    print(get_sass(kernel.kernel).count("16x2"))
