"""Describes a launch of block.cu, and packs its weights."""

import functools
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ...ir.operations import Window
from ..spec import Argument, Call, Input, KernelSpec, LaunchSpec, ceil_div, round_up, slot_constants
from .layer import Layer
from .projection import Projection, by_chunks, in_one_buffer, tile_bytes
from .weights import in_nibbles

_MAX_EXPANDED_DEPTH = 256  # a warp keeps its share of those weights in registers
_MAX_KERNEL = 7


@dataclass(frozen=True)
class Tiling:
    rows: int = 0  # of the result, for each block; with none the layers run apart
    warps: int = 0
    chunks: int = 0  # of 16 channels, for each block; with none it takes all, and any projection too
    resident: int = 12  # warps of a processor, which share its registers

    @property
    def blocks(self) -> int:
        """Of a processor."""
        return max(self.resident // self.warps, 1)


@dataclass(frozen=True, eq=False)
class Block:
    expand: Layer | None
    depthwise: Layer
    project: Layer | None

    @classmethod
    def of(cls, layers: list[Layer]) -> "Block":
        *first, depthwise = layers[: len(layers) - (layers[-1].op.groups == 1)]
        return cls(first[0] if first else None, depthwise, layers[-1] if layers[-1] is not depthwise else None)

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in (self.expand, self.depthwise, self.project) if layer]

    @property
    def window(self) -> Window:
        return self.depthwise.op.window

    @property
    def is_served(self) -> bool:
        window, source = self.window, self.expand and self.expand.op.window
        if source and (source.dilation_y * source.dilation_x > 1 or self.depth > _MAX_EXPANDED_DEPTH):
            return False
        is_plain = window.dilation_y == window.dilation_x == 1 and window.stride_y == window.stride_x <= 2
        fits = max(window.kernel_height, window.kernel_width) <= _MAX_KERNEL and window.kernel_width > 1
        return is_plain and fits and not self.depthwise.op.epilogue.residual

    @property
    def chunks(self) -> int:
        return ceil_div(self.window.channels, 16)

    @property
    def gathers(self) -> bool:
        source = self.expand.op.window if self.expand else None
        return source is not None and not (source.is_pointwise and source.channels % 4 == 0)

    @functools.cached_property
    def columns(self) -> np.ndarray:
        """For each byte that is staged of the expansion's window, its place there, or else -1."""
        if not self.expand:
            return np.zeros(0, int)
        source = self.expand.op.window
        places = np.arange(source.taps * source.channels).reshape(source.kernel_height, -1)
        places = np.pad(places, ((0, 0), (0, places.shape[1] % 4 // 3)), constant_values=-1)
        return np.concatenate([part.ravel() for part in np.split(places, [places.shape[1] // 4 * 4], 1)])

    @property
    def depth(self) -> int:
        return len(self.columns)

    @property
    def pitch(self) -> int:
        """Neighbouring images share the padding between them."""
        window, stride = self.window, self.window.stride_x
        return round_up(max(window.width + max(window.pads[2:]), window.out_width * stride), stride)

    @property
    def advance(self) -> int:
        """From one strip to the next."""
        return round_up(33 - self.window.kernel_width, self.window.stride_x)

    @property
    def words(self) -> int:
        """Of a line, under two neighbouring outputs, or with stride 2 under one."""
        return ceil_div(self.window.kernel_width + 2 - self.window.stride_x, 4)

    def staged_lines(self, rows: int) -> range:
        """A block that has all rows knows which of its lines are padding."""
        window = self.window
        lines = (rows - 1) * window.stride_y + window.kernel_height
        if rows < window.out_height:
            return range(lines)
        return range(window.pad_top, min(window.pad_top + window.height, lines))

    def in_chunks(self, tiling: Tiling) -> int:
        return ceil_div(self.depth, 16) or tiling.chunks or self.chunks

    def shared_bytes(self, tiling: Tiling) -> int:
        bands = tiling.rows // self.window.stride_y * tile_bytes(tiling.chunks or self.chunks)
        return bands + len(self.staged_lines(tiling.rows)) * tile_bytes(self.in_chunks(tiling))

    def blocks(self, tiling: Tiling, samples: int) -> int:
        window = self.window
        last = (samples * window.images - 1) * self.pitch + (window.out_width - 1) * window.stride_x
        parts = ceil_div(self.chunks, tiling.chunks or self.chunks)
        return (last // self.advance + 1) * ceil_div(window.out_height, tiling.rows) * parts


def spec(block: Block, tiling: Tiling) -> KernelSpec:
    window, chunks, staged = block.window, tiling.chunks or block.chunks, block.staged_lines(tiling.rows)
    layers = block.layers
    in_channels, out_channels = layers[0].op.window.channels, layers[-1].op.window.out_channels
    filters, filter_constants = _filters(block)
    constants: dict[str, Any] = asdict(window) | slot_constants(layers[-1].slot) | filter_constants
    constants |= {"expands": bool(block.expand), "gathers": block.gathers, "projects": bool(block.project)}
    constants |= {"stride": window.stride_x, "pitch": block.pitch, "advance": block.advance}
    constants["blocks"] = tiling.blocks
    constants["starts_early"] = chunks <= tiling.warps and tiling.rows <= 2
    constants |= {"rows": tiling.rows, "down": ceil_div(window.out_height, tiling.rows)}
    constants |= {"first_staged": staged.start, "staged": len(staged), "shared_bytes": block.shared_bytes(tiling)}
    constants |= {"chunks": chunks, "parts": ceil_div(block.chunks, chunks), "in_chunks": block.in_chunks(tiling)}
    constants |= {"in_channels": in_channels, "in_piece": math.gcd(16, in_channels), "is_ragged": False}
    constants |= {"out_channels": out_channels, "piece": layers[-1].alignment(out_channels)}

    in_order = np.arange(16 * block.chunks)
    parts = {"Depthwise": (replace(block.depthwise, splits_weights=True), in_order, np.zeros(0, np.int8))}
    if expand := block.expand:
        matrix = np.pad(expand.op.weights.reshape(window.channels, -1), ((0, 0), (0, 1)))[:, block.columns]
        parts["Expand"], constants["ExpandRests"] = by_chunks(expand, matrix, in_order, 2)
        constants["In"] = _source_geometry(expand.op.window)
    if block.project:
        own, parts["Project"] = Projection(block.project).packed(tiling.rows // window.stride_y, tiling.warps)
        constants |= own
    forms, words = in_one_buffer(parts)

    arguments: tuple[Argument, ...] = layers[0].x, Input(-1), layers[-1].y, words, Call.SAMPLES, filters
    only = LaunchSpec("block", arguments, constants | forms, functools.partial(block.blocks, tiling), tiling.warps)
    what = f"{len(layers)} layers in one kernel" if layers[1:] else "block-diagonal filters on tensor cores"
    return KernelSpec("block", f"{what}, on tiles of {tiling.rows}x{block.advance // window.stride_x} pixels", [only])


def _filters(block: Block) -> tuple[np.ndarray, dict[str, int]]:
    """As `Filter` loads them. A lane has a product's first column, or its second, a pixel or a row on."""
    weights, stride = block.depthwise.op.weights[..., 0], block.window.stride_x
    channels, height, width = weights.shape
    taps = np.zeros((16 * block.chunks, 2, height + 2 * (stride - 1), 4 * block.words), np.int16)
    taps[:channels, 0, :height, :width] = weights
    taps[:, 1] = np.roll(taps[:, 0], (0, 1) if stride == 1 else (2, 0), (1, 2))
    taps = taps.reshape(len(taps), 2, -1, 4)
    rest = taps - taps.clip(-128, 127)
    sets, units = np.stack([taps - rest, rest][: 1 + int(rest.any())]), taps.shape[2]
    orders = 2 if stride == block.words == 1 else 1
    pairs = ceil_div(units + orders - 1, 2)
    padded = np.zeros((len(sets), orders, len(taps), 2, 2 * pairs, 4), np.int8)
    for order in range(orders):
        padded[:, order, :, :, order : order + units] = sets
    # set, order, chunk, quarter, channel, column, pair, byte
    slots = padded.reshape(len(sets), orders, -1, 4, 4, 2, pairs, 8).transpose(2, 4, 0, 1, 6, 3, 5, 7).reshape(-1, 64)
    constants = {"line_words": block.words, "orders": orders, "pass": 4 if units <= 5 else 2}
    for channel in range(4):
        constants[f"rest_{channel}"] = sum(1 << int(unit) for unit in np.flatnonzero(rest[channel::4].any((0, 1, 3))))
    slots = np.pad(slots, ((0, 0), (0, 8)))
    if block.depthwise.weight_bits < 8:  # the kernel makes the second order from the first
        slots = in_nibbles(slots.reshape(-1, orders, pairs * 72)[:, 0])
    return slots, constants


def _source_geometry(window: Window) -> dict[str, int]:
    """Across, it is in bytes."""
    down = {name: getattr(window, name) for name in ("height", "kernel_height", "stride_y", "pad_top")}
    across = {
        "row_bytes": window.width,
        "run": window.kernel_width,
        "step": window.stride_x,
        "pad_left": window.pad_left,
    }
    return down | {name: pixels * window.channels for name, pixels in across.items()}
