"""Which steps must wait for which, so that the others can run side by side."""

from collections.abc import Collection, Sequence

import numpy as np

from ..ir.graph import Node
from .memory import MemoryPlan, padded_bytes


def prerequisites(steps: Sequence[Node], memory: MemoryPlan, use_scratch: Collection[Node]) -> list[list[int]]:
    """For each step, the earlier ones that it must follow directly: one of the two writes bytes that both touch."""
    spans = []  # step, start, end, whether it is written, and which joined tensor it is a part of
    wholes = {part.whole for step in steps for part in step.parts.values()}
    numbers = {whole: number for number, whole in enumerate(wholes)}
    for index, step in enumerate(steps):
        for value, writes in *((x, False) for x in step.inputs), *((y, True) for y in step.targets):
            if value.constant is None:
                start = memory.offsets[value]
                spans.append(
                    (index, start, start + padded_bytes(value), writes, numbers.get(value, -1) if writes else -1)
                )
        spans += [(index, memory.size, memory.size + 1, True, -1)] * (step in use_scratch)
    owner, starts, ends, are_written, parts_of = np.array(spans, np.int64).reshape(-1, 5).T

    direct: list[list[int]] = []
    behind: list[int] = []  # for each step, as bits: itself and all that it follows
    bounds = np.searchsorted(owner, np.arange(len(steps) + 1))
    for index in range(len(steps)):
        clashes, earlier = np.zeros(index, bool), slice(bounds[index])
        for _, start, end, writes, part_of in spans[bounds[index] : bounds[index + 1]]:
            overlap = (starts[earlier] < end) & (ends[earlier] > start) & (are_written[earlier] | writes > 0)
            clashes[owner[earlier][overlap & ((parts_of[earlier] != part_of) | (part_of < 0))]] = True
        pending = int.from_bytes(np.packbits(clashes, bitorder="little").tobytes(), "little")
        direct.append([])
        behind.append(1 << index)
        while pending := pending & ~behind[index]:
            direct[index].append(pending.bit_length() - 1)
            behind[index] |= behind[direct[index][-1]]
    return direct
