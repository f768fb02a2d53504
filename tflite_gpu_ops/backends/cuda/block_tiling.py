"""Chooses how a block of layers is tiled, or that its layers run apart, from an estimate of each way's time.

These kernels are bound by the issue of instructions. So work is counted in slots, of which each quarter of a processor
has one a cycle. A product on tensor cores holds back all else for several.
"""

import itertools
import math
from dataclasses import dataclass

from ...ir.hinge import Hinge
from ...quantization.float_requantize import FloatRequantize
from ..spec import Target, ceil_div, round_up
from . import convolution, wgmma_cost
from .block import Block, Tiling
from .layer import Layer
from .projection import STATIC_BYTES, Projection
from .scaling import shortest_rounding
from .tuning import Choice
from .wgmma_layout import Layout

_PRODUCT, _HALF_PRODUCT = 7, 4  # slots
_CACHED_INSTRUCTIONS = 2048
_MOST_OFFERED = 6


@dataclass(frozen=True)
class Costs:
    """Fitted to an H200."""

    # Cycles.
    slot: float = 1.16
    lone_slot: float = 1.5  # of a warp that has its scheduler to itself
    latency: float = 500  # of a block
    step_latency: float = 45  # of each load of a projection's weights
    launch: float = 1750
    block: float = 1.1  # for the whole GPU to start one
    byte: float = 0.062  # for one processor
    # Slots.
    warp: float = 160  # to start
    copy: float = 32  # a chunk of 32 pixels
    step: float = 12  # to load a step of a projection
    # How much slower all slots are.
    uncached: float = 0.32  # where the code is twice the size of its cache
    spill: float = 0.002  # for each register that a thread lacks
    registers: float = 126  # that the plainest block wants
    # Of a layer that runs apart.
    finish_slot: float = 1.55
    tap_slot: float = 3.3
    wgmma: float = 0.9  # times that kernel's own estimate
    mma: float = 1.15


_COSTS = Costs()


def choice(layers: list[Layer], batch: int, target: Target) -> Choice[Tiling]:
    block = Block.of(layers)
    window = block.window
    apart = [layer_cycles(layer, batch, target) for layer in layers]

    def estimate(tiling: Tiling) -> float:
        if not tiling.rows:
            return sum(apart)
        return cycles(block, tiling, batch, target) + (apart[-1] if tiling.chunks and block.project else 0)

    tilings = sorted(candidates(block, target), key=estimate)
    family = f"strips {window.kernel_width}/{window.stride_x}" + " expanded" * bool(block.expand)
    sizes = layers[0].op.window.channels, window.channels, layers[-1].op.window.out_channels
    return Choice(family, (*sizes, window.out_width, batch * window.places), tilings[:_MOST_OFFERED])


def candidates(block: Block, target: Target) -> list[Tiling]:
    height, stride = block.window.out_height, block.window.stride_y
    heights = {round_up(_evenly(height, most), stride) for most in (1, 2, 4, 6, 8, 10)}
    if height * stride <= 16:  # a block that has all rows computes no line twice
        heights.add(round_up(height, stride))
    shares = {_evenly(block.chunks, most) for most in (4, 8, 12) if block.expand or not block.project}
    tilings = [Tiling()]
    for rows, chunks in itertools.product(sorted(heights), (0, *sorted(shares - {block.chunks}))):
        teams = {min(chunks, 4)} if chunks else {_evenly(block.chunks, most) for most in (2, 3, 4, 6, 8, 12, 16)} | {4}
        for warps, resident in itertools.product(sorted(teams), (12, 16)):
            tiling = Tiling(rows, warps, chunks, resident)
            if warps <= resident and block.shared_bytes(tiling) + STATIC_BYTES <= target.shared_bytes:
                tilings.append(tiling)
    return tilings


