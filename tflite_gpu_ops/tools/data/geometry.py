"""Where a picture lies in a model's input."""

from typing import NamedTuple

import torch

from .preprocessing import Preprocessing

LETTERBOX_GREY = 114

Box = tuple[float, float, float, float]  # left, top, right, bottom


class Geometry(NamedTuple):
    """In pixels, input_x = picture_x * scale_x + offset_x. A crop's offsets are negative."""

    height: int  # of the upright picture
    width: int
    input_height: int
    input_width: int
    scale_x: float
    scale_y: float
    offset_x: float
    offset_y: float

    def to_picture(self, points: torch.Tensor) -> torch.Tensor:
        """From the input's pixels to the picture's, unclipped. Along the last axis, x and y alternate."""
        pairs = points.unflatten(-1, (points.shape[-1] // 2, 2))
        x = (pairs[..., 0] - self.offset_x) / self.scale_x
        y = (pairs[..., 1] - self.offset_y) / self.scale_y
        return torch.stack([x, y], -1).flatten(-2)


class Span(NamedTuple):
    """Along one axis, the picture from `start` to `end` is resized to `length` pixels, after `padding` in the input."""

    picture: int
    start: float
    end: float
    input: int
    padding: int
    length: int

    @property
    def scale(self) -> float:
        return self.length / (self.end - self.start)

    @property
    def offset(self) -> float:
        return self.padding - self.start * self.scale


class Framing(NamedTuple):
    rows: Span
    columns: Span

    @property
    def box(self) -> Box:
        return self.columns.start, self.rows.start, self.columns.end, self.rows.end

    @property
    def geometry(self) -> Geometry:
        y, x = self
        return Geometry(y.picture, x.picture, y.input, x.input, x.scale, y.scale, x.offset, y.offset)


def framing(picture: tuple[int, int], size: tuple[int | None, int | None], preprocessing: Preprocessing) -> Framing:
    """Both sizes are a height and a width. The input's is None along a free axis."""
    crop = preprocessing.crop
    # A free size keeps the picture's proportions.
    zoom = next((wanted / own for own, wanted in zip(picture, size, strict=True) if wanted), crop or 1)
    axes = [(own, wanted or max(round(zoom * own), 1)) for own, wanted in zip(picture, size, strict=True)]
    if crop:
        share = crop * min(own / wanted for own, wanted in axes)
        return Framing(*(_cropped(own, wanted, share, preprocessing.resize) for own, wanted in axes))
    if preprocessing.letterbox:
        zoom = min(wanted / own for own, wanted in axes)
        return Framing(*(_letterboxed(own, wanted, zoom) for own, wanted in axes))
    return Framing(*(Span(own, 0, own, wanted, 0, wanted) for own, wanted in axes))


def _cropped(own: int, wanted: int, share: float, library: str) -> Span:
    margin = max(own - share * wanted, 0) / 2
    if library != "pillow":  # the others crop at whole pixels; this is tf.image.central_crop's rounding
        margin = int(margin)
    return Span(own, margin, own - margin, wanted, 0, wanted)


def _letterboxed(own: int, wanted: int, zoom: float) -> Span:
    """As in Ultralytics' LetterBox, an odd pixel of padding goes to the end."""
    length = max(round(own * zoom), 1)
    return Span(own, 0, own, wanted, (wanted - length) // 2, length)
