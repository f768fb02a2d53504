"""What the Triton and CUDA back ends share: how a kernel is described, and how a convolution is set up for one.

Every such kernel takes (x, other, y, weights, words, samples) and a one-dimensional grid. `other` is the residual,
and `words` the packed epilogue. Indices are 32-bit.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .arithmetic.packing import PackedEpilogue, Word, pack_epilogue
from .operations import Convolution, Problem

# The runtime slices a batch so that no tensor passes this, which leaves tiles room to overhang in 32 bits.
MAX_TENSOR_BYTES = 2**30


@dataclass(frozen=True)
class Target:
    """The GPU that kernels are compiled for."""

    vendor: str  # "nvidia", "amd", or "interpreter" for Triton's on the CPU
    architecture: str = ""  # such as "90" or "gfx942"
    processors: int = 1

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start, and fetch its constants, while the one before it still runs."""
        return self.vendor == "nvidia" and int(self.architecture) >= 90


@dataclass(frozen=True, eq=False)
class Recipe:
    name: str  # of the kernel's source file
    why: str
    constants: dict[str, Any]  # fixed at compile time
    epilogue: PackedEpilogue
    blocks: Callable[[int], int]  # the size of the grid for a number of samples
    warps: int = 4
    weights: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int32))


def fits_32_bits(problem: Problem) -> bool:
    return all(0 < operand.nbytes <= MAX_TENSOR_BYTES for operand in (*problem.inputs, problem.output))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def pack_convolution_epilogue(op: Convolution, row_length: int, padding: int, weight_offset: int = 0) -> PackedEpilogue:
    """For a kernel that multiplies raw bytes, and reads `padding`, their zero point, outside the image."""
    if op.weights.dtype.kind == "f":
        return pack_epilogue(op.epilogue, row_length)
    filters = op.weights.reshape(len(op.weights), -1)
    bias = -padding * filters.sum(1, dtype=np.int64) + (0 if op.epilogue.bias is None else op.epilogue.bias)
    reach = 255 * np.abs(filters).sum(1, dtype=np.int64)
    packed = pack_epilogue(replace(op.epilogue, bias=bias.astype(np.int32)), row_length, reach)
    packed.words[[Word.PADDING, Word.WEIGHT_OFFSET]] = padding, weight_offset
    return packed
