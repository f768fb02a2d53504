"""The transforms on either side of Winograd's 36 matrix products. Between them all is float32."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input, widened
from .convolution import result_offsets, store_directly
from .epilogue import finish, load_epilogue


@triton.jit(do_not_specialize=["samples"])
def spread(x: tl.tensor, y: tl.tensor, samples: int, C: tl.constexpr) -> None:
    """From patches of images, or from filters, to 36 cells a tile."""
    side: tl.constexpr = len(C.matrix[0])
    channel, tile = _channel_and_tile(C.channels, C)
    image, top, left, is_tile = _locate(tile, samples, C)
    top, left = top - C.pad_top, left - C.pad_left
    pitch: tl.constexpr = 1 if C.input_is_nchw else C.channels
    if C.input_is_nchw:
        x += ((image * C.channels + channel) * C.height + top) * C.width + left
    else:
        x += ((image * C.height + top) * C.width + left) * C.channels + channel
    wait_for_input(C)

    patch = ()
    for down in tl.static_range(side):
        for right in tl.static_range(side):
            inside = is_tile & ((top + down).to(tl.uint32) < C.height) & ((left + right).to(tl.uint32) < C.width)
            patch += (widened(tl.load(x + (down * C.width + right) * pitch, inside, 0)),)
    cells = _mixed(_mixed(patch, C.matrix), C.matrix)
    for cell in tl.static_range(36):
        tl.store(y + (tile * C.tile_stride + channel) + cell * C.cell_stride, cells[cell], is_tile)


@triton.jit(do_not_specialize=["samples"])
def gather(
    x: tl.tensor,
    other: tl.tuple,
    y: tl.tensor,
    words: tl.tensor,
    samples: int,
    weights: tl.tensor,
    bias: tl.tensor,
    products: tl.tensor,
    C: tl.constexpr,
) -> None:
    """From 36 products to 4x4 results. The transforms smear an infinity over its tile, so such tiles are done anew."""
    channel, tile = _channel_and_tile(C.out_channels, C)
    image, top, left, is_tile = _locate(tile, samples, C)
    corner = (image * C.out_height + top) * C.out_width + left
    constants = load_epilogue(words, channel, C)
    wait_for_input(C)

    cells = ()
    for cell in tl.static_range(36):
        cells += (tl.load(products + (tile * 36 + cell) * C.out_channels + channel, is_tile, 0),)
    results, zero = _mixed(_mixed(cells, C.matrix), C.matrix), tl.zeros((C.block,), tl.float32)
    for cell in tl.static_range(16):
        zero += results[cell] * 0

    if tl.sum(zero) == 0:
        if bias is not None:
            zero = widened(tl.load(bias + channel))
        if C.output_is_nchw:  # a tile's line lies together, and is stored so
            first, across = result_offsets(corner, channel, C)[:, None], tl.arange(0, 4)[None, :]
            for down in tl.static_range(4):
                stored = (is_tile & (top + down < C.out_height))[:, None] & (left[:, None] + across < C.out_width)
                offset, line = first + down * C.out_width + across, _line(results, 4 * down) + zero[:, None]
                tl.store(y + offset, finish(line, constants, words, other, offset, stored, C), stored)
        else:
            for cell in tl.static_range(16):
                stored = is_tile & (top + cell // 4 < C.out_height) & (left + cell % 4 < C.out_width)
                offset = result_offsets(corner + (cell // 4 * C.out_width + cell % 4), channel, C)
                tl.store(y + offset, finish(results[cell] + zero, constants, words, other, offset, stored, C), stored)
    else:
        for pixel in range(16):
            is_row = is_tile & (top + pixel // 4 < C.out_height) & (left + pixel % 4 < C.out_width)
            row = corner + (pixel // 4 * C.out_width + pixel % 4)
            store_directly(x, other, y, words, weights, bias, row, channel, is_row, is_tile, C)


@triton.jit
def _channel_and_tile(channels: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Successive lanes take a run of tiles, and then the same ones of the next channel."""
    index = program(C) * C.block + tl.arange(0, C.block)
    return index // C.run % channels, index // (C.run * channels) * C.run + index % C.run


@triton.jit
def _line(cells: tl.tuple, first: tl.constexpr) -> tl.tensor:
    """Four cells as the columns of one tensor."""
    pairs = tl.join(tl.join(cells[first], cells[first + 2]), tl.join(cells[first + 1], cells[first + 3]))
    return tl.reshape(pairs, (cells[0].shape[0], 4))


@triton.jit
def _locate(tile: tl.tensor, samples: int, C: tl.constexpr) -> tl.tuple:
    image = tile // (C.tiles_down * C.tiles_across)
    top, left = tile // C.tiles_across % C.tiles_down * 4, tile % C.tiles_across * 4
    return image, top, left, image < as_index(samples, C) * C.images


@triton.jit
def _mixed(cells: tl.tuple, matrix: tl.constexpr) -> tl.tuple:
    """The transpose of matrix @ cells, which are in row order."""
    columns: tl.constexpr = len(cells) // len(matrix[0])
    result = ()
    for column in tl.static_range(columns):
        for row in tl.static_range(len(matrix)):
            total = tl.zeros_like(cells[0])
            for k in tl.static_range(len(matrix[0])):
                if matrix[row][k] != 0:
                    total += cells[k * columns + column] * matrix[row][k]
            result += (total,)
    return result
