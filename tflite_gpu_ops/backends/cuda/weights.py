"""Weights as the kernels load them."""

import numpy as np

from ...ir.operations import Convolution, Window
from ...ir.packed import pack_codes
from ..spec import ceil_div, round_up


def weight_offset(op: Convolution) -> int | None:
    """Tensor cores and dp4a take int8 weights. uint8 ones become int8 plus an offset, whose share is summed apart.

    This is the smallest offset that makes the weights fit, and zero too, which pads them. It must be an int8 itself.
    """
    least, most = min(int(op.weights.min()), 0), max(int(op.weights.max()), 0)
    offset = max(most - 127, 0) + min(least + 128, 0)
    return offset if most - least <= 255 and offset <= 127 else None


def gathered(window: Window, weights: np.ndarray, unit: int, multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """The weights with a column for every byte of every unit that the window touches, and those units' places.

    The places are padded to a `multiple` of bytes with the first unit, which is then read under weights of zero.
    """
    across, columns = touched_units(window, unit)
    matrix = np.zeros((window.out_channels, window.kernel_height, len(across) * unit), np.int16)
    matrix[:, :, columns] = weights.reshape(window.out_channels, window.kernel_height, -1)
    down = np.arange(window.kernel_height) * window.dilation_y - window.pad_top
    units = np.stack(np.meshgrid(down, across, indexing="ij"), -1).reshape(-1, 2).astype(np.int32)
    units = np.concatenate([units, np.repeat(units[:1], -len(units) % (multiple // unit), 0)])
    return matrix.reshape(window.out_channels, -1), units


def touched_units(window: Window, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """For one line of the window: where its units start, and where each of its bytes lies among theirs."""
    pixels = np.arange(window.kernel_width) * window.dilation_x - window.pad_left
    offsets = (pixels[:, None] * window.channels + np.arange(window.channels)).ravel()
    units, index = np.unique(offsets // unit, return_inverse=True)
    return units * unit, index * unit + offsets % unit


def lane_order(channels: int, column_tiles: int, piece: int) -> np.ndarray:
    """The channels of one lane after another, in whole chunks. Four lanes take pieces in turn."""
    padded = np.arange(round_up(channels, 8 * column_tiles))
    return padded.reshape(-1, 2 * column_tiles // piece, 4, piece).swapaxes(1, 2).ravel()


def permuted(
    matrix: np.ndarray, order: np.ndarray, offset: int, column_tiles: int, run: int, bits: int = 8
) -> np.ndarray:
    """In the order of the loads. Channel 2j + e of lane quarter q goes to column 2q + e of tile j."""
    chunks, steps = len(order) // (8 * column_tiles), ceil_div(matrix.shape[1], 4 * run)
    padded = np.zeros((chunks * 8 * column_tiles, steps * 4 * run), np.int16)
    padded[: len(matrix), : matrix.shape[1]] = matrix
    axes = chunks, 4, column_tiles // 2, 2, 2, steps, 4, run // 8, 8
    # chunk, q, pair of tiles, tile, e, step, quarter of the depth, half, byte
    return _packed((padded[order] - offset).astype(np.int8).reshape(axes).transpose(0, 5, 7, 2, 1, 4, 6, 3, 8), bits)


def in_nibbles(weights: np.ndarray) -> np.ndarray:
    """Each eight of the last axis take a word: the first four its low nibbles. See `from_nibbles` in bytes.cuh."""
    pairs = weights.reshape(-1, 2, 4).swapaxes(1, 2)
    return pack_codes(pairs, 4).reshape(*weights.shape[:-1], -1)


def _packed(weights: np.ndarray, bits: int) -> np.ndarray:
    """Each sixteen take 2 * bits bytes, which they fill from the top, as `unpack` of products.cuh expects."""
    fields = weights.reshape(-1, 8 // bits, 2 * bits).view(np.uint8) << (8 - bits)
    return np.bitwise_or.reduce([fields[:, at] >> (at * bits) for at in range(8 // bits)]).view(np.int8).ravel()
