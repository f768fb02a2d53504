"""From image files and pixels to a model's input."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from ...runtime.tensor_info import TensorInfo

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def names_pixel_values(options: argparse.Namespace) -> bool:
    return bool(options.pixel_range or options.mean or options.std)


class ImageReader:
    def __init__(self, info: TensorInfo, options: argparse.Namespace) -> None:
        self.shape, self.crop, self.interpolation = info.shape, options.crop, options.interpolation.upper()
        self.height, self.width, self.channels, self.channels_first = _layout(info)
        self._table = _values(info, self.channels, options)  # [pixel, channel]

    def read(self, path: Path | str) -> np.ndarray:
        """Turned upright, resized, and in the input's shape and dtype."""
        try:
            with Image.open(path) as image:
                ImageOps.exif_transpose(image, in_place=True)
                pixels = np.array(self._resized(image)).reshape(self.height, self.width, self.channels)
        except Image.UnidentifiedImageError:
            raise ValueError(f"{path} is not an image, a .npy file or a .npz file") from None
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
        return self.normalized(pixels.transpose(2, 0, 1) if self.channels_first else pixels).reshape(self.shape)

    def normalized(self, pixels: np.ndarray) -> np.ndarray:
        """Bytes in the input's own order of axes."""
        table = self._table
        if table.dtype.itemsize == 1 and (table[0, 0] + np.arange(256).astype(table.dtype) == table.T).all():
            return pixels.view(table.dtype) + table[0, 0]  # many times as fast as a look-up
        planes = pixels.reshape(-1, self.channels, self.height * self.width if self.channels_first else 1)
        return np.stack([table[:, n].take(planes[:, n]) for n in range(self.channels)], 1).reshape(pixels.shape)

    def _resized(self, image: Image.Image) -> Image.Image:
        if image.mode.startswith("I;16"):  # `convert` would clip these to 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        box = None
        if self.crop:
            zoom = self.crop * min(image.width / self.width, image.height / self.height)
            left, top = max(image.width - zoom * self.width, 0) / 2, max(image.height - zoom * self.height, 0) / 2
            box = left, top, image.width - left, image.height - top
        image = image if image.mode == _MODES[self.channels] else image.convert(_MODES[self.channels])
        return image.resize((self.width, self.height), Image.Resampling[self.interpolation], box)


def _values(info: TensorInfo, channels: int, options: argparse.Namespace) -> np.ndarray:
    pixels = torch.arange(256, dtype=torch.float64)[:, None].expand(256, channels)
    if not names_pixel_values(options) and info.dtype in (torch.uint8, torch.int8):
        return (pixels + torch.iinfo(info.dtype).min).to(info.dtype).numpy()
    if options.pixel_range and (options.mean or options.std):
        raise ValueError("pass --pixel-range, or --mean and --std, but not both")
    mean, std = (torch.tensor(x, dtype=torch.float64) for x in (options.mean or [0], options.std or [1]))
    if {len(mean), len(std)} - {1, channels} or not (std > 0).all():
        raise ValueError(f"--mean and --std take one value or {channels}, and --std only positive ones")
    # TensorFlow's are for pixels up to 255, and torchvision's for pixels up to 1.
    black, white = options.pixel_range or (0, 255 if max(mean.max(), std.max()) > 1 else 1)
    return info.quantize((black + pixels * (white - black) / 255 - mean) / std).numpy()


def _layout(info: TensorInfo) -> tuple[int, int, int, bool]:
    match info.shape:
        case (1, height, width, channels) | (height, width, channels) if channels in _MODES:
            return height, width, channels, False
        case (1, channels, height, width) if channels in _MODES:
            return height, width, channels, True
        case (1, height, width):
            return height, width, 1, False
    raise ValueError(f"input {info.name!r} has the shape {list(info.shape)}, which is no image; pass an array")
