"""Resizing. Where each output reads, and with what weights, is worked out here in the runtimes' own precision."""

import numpy as np

from ...ir.indexing import Shape
from ...ir.operations import Resize, Take
from ...quantization.affine import away
from ...quantization.profiles import BilinearRounding, Feature
from ..builder import Builder
from ..checks import require
from ..table import FLOAT, QUANTIZED, lowers, same
from .window import image_channels

_TYPES = same((*FLOAT, *QUANTIZED))
_FRACTION_BITS = {BilinearRounding.BITS_10: 20, BilinearRounding.BITS_11: 22}


@lowers(
    "RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions", [*_TYPES, *same(("bool", "int32", "uint16", "uint32"))]
)
def resize_nearest_neighbor(b: Builder) -> None:
    x, shape, places = b.input(0), _shape(b), []
    for size, out in zip(x.shape[1:3], shape[1:3], strict=True):
        at = (np.arange(out, dtype=np.float32) + 0.5 * b.options["HalfPixelCenters"]) * _step(b, size, out)
        places.append((away if b.options["AlignCorners"] else np.floor)(at).clip(0, size - 1).astype(np.int64))
    b.emit(Take(dict(enumerate(places, 1))), [x], shape)


@lowers("RESIZE_BILINEAR", "ResizeBilinearOptions", _TYPES)
def resize_bilinear(b: Builder) -> None:
    x, shape = b.input(0), _shape(b)
    has_scales = b.tensor(0).is_quantized and b.result.is_quantized
    b.profile.needs(Feature.INTEGERS_WITHOUT_A_SCALE, x.dtype.kind != "f" and not has_scales)
    blend = b.profile.blend(x.dtype)
    sizes = zip(x.shape[1:3], shape[1:3], strict=True)
    tables = tuple(part for size, out in sizes for part in _axis(b, blend, size, out))
    ties_away, lerps = blend == BilinearRounding.BITS_10, blend == BilinearRounding.LERP
    contracts = blend == BilinearRounding.CONTRACTED
    b.emit(Resize(tables, _FRACTION_BITS.get(blend, 0), ties_away, lerps, contracts), [x], shape)


def _axis(b: Builder, blend: BilinearRounding, size: int, out: int) -> tuple[np.ndarray, np.ndarray]:
    """The two neighbours of each output, and their weights."""
    is_centred, index, step = b.options["HalfPixelCenters"], np.arange(out, dtype=np.float32), _step(b, size, out)
    multiply_add = b.profile.processor.multiply_add
    if blend == BilinearRounding.BITS_10:
        span, count = (size - 1, out - 1) if b.options["AlignCorners"] and out > 1 else (size, out)
        whole_step = (1024 * span + count // 2) // count
        at = np.arange(out) * whole_step + (whole_step // 2 - 512) * is_centred
        lower, upper, one = at.clip(0) >> 10, at + 1023 >> 10, 1024
        weights = (at - 1024 * lower).astype(np.int32 if b.result.dtype.itemsize == 1 else np.int64)
    elif blend in (BilinearRounding.BITS_11, BilinearRounding.LERP):
        offset = step / np.float32(2) - np.float32(0.5)
        at = multiply_add(index, step, offset).clip(0, size - 1) if is_centred else index * step
        lower, upper, one = np.floor(at), np.floor(at) + 1, 1 if blend == BilinearRounding.LERP else 2048
        weights = at - lower if blend == BilinearRounding.LERP else np.rint(one * (at - lower)).astype(np.int32)
    else:
        at = multiply_add(index + 0.5, step, np.float32(-0.5)) if is_centred else index * step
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
