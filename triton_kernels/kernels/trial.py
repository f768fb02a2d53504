"""The smallest kernel. Compiling it shows whether the installed Triton knows a GPU."""

import triton
import triton.language as tl

from .common import wait_for_input


@triton.jit
def kernel(y: tl.tensor, C: tl.constexpr) -> None:
    wait_for_input(C)
    tl.store(y, 1)
