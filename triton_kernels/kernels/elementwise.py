"""An epilogue alone, over operands that may broadcast."""

import triton
import triton.language as tl

from .common import as_index, program, slotted, strided, wait_for_input, widened
from .epilogue import finish, load_epilogue


@triton.jit(do_not_specialize=["samples"])
def kernel(x: tl.tensor, other: tl.tensor, y: tl.tensor, words: tl.tensor, samples: int, C: tl.constexpr) -> None:
    index = program(C) * C.block + tl.arange(0, C.block)
    stored = index < as_index(samples, C) * C.outputs
    constants = load_epilogue(words, index // C.channel_stride % C.row_length, C)
    wait_for_input(C)
    value = widened(tl.load(x + C.x_offset + strided(index, C.x_axes), stored, 0))
    value = finish(value, constants, words, other + strided(index, C.other_axes), stored, C, keeps_sign=True)
    tl.store(y + slotted(index, C), value, stored)
