"""Estimates the time of wgmma.cu with each tiling, and picks the least where that beats convolution.cu."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...ir.operations import Window
from ..spec import Target, ceil_div, round_up
from .layer import Layer
from .patch import can_join, joined_window
from .wgmma import piece_of
from .wgmma_layout import Layout, Tiling, spans

_LARGEST_TILES = {1: 256, 2: 256, 3: 160, 4: 128}  # by the warpgroups whose sums share the registers
_MOST_COPIES = 32  # of a thread for a stage, since it keeps their addresses
_MOST_STEPS = 64  # which are unrolled
_MOST_JOINED = 192  # channels
_CACHED_BYTES = 2**25
_MARGIN = 1.05  # since this kernel leaves no room for another beside it


@dataclass(frozen=True)
class _Clocks:
    """Fitted to timings on an H200. An instruction's are those of one of a processor's four schedulers."""

    launch: float = 3200
    product: float = 0.94  # of wgmma's nominal clocks
    step: float = 1.8
    output: float = 5.7
    residual: float = 7.7  # more for an output
    function: float = 5.4  # a table or a hinge
    store: float = 36
    copy: float = 2.7
    stage: float = 170
    pixel: float = 1.5  # of a patch, in one stage
    loaded_byte: float = 0.0014
    stage_latency: float = 110
    load_latency: float = 550
    tile_latency: float = 380
    memory_byte: float = 0.00052
    split_byte: float = 0.00079  # more, where blocks write parts of one sector


@dataclass(frozen=True)
class _MmaClocks:
    """The same for convolution.cu, with its best tiling."""

    launch: float = 2500
    latency: float = 1.3  # for each byte of depth
    product: float = 0.00099
    output: float = 0.079
    residual: float = 0.094
    function: float = 0.084
    memory_byte: float = 0.0004


WGMMA, MMA = _Clocks(), _MmaClocks()


@dataclass(frozen=True)
class Work:
    """All that the estimates know of a layer."""

    window: Window
    filter_groups: int
    pieces: tuple[tuple[int, int], ...]  # each number of pixels that can be joined, and the bytes of a store then
    offsets_weights: bool
    has_residual: bool
    functions: int
    splits_sectors: bool  # its slot of a concatenation does
    batch: int
    target: Target

    @property
    def outputs(self) -> int:
        return self.batch * math.prod(self.window.output_shape)

    @functools.cached_property
    def moved_bytes(self) -> int:
        window = self.window
        inputs = min(math.prod(window.input_shape), window.places * window.taps * window.channels)
        return self.batch * inputs + self.outputs * (1 + self.has_residual)


def best_wgmma_tiling(layer: Layer, batch: int, target: Target) -> Tiling | None:
    """None where the kernel does not serve, or is the slower one. It would have to unpack low-bit weights."""
    if target.architecture != "90" or layer.op.is_depthwise or layer.weight_bits < 8:
        return None
    return _best(work_of(layer, batch, target))


def work_of(layer: Layer, batch: int, target: Target) -> Work:
    own, epilogue = layer.op.window, layer.op.epilogue
    most_pixels = _MOST_JOINED // max(own.channels, own.out_channels) if layer.op.groups == 1 else 1
    counts = [1] + [pixels for pixels in (2, 4, 8) if pixels <= most_pixels and can_join(own, pixels)]
    pieces = tuple((pixels, piece_of(layer, joined_window(own, pixels))) for pixels in counts)
    functions = sum(function is not None for function in (epilogue.activation, epilogue.hinge, epilogue.table))
    slot = layer.slot
    splits_sectors = slot is not None and math.gcd(slot.run, slot.pitch, slot.start) % 32 > 0
    facts = bool(layer.offset), bool(epilogue.residual), functions, splits_sectors
    return Work(own, layer.op.groups, pieces, *facts, batch, target)


@functools.lru_cache(4096)
def _best(work: Work) -> Tiling | None:
    least = mma_clocks(work) / _MARGIN if work.filter_groups == 1 else math.inf
    best = None
    if least > WGMMA.launch:
        for layout in layouts(work):
            if (estimate := clocks(work, layout)) < least:
                least, best = estimate, layout.tiling
    return best


def layouts(work: Work) -> Iterator[Layout]:
    for pixels, piece in work.pieces:
        window = joined_window(work.window, pixels)
        if window.channels % 4 or piece % 4:
            continue
        for groups in range(1, min(ceil_div(window.out_channels, 64), 4 if work.filter_groups == 1 else 1) + 1):
            depths = _depths(window, spans(window, work.filter_groups, groups)[1])
            for depth, teams in itertools.product(depths, range(1, 4 // groups + 1)):
                for tile in range(32, _LARGEST_TILES[groups * teams] + 1, 32):
                    layout = Layout(
                        work.window, work.filter_groups, Tiling(tile, depth, groups, teams, pixels), work.target
                    )
                    if not _fits(layout):
                        break
                    yield layout


def _depths(window: Window, span: int) -> list[int]:
    """A pass of the copies must be whole repeats of the swizzle. Without one, two taps can share a step."""
    depths = [depth for depth in (32, 64, 128) if depth < 2 * span and depth <= 16 * math.gcd(window.channels, 16)]
    return [*depths, 16] if span <= 16 or (span <= 80 and window.taps > 1 and 0 < span % 32 <= 16) else depths


def _fits(layout: Layout) -> bool:
    """An image has no more positions than bytes, so that they are counted in 32 bits."""
    window, patch = layout.window, layout.patch
    is_countable = patch.pitch_y * patch.pitch_x <= window.height * window.width * window.channels
    return is_countable and layout.stages >= 2 and layout.copies <= _MOST_COPIES and layout.steps <= _MOST_STEPS


def clocks(work: Work, layout: Layout) -> float:
    tiling, slices, cost = layout.tiling, layout.slices, WGMMA
    steps = tiling.groups * slices * layout.steps * (1 + work.offsets_weights)
    products = steps * (cost.step + cost.product * max(tiling.tile / 2, 16 + tiling.tile / 4))  # or shared memory's
    output = cost.output + cost.residual * work.has_residual + cost.function * work.functions
    output += cost.store * (1 + work.has_residual) / dict(work.pieces)[tiling.pixels]
    epilogue = tiling.groups * tiling.tile / 2 * output
    copies = slices * (cost.stage + cost.copy * layout.copies)

    pixels = layout.patch_pixels * len(layout.patch.planes)
    patch = pixels * (slices * cost.pixel + layout.span * cost.loaded_byte)
    weights = slices * layout.slice_bytes * cost.loaded_byte
    loads = patch if layout.holds else patch + weights
    waits = slices * cost.stage_latency + (slices * cost.load_latency + loads) / (layout.stages - 1)

    # The other instructions add to wgmma's time, even those of other warps. Teams only hide latency.
    alone = (products + epilogue + cost.tile_latency) / tiling.teams
    turn = _slowest(products + epilogue + copies, loads, waits, alone)
    first = (patch + weights) / slices + _slowest(products, (patch + weights) * (1 - 1 / slices), waits) + epilogue
    busy = ceil_div(layout.chunks, work.target.processors) * (first + (layout.turns(work.batch) - 1) * turn)

    memory = cost.memory_byte * work.moved_bytes
    if layout.chunks > 1 and (layout.window.out_channels % 32 or work.splits_sectors) and work.outputs > _CACHED_BYTES:
        memory += cost.split_byte * work.outputs
    return cost.launch + _slowest(busy, memory)


def mma_clocks(work: Work) -> float:
    window, cost = work.window, MMA
    depth = window.taps * window.channels
    output = (
        round_up(depth, 32) * cost.product
        + cost.output
        + cost.residual * work.has_residual
        + cost.function * work.functions
    )
    busy = work.outputs * output / work.target.processors
    return cost.launch + _slowest(depth * cost.latency + busy, cost.memory_byte * work.moved_bytes)


def _slowest(*times: float) -> float:
    """A smooth maximum, since things that overlap never do so wholly."""
    return sum(time**4 for time in times) ** 0.25
