"""Sets up a maximum or an average of bytes for pool.cu."""

import math
from dataclasses import asdict, astuple, replace

import numpy as np

from ...ir.expr import dtype_range
from ...ir.operations import Pool, Problem
from ..spec import Call, Input, KernelSpec, LaunchSpec, Target, ceil_div, fits_32_bits, slot_constants

_MOST_TAPS = 25  # a wider maximum is faster as two passes, and a wider average would unroll too far
_THREADS = 256


def spec(op: Pool, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    window, dtype = op.window, problem.inputs[0].dtype
    is_plain = op.epilogue.bounds == dtype_range(dtype) and not replace(op.epilogue, clamp=None).has_stages
    run = math.gcd(16, window.channels, *(astuple(problem.slot) if problem.slot else ()))
    is_served = dtype in (np.int8, np.uint8) and is_plain and fits_32_bits(problem)
    if not is_served or run < 4 or window.taps > _MOST_TAPS:
        return None
    in_a_line = window.images * window.out_width * window.channels // run
    is_busy = batch * in_a_line * window.out_height >= 2048 * target.processors
    rows = 2 if is_busy and window.kernel_height > window.stride_y else 1
    constants = asdict(window) | slot_constants(problem.slot)
    constants |= {
        "run": run,
        "rows": rows,
        "is_signed": dtype.kind == "i",
        "average": op.average,
        "pads": any(window.pads),
    }
    threads, unused = in_a_line * ceil_div(window.out_height, rows), np.zeros(1, np.int32)
    arguments = Input(0), Input(0), Call.OUTPUT, unused, Call.SAMPLES, unused
    only = LaunchSpec("pool", arguments, constants, lambda n: ceil_div(n * threads, _THREADS), _THREADS // 32)
    name, result = ("average_pool", "an average") if op.average else ("max_pool", "a maximum")
    return KernelSpec(name, f"{result} of bytes, {run} channels a thread", [only])
