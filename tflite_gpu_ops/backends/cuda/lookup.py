"""Sets up tables by channel for lookup.cu, and says where they beat a generated kernel."""

import math
from collections.abc import Sequence

import numpy as np

from ...ir.byte_functions import ByteFunction, byte_function
from ...ir.operations import ConcatSlice, Lookup, Problem
from ...ir.regions import cost_of
from ..reference import evaluate
from ..spec import Argument, Call, Input, KernelSpec, LaunchSpec, Target, ceil_div, fits_32_bits, slot_constants

_WARPS = 16
_LINE = 128  # bytes that a warp moves at once
_LINES = 16  # that a warp has on their way
_SECTOR = 32
_MOST_INPUTS = 64
_HIDDEN_COST = 12  # operations of a generated kernel for each byte, which memory hides
_LEAST_SAVING = 2**18  # of such operations on each processor, which pays for filling the tables


def spec(op: Lookup, problem: Problem, target: Target) -> KernelSpec | None:
    if not _is_served(op.sources, problem, target):
        return None
    return _spec(op, list(map(Input, range(len(problem.inputs)))), problem, target)


def region_spec(problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    function = byte_function(problem)
    if not (function and _is_served([function.source], problem, target) and pays(function, problem, batch, target)):
        return None
    op = Lookup((function.source,), function.tables(evaluate), function.total)
    return _spec(op, list(map(Input, function.positions)), problem, target)


def pays(function: ByteFunction, problem: Problem, batch: int, target: Target) -> bool:
    splits_sectors = problem.slot and not _is_aligned(problem.slot, _SECTOR)  # which makes memory twice as slow
    saving = cost_of([function.value]) - _HIDDEN_COST * (2 if splits_sectors else 1)
    return batch * problem.output.size * saving >= _LEAST_SAVING * target.processors


def _is_served(sources: Sequence[ConcatSlice], problem: Problem, target: Target) -> bool:
    """A lane's word must lie whole in one input and in the result."""
    channels = sum(source.run for source in sources)
    slot = problem.slot or ConcatSlice(channels, channels, 0)
    is_dense = len(sources) == 1 and sources[0].pitch == slot.pitch == channels
    has_words = problem.output.size % 4 == 0 and (is_dense or all(_is_aligned(rows, 4) for rows in (*sources, slot)))
    fits = len(sources) <= _MOST_INPUTS and _chunks(channels) <= target.processors and fits_32_bits(problem)
    return slot.run == channels and has_words and fits


def _spec(op: Lookup, inputs: list[Input], problem: Problem, target: Target) -> KernelSpec:
    size, channels, total = problem.output.size, op.tables.shape[1], op.residual
    slot, chunks = problem.slot or ConcatSlice(channels, channels, 0), _chunks(channels)
    tables = np.ascontiguousarray(np.tile(op.tables, 4 // math.gcd(channels, 4))).view(np.int32)
    addition = (total.first, total.second, total.offset, total.shift, total.zero_point, *total.clamp) if total else [0]
    names = [f"x{position}" for position in range(len(op.sources))]
    constants = slot_constants(None) | {
        "PARAMETERS": ", ".join(f"const u8* {name}" for name in names),
        "INPUTS": ", ".join(names),
        "size": size,
        "chunks": chunks,
        "table_words": tables.shape[1],
        "y_step": chunks * _LINE // channels * slot.pitch,
        "lines": _LINES // 2 if total else _LINES,
        "adds": total is not None,
        "adds_signed": total is not None and op.tables.dtype.kind == "i",
    }
    arguments: tuple[Argument, ...] = *inputs[: len(names)], inputs[-1], Call.OUTPUT
    arguments += _columns(op.sources, slot), tables, np.array(addition, np.int32), Call.SAMPLES

    def blocks(samples: int) -> int:
        """No more than run at once, since each fills its tables."""
        teams = ceil_div(samples * size, chunks * _LINE * _LINES * _WARPS // 2)
        return chunks * min(teams, 2 * target.processors // chunks)

    why = "a table for each channel in shared memory" + f", for {len(names)} inputs" * (len(names) > 1)
    return KernelSpec("lookup", why, [LaunchSpec("lookup", arguments, constants, blocks, _WARPS)])


def _columns(sources: Sequence[ConcatSlice], slot: ConcatSlice) -> np.ndarray:
    """The kernel's `Column` for each word of a period."""
    period = _chunks(slot.run) * _LINE
    pixel, channel = np.divmod(np.arange(0, period, 4), slot.run)
    runs, pitches, starts = np.array([(source.run, source.pitch, source.start) for source in sources]).T
    position = np.repeat(np.arange(len(sources)), runs)[channel]
    x_offset = pixel * pitches[position] + channel + (starts + runs - runs.cumsum())[position]
    x_step, y_offset = period // slot.run * pitches[position], pixel * slot.pitch + slot.start + channel
    return np.stack([position, x_offset, x_step, y_offset], 1).astype(np.int32)


def _chunks(channels: int) -> int:
    return math.lcm(channels, _LINE) // _LINE


def _is_aligned(rows: ConcatSlice, unit: int) -> bool:
    return math.gcd(rows.run, rows.pitch, rows.start) % unit == 0
