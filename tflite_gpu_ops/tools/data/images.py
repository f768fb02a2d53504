"""From image files to a model's input."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageOps

from ...runtime.model import Model
from .layout import MODES, image_layout
from .normalization import Normalization
from .preprocessing import Preprocessing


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

    def read(self, path: Path | str) -> np.ndarray:
        """The picture turned upright, resized, and in the input's axes and dtype."""
        try:
            with Image.open(path) as image:
                ImageOps.exif_transpose(image, in_place=True)
                pixels = np.atleast_3d(np.array(self._resized(self._in_mode(image))))
        except Image.UnidentifiedImageError:
            raise ValueError(f"{path} is not an image, a .npy file or a .npz file") from None
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
        if pixels.dtype != np.uint8:
            grey = pixels.clip(0, 255)  # some interpolations overshoot
            pixels = np.concatenate([grey, grey, grey, np.full_like(grey, 255)][: self._layout.channels], 2)
        shape = self._sample_shape(*pixels.shape[:2])
        return self._normalization(pixels.transpose(2, 0, 1) if self._layout.channels_first else pixels).reshape(shape)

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

    def _resized(self, image: Image.Image) -> Image.Image:
        crop, (height, width) = self._preprocessing.crop, self._size
        # A free size keeps the picture's proportions.
        zoom = height / image.height if height else width / image.width if width else crop or 1
        height = height or max(round(zoom * image.height), 1)
        width = width or max(round(zoom * image.width), 1)
        box = None
        if crop:
            share = crop * min(image.width / width, image.height / height)
            left = max(image.width - share * width, 0) / 2
            top = max(image.height - share * height, 0) / 2
            box = left, top, image.width - left, image.height - top
        return image.resize((width, height), Image.Resampling[self._preprocessing.interpolation.upper()], box)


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
