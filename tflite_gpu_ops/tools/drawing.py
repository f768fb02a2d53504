"""Draws boxes, masks, keypoints and classes on a picture. Each function gives a new RGB picture."""

import colorsys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..files import whole_file
from .data.labels import is_background

Colour = tuple[int, int, int]

_SMALLEST_SIDE = 224  # a smaller picture is enlarged, so that text fits
_LONGEST_NAME = 40
_MOST_NAMES = 12  # in a mask's legend
_GOLDEN_ANGLE = 0.381966  # in turns; steps of this size round the hues keep neighbouring classes apart


class _Canvas:
    """Coordinates are in the pixels of the picture that was given."""

    def __init__(self, picture: Image.Image) -> None:
        self.zoom = -(-_SMALLEST_SIDE // max(picture.size)) if max(picture.size) < _SMALLEST_SIDE / 2 else 1
        size = picture.width * self.zoom, picture.height * self.zoom
        self.picture = picture.convert("RGB").resize(size, Image.Resampling.NEAREST)
        self.picture.info.clear()  # a colour profile or a transparent colour may be for another mode
        self.pen = ImageDraw.Draw(self.picture)
        self.line_width = max(round(sum(size) / 600), 2)
        self.line_height = max(round(sum(size) / 60), 15)
        self.font = ImageFont.load_default(0.8 * self.line_height)

    def placed(self, *coordinates: float) -> list[float]:
        """Points that are far outside are drawn at the edge."""
        limits = self.picture.size * (len(coordinates) // 2)
        return [min(max(x * self.zoom, 0), limit - 1) for x, limit in zip(coordinates, limits, strict=True)]

    def tag(self, left: float, top: float, text: str, ground: Colour) -> None:
        """Text on a coloured ground, moved into the picture. The place is in the canvas's own pixels."""
        margin = self.line_height / 5
        width = self.pen.textlength(text, self.font) + 2 * margin
        left = max(min(left, self.picture.width - width), 0)
        top = max(top, 0)
        self.pen.rectangle((left, top, left + width, top + self.line_height), ground)
        ink = "black" if np.dot(ground, (0.3, 0.59, 0.11)) > 125 else "white"
        self.pen.text((left + margin, top + self.line_height / 2), text, ink, self.font, "lm")


def draw_boxes(picture: Image.Image, detections: Sequence[Mapping[str, Any]]) -> Image.Image:
    """The detections are records, the best first. It is drawn last, so that nothing covers it."""
    canvas = _Canvas(picture)
    for found in reversed(detections):
        left, top, right, bottom = canvas.placed(*found["box"])
        box = left, top, max(left, right), max(top, bottom)
        canvas.pen.rectangle(box, outline=colour_of(found["class"]), width=canvas.line_width)
    for found in reversed(detections):
        left, top = canvas.placed(*found["box"][:2])
        text = f"{shortened(found['label'])} {found['score']:.2f}"
        canvas.tag(left, top - canvas.line_height, text, colour_of(found["class"]))
    return canvas.picture


def draw_mask(picture: Image.Image, mask: np.ndarray, name: Callable[[int], str]) -> Image.Image:
    """`mask` has a class for each pixel, or -1. The background is left as it is."""
    numbers, places, areas = np.unique(mask, return_inverse=True, return_counts=True)
    is_shown = np.array([n > 0 or (n == 0 and name(0) != "0" and not is_background(name(0))) for n in numbers.tolist()])
    palette = np.array([(*colour_of(n), 140 * shown) for n, shown in zip(numbers, is_shown, strict=True)], np.uint8)
    canvas = _Canvas(picture)
    tint = Image.fromarray(palette[places.reshape(mask.shape)]).resize(canvas.picture.size, Image.Resampling.NEAREST)
    canvas.picture.paste(tint, mask=tint)
    largest = [place for place in np.argsort(-areas, kind="stable") if is_shown[place]][:_MOST_NAMES]
    for line, place in enumerate(largest):
        text = f"{shortened(name(int(numbers[place])))} {areas[place] / mask.size:.1%}"
        canvas.tag(0, line * canvas.line_height, text, colour_of(numbers[place]))
    return canvas.picture


def draw_keypoints(
    picture: Image.Image, poses: Sequence[Mapping[int, Sequence[float]]], limbs: Sequence[tuple[int, int]]
) -> Image.Image:
    """Each pose has the x and y of the keypoints that were seen, by their numbers."""
    canvas = _Canvas(picture)
    radius = 1.5 * canvas.line_width
    for number, pose in enumerate(poses):
        for start, end in limbs:
            if start in pose and end in pose:
                canvas.pen.line(canvas.placed(*pose[start], *pose[end]), colour_of(number), canvas.line_width)
        for point in pose.values():
            x, y = canvas.placed(*point)
            canvas.pen.ellipse((x - radius, y - radius, x + radius, y + radius), "white", "black")
    return canvas.picture


def draw_classes(picture: Image.Image, classes: Sequence[tuple[str, float]]) -> Image.Image:
    """Labels and their scores, the best first."""
    canvas = _Canvas(picture)
    for line, (label, score) in enumerate(classes):
        canvas.tag(0, line * canvas.line_height, f"{shortened(label)} {score:.3g}", (32, 32, 32))
    return canvas.picture


def save_picture(picture: Image.Image, path: Path) -> None:
    with whole_file(path) as file:
        picture.save(file, Image.registered_extensions().get(path.suffix.lower(), "PNG"))


def colour_of(number: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(number * _GOLDEN_ANGLE % 1, 0.85, 255)
    return round(red), round(green), round(blue)


def shortened(name: str, longest: int = _LONGEST_NAME) -> str:
    """A name from a file, as one short line."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= longest else name[: longest - 3] + "..."
