"""The arithmetic of bilinear resizing in Pillow, TensorFlow and OpenCV, along one axis.

A new line of pixels is a weighted sum of a few old ones, its taps. No matrix product is used, so TF32 plays no part.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import PIL
import torch

from .geometry import Framing, Span

_PILLOW_VERSION = tuple(map(int, PIL.__version__.split(".")[:2]))
_PILLOW_BITS = 22
_OPENCV_BITS = 11

Lines = Callable[[int], torch.Tensor]  # the old line of each new one, for the tap of this number
Pass = Callable[[Lines, torch.Tensor], torch.Tensor]  # it also takes the weights, [tap, new line, 1]


class Taps(NamedTuple):
    used: np.ndarray  # the picture's lines that any tap reads
    places: np.ndarray  # [tap, new line], in `used`
    weights: np.ndarray  # [tap, new line]


class Library(NamedTuple):
    taps: Callable[[Span], tuple[np.ndarray, np.ndarray]]  # the picture's lines and their weights
    first_pass: Pass
    second_pass: Pass


@functools.lru_cache(1024)
def taps_of(span: Span, library: str) -> Taps:
    lines, weights = LIBRARIES[library].taps(span)
    used, places = np.unique(lines.ravel(), return_inverse=True)
    return Taps(used, places.reshape(lines.shape), weights)


def starts_vertically(frame: Framing, library: str) -> bool:
    """Pillow rounds between its passes, so their order shows. It depends on the version."""
    y, x = frame
    if library != "pillow" or y.length >= y.picture:
        return False
    if _PILLOW_VERSION >= (13, 0):
        return y.picture - y.length > 2 * (x.picture - x.length)
    return _PILLOW_VERSION >= (12, 2) and y.picture > 100 * x.picture


def _pillow_taps(span: Span) -> tuple[np.ndarray, np.ndarray]:
    """A triangle, which widens as the picture shrinks. Pillow keeps the ends of its box in float32."""
    start, end = np.float32(span.start), np.float32(span.end)
    scale = float(end - start) / span.length
    support = max(scale, 1.0)
    centres = float(start) + (np.arange(span.length) + 0.5) * scale
    first = (centres - support + 0.5).astype(np.int64).clip(min=0)
    stop = (centres + support + 0.5).astype(np.int64).clip(max=span.picture)
    lines = first + np.arange((stop - first).max())[:, None]
    heights = (1 - np.abs((lines - centres + 0.5) * (1 / support))).clip(min=0)
    heights[lines >= stop] = 0
    shares = heights / heights.cumsum(0)[-1]  # `sum` may add in another order
    return lines.clip(max=span.picture - 1), (shares * 2**_PILLOW_BITS + 0.5).astype(np.int32)


def _pillow_pass(lines: Lines, weights: torch.Tensor) -> torch.Tensor:
    total = lines(0) * weights[0]
    for tap in range(1, len(weights)):
        total.addcmul_(lines(tap), weights[tap])
    total += 1 << (_PILLOW_BITS - 1)
    total >>= _PILLOW_BITS
    return total.clamp_(max=255).to(torch.uint8)


def _neighbours(span: Span, centres: np.ndarray) -> np.ndarray:
    """The lines on each side of centres that are counted from the start of the span."""
    sides = np.floor(centres).astype(np.int64) + np.arange(2)[:, None]
    return (sides + int(span.start)).clip(int(span.start), int(span.end) - 1)


def _tensorflow_taps(span: Span) -> tuple[np.ndarray, np.ndarray]:
    half = np.float32(0.5)
    scale = np.float32(span.end - span.start) / np.float32(span.length)
    centres = (np.arange(span.length, dtype=np.float32) + half) * scale - half
    fractions = centres - np.floor(centres)
    return _neighbours(span, centres), np.stack([1 - fractions, fractions])


def _tensorflow_pass(lines: Lines, weights: torch.Tensor) -> torch.Tensor:
    """Each step is a launch of its own, since `torch.lerp` and a fused multiply-add round differently."""
    before = lines(0).float()
    return (lines(1) - before).mul_(weights[1]).add_(before)


def _opencv_taps(span: Span) -> tuple[np.ndarray, np.ndarray]:
    scale = 1 / (span.length / (span.end - span.start))
    centres = ((np.arange(span.length) + 0.5) * scale - 0.5).astype(np.float32)
    fractions = centres - np.floor(centres)
    weights = np.stack([1 - fractions, fractions]) * 2**_OPENCV_BITS
    return _neighbours(span, centres), weights.round().astype(np.int32)


def _opencv_first_pass(lines: Lines, weights: torch.Tensor) -> torch.Tensor:
    """OpenCV drops four bits here, so that the second pass multiplies 16-bit numbers."""
    total = (lines(0) * weights[0]).addcmul_(lines(1), weights[1])
    return (total >> 4).to(torch.int16)


def _opencv_second_pass(lines: Lines, weights: torch.Tensor) -> torch.Tensor:
    above = (lines(0) * weights[0]) >> 16
    below = (lines(1) * weights[1]) >> 16
    return ((above + below + 2) >> 2).to(torch.uint8)


LIBRARIES = {
    "pillow": Library(_pillow_taps, _pillow_pass, _pillow_pass),
    "tensorflow": Library(_tensorflow_taps, _tensorflow_pass, _tensorflow_pass),
    "opencv": Library(_opencv_taps, _opencv_first_pass, _opencv_second_pass),
}
