"""From an image file to a model's input."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from ..runtime.tensor_info import TensorInfo

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_image(path: Path, info: TensorInfo, pixel_range: Sequence[float] | None) -> torch.Tensor:
    """Turned upright, stretched to the input's size, and in its shape and dtype."""
    height, width, channels, channels_first = _layout(path, info)
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except Image.UnidentifiedImageError:
        raise ValueError(f"{path} is not an image, a .npy file or a .npz file") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if image.mode.startswith("I;16"):  # `convert` would clip these to 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.array(image)).view(height, width, channels)
    pixels = (pixels.permute(2, 0, 1) if channels_first else pixels).reshape(info.shape)
    if pixel_range is None and info.dtype in (torch.uint8, torch.int8):
        return (pixels.int() + torch.iinfo(info.dtype).min).to(info.dtype)
    black, white = pixel_range or (0, 1)
    return info.quantize(black + pixels.double() * (white - black) / 255)


def _layout(path: Path, info: TensorInfo) -> tuple[int, int, int, bool]:
    match info.shape:
        case (1, height, width, channels) | (height, width, channels) if channels in _MODES:
            return height, width, channels, False
        case (1, channels, height, width) if channels in _MODES:
            return height, width, channels, True
        case (1, height, width):
            return height, width, 1, False
    raise ValueError(f"{path}: input {info.name!r} has the shape {list(info.shape)}, which is no image; pass an array")
