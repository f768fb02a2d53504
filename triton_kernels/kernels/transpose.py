"""Tiles of NCHW images, and the kernel that moves images between that layout and channels-last."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input
from .matrix import below


@triton.jit(do_not_specialize=["samples"])
def kernel(x: tl.tensor, y: tl.tensor, samples: int, C: tl.constexpr) -> None:
    row = program(C) // C.chunks * C.block_rows + tl.arange(0, C.block_rows)[:, None]
    channel = program(C) % C.chunks * C.block_columns + tl.arange(0, C.block_columns)[None, :]
    mask = (row < as_index(samples, C) * C.places) & below(channel, C.channels, C.block_columns)
    nchw = nchw_offsets(row, channel, C.places, C.channels)
    nhwc = _lined_up(row * C.channels + channel, C.channels)
    wait_for_input(C)
    if C.to_nchw:
        tile = tl.reshape(tl.load(x + nhwc, _lined_up(mask, C.channels)), mask.shape)
        tl.store(y + nchw, by_channel(tile, C.places), by_channel(mask, C.places))
    else:
        tile = by_row(tl.load(x + nchw, by_channel(mask, C.places)), C.block_rows, C.block_columns)
        tl.store(y + nhwc, _lined_up(tile, C.channels), _lined_up(mask, C.channels))


@triton.jit
def nchw_offsets(row: tl.tensor, channel: tl.tensor, places: tl.constexpr, channels: tl.constexpr) -> tl.tensor:
    """In the order of `by_channel`. A row is one of the `places` pixels of one image."""
    row, channel = tl.trans(row), tl.trans(channel)
    return _lined_up(row // places * (places * channels) + row % places + channel * places, places)


@triton.jit
def by_channel(tile: tl.tensor, places: tl.constexpr) -> tl.tensor:
    """A tile of [rows, channels] in the order of an NCHW image's memory."""
    return _lined_up(tl.trans(tile), places)


@triton.jit
def by_row(tile: tl.tensor, rows: tl.constexpr, channels: tl.constexpr) -> tl.tensor:
    """The inverse of `by_channel`."""
    return tl.trans(tl.reshape(tile, (channels, rows)))


@triton.jit
def _lined_up(tile: tl.tensor, run: tl.constexpr) -> tl.tensor:
    """In runs of an odd length Triton sees no contiguous axis, and may lay lanes across them. A flat tile has one."""
    if run % 2 == 1:
        return tl.ravel(tile)
    else:
        return tile
