"""Opens pictures upright, and in the channels that an input has."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageOps

Picture = Path | str | Image.Image

DAMAGE = OSError, SyntaxError, ValueError, Image.DecompressionBombError


@contextlib.contextmanager
def opened(picture: Picture, mode: str, background: str) -> Iterator[Image.Image]:
    """The upright picture in this mode, or in floats up to 255 if it is deep. A fault names the file."""
    try:
        with picture.copy() if isinstance(picture, Image.Image) else Image.open(picture) as image:
            ImageOps.exif_transpose(image, in_place=True)
            yield _in_mode(image, mode, background)
    except Image.UnidentifiedImageError:
        raise ValueError(f"{picture} is not an image, a .npy file or a .npz file") from None
    except DAMAGE as error:
        raise ValueError(f"{picture}: {getattr(error, 'strerror', None) or error}") from None


def upright_picture(picture: Picture, background: str = "black") -> Image.Image:
    """The picture in RGB, at its own size, to draw on."""
    with opened(picture, "RGB", background) as image:
        return image.convert("RGB")


def _in_mode(image: Image.Image, mode: str, background: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to whole numbers up to 255
        pixels = _deep_pixels(image)
        if "transparency" in image.info:
            is_transparent = np.asarray(image) == image.info["transparency"]
            pixels[is_transparent] = ImageColor.getcolor(background, "L")
        return Image.fromarray(pixels)
    if image.has_transparency_data and mode != "RGBA":
        image = _on_background(image.convert("RGBA"), background)
    return image if image.mode == mode else image.convert(mode)


def _on_background(image: Image.Image, background: str) -> Image.Image:
    flat = Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
    if np.ptp(image.getchannel("A").getextrema()) and not np.ptp(flat.getextrema(), axis=1).any():
        raise ValueError(f"it is drawn in {background} on a transparent ground; pass another colour as --background")
    return flat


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
