"""The transforms on either side of Winograd's 36 matrix products. Between them all is float32."""

import triton
import triton.language as tl

from .common import as_index, program, wait_for_input, widened
from .convolution import store_directly
from .epilogue import finish, load_epilogue


@triton.jit(do_not_specialize=["samples"])
def spread(x: tl.tensor, y: tl.tensor, samples: int, C: tl.constexpr) -> None:
    """From patches of images, or from filters, to 36 cells a tile."""
    side: tl.constexpr = len(C.matrix[0])
    index = program(C) * C.block + tl.arange(0, C.block)
    channel, tile = index % C.channels, index // C.channels
    image, top, left, is_tile = _locate(tile, samples, C)
    top, left = top - C.pad_top, left - C.pad_left
    x += ((image * C.height + top) * C.width + left) * C.channels + channel
    wait_for_input(C)

    patch = ()
    for down in tl.static_range(side):
        for right in tl.static_range(side):
            inside = is_tile & ((top + down).to(tl.uint32) < C.height) & ((left + right).to(tl.uint32) < C.width)
            patch += (widened(tl.load(x + (down * C.width + right) * C.channels, inside, 0)),)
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
    index = program(C) * C.block + tl.arange(0, C.block)
    channel, tile = index % C.out_channels, index // C.out_channels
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
        for cell in tl.static_range(16):
            stored = is_tile & (top + cell // 4 < C.out_height) & (left + cell % 4 < C.out_width)
            offset = (corner + (cell // 4 * C.out_width + cell % 4)) * C.out_channels + channel
            tl.store(y + offset, finish(results[cell] + zero, constants, words, other, offset, stored, C), stored)
    else:
        for pixel in range(16):
            is_row = is_tile & (top + pixel // 4 < C.out_height) & (left + pixel % 4 < C.out_width)
            row = corner + (pixel // 4 * C.out_width + pixel % 4)
            store_directly(x, other, y, words, weights, bias, row, channel, is_row, is_tile, C)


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
