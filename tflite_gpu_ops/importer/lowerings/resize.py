"""Resizing. Where each output reads, and with what weights, is worked out here in the runtimes' own precision."""

import functools

import numpy as np
import torch

from ...ir.meanings import Bilinear, Selection
from ...ir.operations import Shape
from ...quantization import fixed_point as fixed
from ...quantization.affine import away
from ...quantization.profiles import BilinearRounding, Feature
from ..builder import Builder, literal
from ..checks import require
from ..table import FLOAT, QUANTIZED, lowers, same
from .window import image_channels

_TYPES = same((*FLOAT, *QUANTIZED))
_FRACTION_BITS = {BilinearRounding.BITS_10: 20, BilinearRounding.BITS_11: 22}


@lowers("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions", _TYPES)
def resize_nearest_neighbor(b: Builder) -> None:
    x, shape, places = b.input(0), _shape(b), []
    for size, out in zip(x.shape[1:3], shape[1:3], strict=True):
        at = (np.arange(out, dtype=np.float32) + 0.5 * b.options["HalfPixelCenters"]) * _step(b, size, out)
        places.append((away if b.options["AlignCorners"] else np.floor)(at).clip(0, size - 1).astype(np.int64))

    def nearest(x: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        return x.index_select(1, rows).index_select(2, columns)

    b.define(b.formula(nearest, [x, *map(literal, places)], shape, meaning=Selection(dict(enumerate(places, 1)))))


@lowers("RESIZE_BILINEAR", "ResizeBilinearOptions", _TYPES)
def resize_bilinear(b: Builder) -> None:
    x, shape = b.input(0), _shape(b)
    has_scales = b.tensor(0).is_quantized and b.result.is_quantized
    b.profile.needs(Feature.INTEGERS_WITHOUT_A_SCALE, x.dtype.kind != "f" and not has_scales)
    blend, is_float = b.profile.blend(x.dtype), x.dtype.kind == "f"
    sizes = zip(x.shape[1:3], shape[1:3], strict=True)
    tables = tuple(part for size, out in sizes for part in _axis(b, blend, size, out))
    meaning = Bilinear(
        tables, _FRACTION_BITS.get(blend, 0), blend == BilinearRounding.BITS_10, blend == BilinearRounding.LERP
    )

    def blended(
        x: torch.Tensor, rows: torch.Tensor, downs: torch.Tensor, columns: torch.Tensor, acrosses: torch.Tensor
    ) -> torch.Tensor:
        if blend == BilinearRounding.LERP:
            left, right = (x.index_select(2, at) for at in columns)
            wide = left + (right - left) * acrosses[1][:, None]
            top, bottom = (wide.index_select(1, at) for at in rows)
            return top + (bottom - top) * downs[1][:, None, None]
        lines = [x.index_select(1, at) * weights[:, None, None] for at, weights in zip(rows, downs, strict=True)]
        if blend != BilinearRounding.FLOAT:  # floats are added in LiteRT's order
            lines = [lines[0] + lines[1]]
        terms = (line.index_select(2, columns[side]) * acrosses[side][:, None] for side in (0, 1) for line in lines)
        total = functools.reduce(torch.add, terms)
        if blend == BilinearRounding.FLOAT:
            return total if is_float else total + 0.5
        return fixed.shifted_away(total, 20) if blend == BilinearRounding.BITS_10 else total + 2**21 >> 22

    b.define(b.formula(blended, [x, *map(literal, tables)], shape, meaning=meaning))


def _axis(b: Builder, blend: BilinearRounding, size: int, out: int) -> tuple[np.ndarray, np.ndarray]:
    """The two neighbours of each output, and their weights."""
    is_centred, index, step = b.options["HalfPixelCenters"], np.arange(out, dtype=np.float32), _step(b, size, out)
    if blend == BilinearRounding.BITS_10:
        span, count = (size - 1, out - 1) if b.options["AlignCorners"] and out > 1 else (size, out)
        whole_step = (1024 * span + count // 2) // count
        at = np.arange(out) * whole_step + (whole_step // 2 - 512) * is_centred
        lower, upper, one = at.clip(0) >> 10, at + 1023 >> 10, 1024
        weights = (at - 1024 * lower).astype(np.int32 if b.result.dtype.itemsize == 1 else np.int64)
    elif blend in (BilinearRounding.BITS_11, BilinearRounding.LERP):
        at = (index * step + (step / np.float32(2) - np.float32(0.5))).clip(0, size - 1) if is_centred else index * step
        lower, upper, one = np.floor(at), np.floor(at) + 1, 1 if blend == BilinearRounding.LERP else 2048
        weights = at - lower if blend == BilinearRounding.LERP else np.rint(one * (at - lower)).astype(np.int32)
    else:
        at = (index + 0.5) * step - 0.5 if is_centred else index * step
        lower, upper, one = np.floor(at).clip(0), np.ceil(at), 1
        weights = at - lower
    return np.stack([lower, upper]).clip(0, size - 1).astype(np.int64), np.stack([one - weights, weights])


def _step(b: Builder, size: int, out: int) -> np.float32:
    corners = int(b.options["AlignCorners"] and out > 1)
    return np.float32(size - corners) / np.float32(out - corners)


def _shape(b: Builder) -> Shape:
    channels, (height, width) = image_channels(b), b.integers(1)
    require(min(height, width, *b.input(0).shape[1:3]) > 0, "an image must not be empty")
    shape = b.input(0).shape[0], height, width, channels
    b.limits.check_tensor("the result", shape, 8)  # the size of its sums
    return shape
