"""Sets up the transpose of a picture's bytes from NCHW to channels-last for interleave.cu."""

import math

from ...ir.indexing import merged_axes
from ...ir.operations import Copy, Problem
from ..spec import Call, Input, KernelSpec, LaunchSpec, ceil_div, fits_32_bits, slot_constants

_MOST_CHANNELS = 4
_THREADS = 128


def spec(op: Copy, problem: Problem) -> KernelSpec | None:
    x, axes = problem.inputs[0], merged_axes(zip(op.shape, op.strides, strict=True))
    if x.dtype.itemsize > 1 or x.shared or x.size != problem.output.size or problem.slot or not fits_32_bits(problem):
        return None
    channels, places = axes[0]
    if op.offset or channels > _MOST_CHANNELS or places <= 0 or places % 4:
        return None
    images, run = x.size // (channels * places), math.gcd(places, 16)
    if axes != merged_axes([(images, channels * places), (places, 1), (channels, places)]):
        return None
    constants = {"images": images, "places": places, "channels": channels, "run": run} | slot_constants(None)

    def blocks(samples: int) -> int:
        return ceil_div(samples * images * places, _THREADS * run)

    only = LaunchSpec("interleave", (Input(0), Call.OUTPUT, Call.SAMPLES), constants, blocks, _THREADS // 32)
    return KernelSpec("interleave", f"interleaves {channels} planes, {run} pixels a thread", [only])
