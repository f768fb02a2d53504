"""From image files to a model's input."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageColor, ImageOps

from ...runtime.model import Model
from .geometry import Framing, Geometry, framing
from .layout import MODES, image_layout
from .normalization import Normalization
from .preprocessing import Preprocessing

Picture = Path | str | Image.Image


class ImageBatch(NamedTuple):
    """The keys are positions among the pictures that were asked for."""

    inputs: list[torch.Tensor]  # for each run of pictures that have one size
    geometries: dict[int, Geometry]  # of those that were read
    failures: dict[int, str]


class ImageReader:
    def __init__(self, model: Model, position: int, preprocessing: Preprocessing) -> None:
        info = model.inputs[position]
        layout = image_layout(info)
        if layout is None:
            raise ValueError(f"input {info.name!r} has the shape {list(info.shape)}, which is no image; pass an array")
        self._layout, self._shape, self._preprocessing = layout, info.shape, preprocessing
        self._normalization = Normalization(model, position, preprocessing)
        self._background = ImageColor.getcolor(preprocessing.background, "RGBA")
        axes = layout.height_axis, layout.height_axis + 1
        # A converter writes 1 for a free size. None stands for that here.
        self._size = [
            None if axis in info.dynamic_axes and info.shape[axis] == 1 else info.shape[axis] for axis in axes
        ]
        if preprocessing.size:
            self._size = list(preprocessing.size)
            if not info.fits(self._sample_shape(*preprocessing.size)):
                raise ValueError(f"--size is for free axes, and input {info.name!r} has the shape {list(info.shape)}")

    def load(self, paths: Sequence[Picture]) -> ImageBatch:
        """The part of reading that a worker does."""
        arrays, batch = [], ImageBatch([], {}, {})
        for position, path in enumerate(paths):
            try:
                array, batch.geometries[position] = self.read_with_geometry(path)
                arrays.append(array)
            except ValueError as error:
                batch.failures[position] = str(error)
        batch.inputs.extend(torch.from_numpy(np.stack(list(run))) for _, run in itertools.groupby(arrays, np.shape))
        return batch

    def finish(self, batch: ImageBatch) -> ImageBatch:
        """The part of reading that the model's process does."""
        return batch

    def read(self, path: Picture) -> np.ndarray:
        """The picture turned upright, resized, and in the input's axes and dtype."""
        return self.read_with_geometry(path)[0]

    def read_with_geometry(self, path: Picture) -> tuple[np.ndarray, Geometry]:
        try:
            with path.copy() if isinstance(path, Image.Image) else Image.open(path) as image:
                ImageOps.exif_transpose(image, in_place=True)
                frame = framing((image.height, image.width), (self._size[0], self._size[1]), self._preprocessing)
                pixels = self._resized(self._in_mode(image), frame)
        except Image.UnidentifiedImageError:
            raise ValueError(f"{path} is not an image, a .npy file or a .npz file") from None
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
        if pixels.dtype != np.uint8:
            grey = pixels.clip(0, 255)  # some interpolations overshoot
            pixels = np.concatenate([grey, grey, grey, np.full_like(grey, 255)][: self._layout.channels], 2)
        shape = self._sample_shape(*pixels.shape[:2])
        values = self._normalization(pixels.transpose(2, 0, 1) if self._layout.channels_first else pixels)
        return values.reshape(shape), frame.geometry

    def _sample_shape(self, height: int, width: int) -> tuple[int, ...]:
        axis = self._layout.height_axis
        return *self._shape[:axis], height, width, *self._shape[axis + 2 :]

    def _in_mode(self, image: Image.Image) -> Image.Image:
        if image.mode.startswith(("I", "F")):  # `convert` would clip these to whole numbers up to 255
            pixels = _deep_pixels(image)
            if "transparency" in image.info:
                is_transparent = np.asarray(image) == image.info["transparency"]
                pixels[is_transparent] = ImageColor.getcolor(self._preprocessing.background, "L")
            return Image.fromarray(pixels)
        mode = MODES[self._layout.channels]
        if image.has_transparency_data and mode != "RGBA":
            image = self._on_background(image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)

    def _on_background(self, image: Image.Image) -> Image.Image:
        flat = Image.alpha_composite(Image.new("RGBA", image.size, self._background), image).convert("RGB")
        if np.ptp(image.getchannel("A").getextrema()) and not np.ptp(flat.getextrema(), axis=1).any():
            raise ValueError(
                f"it is drawn in {self._preprocessing.background} on a transparent ground; "
                "pass another colour as --background"
            )
        return flat

    def _resized(self, image: Image.Image, frame: Framing) -> np.ndarray:
        y, x = frame
        resampling = Image.Resampling[self._preprocessing.interpolation.upper()]
        pixels = np.atleast_3d(np.array(image.resize((x.length, y.length), resampling, frame.box)))
        bars = [(span.padding, span.input - span.length - span.padding) for span in frame]
        return np.pad(pixels, [*bars, (0, 0)], constant_values=114)


def _deep_pixels(image: Image.Image) -> np.ndarray:
    """Float pixels up to 255, from a grey picture of 16 or 32 bits. Only a 16-bit format states what white is."""
    pixels = np.asarray(image).astype(np.float32)
    low, high = pixels.min(), pixels.max()
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        if not 0 < high <= 255:
            return pixels / 257
    elif image.mode == "F" and low > -0.02 and high < 1.02:  # with room for a filter's overshoot
        return pixels * 255
    elif low >= 0 and high <= 255 and (image.mode == "I" or high > 16):
        return pixels
    raise ValueError(
        f"its pixels run from {low:.4g} to {high:.4g}, which does not say what is black and what is white; "
        "scale them, or pass an array"
    )
