"""How convolution.cu divides a layer among blocks, and what lies where in their shared memory and registers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ....ir.operations import Layouts, Window
from ...spec import Target, ceil_div, round_up
from ..patch import patch_of

_MOST_REGISTERS = 255
_OTHER_REGISTERS = 36  # for addresses and counters
_MOST_FACTORS = 72  # registers for the filters of one round


@dataclass(frozen=True)
class Layer:
    window: Window
    groups: int
    element: int  # the bytes of a value
    layouts: Layouts
    is_oihw: bool

    @property
    def group_inputs(self) -> int:
        return self.window.channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.window.out_channels // self.groups

    @property
    def parts(self) -> int:
        """Tensor cores take a float32 as two."""
        return self.element // 2


@dataclass(frozen=True)
class Tiling:
    tile: int  # positions, a multiple of 32
    units: int  # 16 bytes of channels each, in a slice: 1, 2, 4 or 8
    rows: int = 1  # of 64 filters each
    splits: int = 1  # warpgroups that take the slices in turn: 1 or 2
    cluster: int = 1  # blocks that do so too

    @property
    def sharers(self) -> int:
        return self.splits * self.cluster


class Run(NamedTuple):
    """Cells of a patch that hold successive positions of one plane."""

    first: int
    shift: int  # from a cell's number to its position in the tile
    down: int
    right: int


class Layout:
    def __init__(self, layer: Layer, tiling: Tiling, target: Target) -> None:
        self.layer, self.tiling, self.patch = layer, tiling, patch_of(layer.window)
        window, units = layer.window, tiling.units
        self.runs, self.tap_cells, self.read_cells = self._runs()
        self.slices = ceil_div(layer.group_inputs * layer.element, 16 * units)
        self.chunks = ceil_div(layer.group_outputs, 64 * tiling.rows)

        # A step multiplies two units. One that is left over is paired with cells and weights of zero.
        taps = sorted(range(window.taps), key=self.tap_cells.__getitem__)
        pairs = [range(units)[first : first + 2] for first in range(0, units, 2)]
        self.half_steps = [(tap, unit) for pair in pairs for tap in taps for unit in pair]
        self.cells = self.read_cells
        if len(self.half_steps) % 2:
            self.half_steps.append((window.taps, 0))
            self.tap_cells.append(self.cells)
            self.cells += tiling.tile
        self.steps = len(self.half_steps) // 2

        # These pitches keep a warp's accesses in different banks.
        self.patch_pitch = round_up(self.cells, 8) + 8 // units
        self.filter_pitch = window.taps * units | 1
        self.filter_piece = math.gcd(16, layer.group_inputs * layer.element * (window.taps if layer.is_oihw else 1))
        self.buffers = 2 if self.slices > tiling.sharers else 1
        filters = 64 * tiling.rows
        staged = 16 * (self.buffers * layer.parts * units * self.patch_pitch + filters * self.filter_pitch)
        results = 4 * (filters * (tiling.tile + 8) if layer.layouts.output_is_nchw else tiling.tile * (filters + 4))
        self.shared_bytes = tiling.splits * max(staged, results)

        self.passes = ceil_div(self.cells * units, 128)
        self.loads = min(16 // layer.element, layer.group_inputs) if layer.layouts.input_is_nchw else 1  # of a pass
        held = self.passes * (1 + max(self.loads, 4))
        sums = tiling.rows * tiling.tile // 2 * layer.parts
        fixed = _OTHER_REGISTERS + (held + sums if self.buffers == 2 else max(held, sums))
        of_step = 4 * tiling.rows * layer.parts
        room = min(_MOST_REGISTERS, 512 // tiling.splits) - fixed
        self.round = ceil_div(self.steps, ceil_div(self.steps, max(min(room, _MOST_FACTORS) // of_step, 1)))
        by_registers = 512 // (tiling.splits * round_up(fixed + self.round * of_step, 8))
        by_memory = (target.shared_bytes + 1024) // (self.shared_bytes + 1024)
        self.resident = min(by_registers, by_memory) if room >= of_step else 0  # blocks on a processor

    def blocks(self, samples: int) -> int:
        tiles = ceil_div(samples * self.patch.pitch_y * self.patch.pitch_x, self.tiling.tile)
        return tiles * self.layer.groups * self.chunks * self.tiling.cluster

    def address(self, tap: int, unit: int) -> int:
        return unit * self.patch_pitch + self.tap_cells[tap]

    def _runs(self) -> tuple[list[Run], list[int], int]:
        """With each tap's first cell, and the count of cells. In a wide image, each line of taps has its own run."""
        runs: list[Run] = []
        firsts, end = {}, 0
        for plane, shift in sorted(set(self.patch.taps)):
            position, remainders = self.patch.start + shift, self.patch.planes[plane]
            if not runs or runs[-1][2:] != remainders or position - runs[-1].shift > end:
                runs.append(Run(end, position - end, *remainders))
            firsts[plane, shift] = position - runs[-1].shift
            end = firsts[plane, shift] + self.tiling.tile
        return runs, [firsts[tap] for tap in self.patch.taps], end