def cycles(block: Block, tiling: Tiling, batch: int, target: Target) -> float:
    """Of block.cu alone."""
    project = None if tiling.chunks else block.project
    chunks, bands, warps = tiling.chunks or block.chunks, tiling.rows // block.window.stride_y, tiling.warps
    lines = len(block.staged_lines(tiling.rows))
    shared = _COSTS.warp * warps + _COSTS.copy * (lines * block.in_chunks(tiling) + (0 if project else chunks * bands))
    slots, instructions = _chunk_slots(block, lines, bands)
    total, longest = shared + chunks * slots, shared / warps + ceil_div(chunks, warps) * slots
    latency = _COSTS.latency
    if project:
        projection, steps = Projection(project), ceil_div(chunks, 2)
        finishing = 8 * projection.column_tiles * _finish_slots(project) + 30
        tile = finishing + steps * (2 * projection.column_tiles * _PRODUCT + _COSTS.step)
        total += projection.chunks * bands * tile
        longest += projection.turns(bands, warps)[0] * tile
        instructions += finishing + 12 * min(steps, 8)
        latency += _COSTS.step_latency * ceil_div(projection.chunks, warps) * steps
    lacking = _COSTS.registers + _more_registers(block) - 512 // ceil_div(tiling.blocks * warps, 4)
    slowness = 1 + _COSTS.uncached * min(max(instructions / _CACHED_INSTRUCTIONS - 1, 0), 1)
    slowness *= 1 + _COSTS.spill * max(lacking, 0)

    def wave(blocks: int) -> float:
        return math.hypot(latency + slowness * _COSTS.lone_slot * longest, slowness * _COSTS.slot * blocks * total / 4)

    resident = min(tiling.blocks, target.shared_bytes // (block.shared_bytes(tiling) + 2**10))
    waves, rest = divmod(ceil_div(block.blocks(tiling, batch), target.processors), resident)
    own = max(waves * wave(resident) + (wave(rest) if rest else 0), _COSTS.block * block.blocks(tiling, batch))
    moved = _traffic(block.layers[0], project or block.depthwise) * batch / target.processors
    return _COSTS.launch + math.hypot(own, _COSTS.byte * moved)


def _chunk_slots(block: Block, lines: int, bands: int) -> tuple[float, float]:
    """And the instructions of the kernel so far."""
    window, depth = block.window, ceil_div(block.depth, 16)
    products = (4 * lines, depth), (4 * bands, (window.kernel_height + 2 * (window.stride_y - 1)) * block.words)
    line = 16 * _finish_slots(block.expand) + depth if block.expand else 9
    others = lines * (line + 4 + 8 * block.words) + bands * (16 * _finish_slots(block.depthwise) + 4) + 70
    slots = sum(count * (halves // 2 * _PRODUCT + halves % 2 * _HALF_PRODUCT) for count, halves in products)
    return others + slots, 300 + others + sum(count * ceil_div(halves, 2) for count, halves in products)


def _finish_slots(layer: Layer) -> float:
    """For each value."""
    epilogue = layer.op.epilogue
    functions = [each for each in (epilogue.activation, epilogue.hinge, epilogue.table) if each is not None]
    stages = sum(5.5 if isinstance(each, Hinge) else 2 for each in functions) + (6 if epilogue.residual else 0)
    return _scaling_slots(layer) + stages + 0.7


def _scaling_slots(layer: Layer) -> int:
    shortest = shortest_rounding(layer.op, layer.x_dtype)
    if isinstance(shortest, FloatRequantize):
        return shortest.steps + shortest.tests_sign
    return 1 if shortest else 4


def _more_registers(block: Block) -> int:
    expansion = 8 + 4 * ceil_div(block.depth, 32) + 4 * _scaling_slots(block.expand) if block.expand else 0
    return expansion + 4 * _scaling_slots(block.depthwise) + 24 * (block.words - 1)


def layer_cycles(layer: Layer, batch: int, target: Target) -> float:
    """As a kernel of its own."""
    if tiling := wgmma_cost.best_wgmma_tiling(layer, batch, target):
        layout = Layout(layer.op.window, 1, tiling, target)
        return _COSTS.wgmma * wgmma_cost.clocks(wgmma_cost.work_of(layer, batch, target), layout)
    if not layer.op.is_depthwise:
        return _COSTS.mma * convolution.estimate(
            layer, convolution.choice(layer, batch, target).tilings[0], batch, target
        )
    window, share = layer.op.window, batch / target.processors
    products = _COSTS.tap_slot * window.kernel_height * ceil_div(window.kernel_width, 4) * window.stride_x
    slots = (products + _COSTS.finish_slot * _finish_slots(layer)) * math.prod(window.output_shape) / 128
    return _COSTS.launch + share * math.hypot(slots, _COSTS.byte * _traffic(layer, layer))


def _traffic(first: Layer, last: Layer) -> int:
    return math.prod(first.op.window.input_shape) + math.prod(last.op.window.output_shape)


def _evenly(count: int, most: int) -> int:
    """The size of the fewest equal parts."""
    return ceil_div(count, ceil_div(count, most))
