"""The sum over any axes."""

import triton
import triton.language as tl

from .common import as_index, program, strided, wait_for_input, widened
from .epilogue import finish, load_epilogue


@triton.jit(do_not_specialize=["samples"])
def kernel(x: tl.tensor, other: tl.tensor, y: tl.tensor, words: tl.tensor, samples: int, C: tl.constexpr) -> None:
    index = program(C) * C.block + tl.arange(0, C.block)
    stored = index < as_index(samples, C) * C.outputs
    x += strided(index, C.kept_axes)[None, :]
    constants = load_epilogue(words, 0, C)
    wait_for_input(C)

    total = tl.zeros((C.block_terms, C.block), tl.float32 if x.dtype.element_ty.is_floating() else tl.int32)
    for start in tl.range(0, C.terms, C.block_terms, loop_unroll_factor=C.unrolled):
        term = start + tl.arange(0, C.block_terms)
        total += widened(
            tl.load(x + strided(term, C.summed_axes)[:, None], (term < C.terms)[:, None] & stored[None, :], 0)
        )
    tl.store(y + index, finish(tl.sum(total, 0), constants, words, other + index, stored, C), stored)
