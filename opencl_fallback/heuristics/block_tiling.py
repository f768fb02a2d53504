"""Shares an inverted residual block among work groups and threads, by an estimate of each way's time."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tflite_gpu_ops.backends.spec import ceil_div, round_up
from tflite_gpu_ops.ir.operations import Window

# The estimate is in cycles of a compute unit. Its constants are fitted to 250 tilings on an H200.
_WAVE = 32  # threads that run in step
_WAVES_AT_ONCE = 4
_LATENCY = 300  # of a load from global memory
_BARRIERS = 1000  # around each chunk, where the fastest threads wait for the slowest
_THREADS = 128, 256, 384, 512  # more would be short of registers
_RESIDENT_THREADS = 768
_RESIDENT_BYTES = 200 * 2**10  # of local memory


@dataclass(frozen=True)
class Block:
    window: Window  # of the depthwise layer
    in_slices: int  # the depth of the expanding layer, or 0 without one
    out_slices: int

    @property
    def slices(self) -> int:
        return self.window.channels // 4

    def patch(self, height: int, width: int) -> tuple[int, int]:
        """The most of the image that a tile of this size reads."""
        w = self.window
        return (
            _span(height, w.out_height, w.height, w.stride_y, (w.kernel_height - 1) * w.dilation_y, w.pad_top),
            _span(width, w.out_width, w.width, w.stride_x, (w.kernel_width - 1) * w.dilation_x, w.pad_left),
        )

    def tiles(self, height: int, width: int) -> int:
        return self.window.images * ceil_div(self.window.out_height, height) * ceil_div(self.window.out_width, width)


class Tiling(NamedTuple):
    """block.cl describes the fields, under their names in capitals."""

    tile_height: int
    tile_width: int
    threads: int
    chunk: int
    expand_pixels: int
    strip: int
    project_pixels: int
    project_slices: int
    splits: int


class Room(NamedTuple):
    """What the device has."""

    units: int
    threads: int
    local_bytes: int


def step_of(slices: int) -> int:
    """How many slices one load takes."""
    return math.gcd(slices, 4)


def pitch_of(slices: int) -> int:
    """An odd number of steps puts neighbouring pixels in different banks."""
    return (slices // step_of(slices) | 1) * step_of(slices)


def local_words(block: Block, height: int, width: int, chunk: int, splits: int) -> tuple[int, int]:
    """Those that hold the filtered tile, and those that the patch and later the totals take."""
    patch = math.prod(block.patch(height, width)) * (pitch_of(block.in_slices) + chunk + 1) if block.in_slices else 0
    totals = 4 * height * width * block.out_slices if splits > 1 else 0
    return round_up(height * width * pitch_of(block.slices), 4), round_up(max(patch, totals), 4)


def fits(block: Block, height: int, width: int, chunk: int, splits: int, local_bytes: int) -> bool:
    return 4 * sum(local_words(block, height, width, chunk, splits)) < local_bytes  # drivers keep a few for themselves


@functools.lru_cache(256)
def best_tiling(block: Block, batch: int, room: Room) -> Tiling | None:
    return min(estimates(block, batch, room), default=(0, None))[1]


def estimates(block: Block, batch: int, room: Room) -> Iterator[tuple[float, Tiling]]:
    window = block.window
    for height in _sides(window.out_height):
        for width in _sides(window.out_width):
            if max(height, width) > 4 * min(height, width) + 3:
                continue
            for threads in _THREADS:
                if threads <= room.threads and (found := _within_tile(block, batch, room, height, width, threads)):
                    yield found


def _within_tile(
    block: Block, batch: int, room: Room, height: int, width: int, threads: int
) -> tuple[float, Tiling] | None:
    window, slices, tile, patch = block.window, block.slices, height * width, math.prod(block.patch(height, width))
    chunks = _divisors(slices) if block.in_slices else [slices]
    chunk = max((x for x in chunks if fits(block, height, width, x, 1, room.local_bytes)), default=0)
    if not chunk:
        return None
    groups = ceil_div(batch * block.tiles(height, width), room.units)
    used = 4 * sum(local_words(block, height, width, chunk, 1))
    resident = max(min(groups, _RESIDENT_THREADS // threads, _RESIDENT_BYTES // used), 1)

    def phase(tasks: int, arithmetic: float, loads: float, waits: float) -> float:
        busy = ceil_div(tasks, _WAVE) * resident
        throughput = math.hypot(max(busy / _WAVES_AT_ONCE, 1) * arithmetic, busy * loads / 2)
        return math.hypot(throughput, ceil_div(tasks, threads) * (arithmetic + waits * _LATENCY))

    def expanding(pixels: int) -> float:
        depth = block.in_slices
        arithmetic = pixels * (8 * depth + 28) + 40
        return phase(ceil_div(patch, pixels) * chunk, arithmetic, depth * (4 + pixels / 2) + 16, 1 + depth / 8)

    def filtering(rows: int) -> float:
        inputs = ((rows - 1) * window.stride_y + window.kernel_height) * window.kernel_width
        arithmetic = rows * (3 * window.taps + 24) + 8 * inputs + 50
        return phase(tile // rows * chunk, arithmetic, 4 * window.kernel_height + 16 + inputs, 2)

    def projecting(pixels: int, own: int, splits: int) -> float:
        depth, tasks = slices // splits, splits * ceil_div(tile, pixels) * ceil_div(block.out_slices, own)
        arithmetic = pixels * (2 * depth * (4 * own + 1) + own * (10 if splits > 1 else 60)) + 40
        loads = depth * (4 * own + pixels / 2) + own * (8 * pixels if splits > 1 else 16)
        ending = phase(tile * block.out_slices, 100, 30, 1.5) if splits > 1 else 0
        return phase(tasks, arithmetic, loads, 1 + depth * own / 8) + ending

    expansion, expand_pixels = (
        min((expanding(x), x) for x in range(1, min(patch, 9) + 1)) if block.in_slices else (0, 1)
    )
    filtration, strip = min((filtering(x), x) for x in _divisors(height) if x <= 8)
    projection, *split = min(
        (projecting(pixels, own, splits), pixels, own, splits)
        for splits in _divisors(slices // step_of(slices))
        if fits(block, height, width, chunk, splits, room.local_bytes)
        for own in (1, 2)
        for pixels in range(1, min(tile, 8 // own) + 1)
    )
    staging = phase(patch * ceil_div(block.in_slices, 4), 50, 10, 2)
    each = staging + slices // chunk * (expansion + filtration + _BARRIERS) + projection
    return each * max(groups / resident, 1), Tiling(height, width, threads, chunk, expand_pixels, strip, *split)


@functools.lru_cache(1024)
def _span(side: int, outputs: int, inputs: int, stride: int, reach: int, pad: int) -> int:
    starts = (start * stride - pad for start in range(0, outputs, side))
    return max(1, *(min(start + (side - 1) * stride + reach + 1, inputs) - max(start, 0) for start in starts))


def _sides(size: int) -> list[int]:
    """Of tiles that cover `size` evenly."""
    return sorted({ceil_div(size, ceil_div(size, most)) for most in (1, 2, 3, 4, 5, 7, 8, 10, 14, 16, 28)})


def _divisors(number: int) -> list[int]:
    return [x for x in range(1, number + 1) if number % x == 0]
