"""Decodes JPEGs on a GPU, with torchvision."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import ExifTags, Image

from ...errors import BackendError
from .pictures import DAMAGE
from .resizing import View

_END_OF_IMAGE = b"\xff\xd9"
_MOST_PIXELS = 1 << 25
_GREY_OR_YCBCR = [1], [1, 2, 3]  # the components' numbers


class Jpeg(NamedTuple):
    height: int  # as it is stored
    width: int
    orientation: int  # EXIF's

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)

    def upright_view(self, start: int) -> View:
        """For planes that were decoded to this place."""
        down, across = self.width, 1
        if self.orientation in (3, 4, 6, 7):
            start += (self.height - 1) * down
            down = -down
        if self.orientation in (2, 3, 7, 8):
            start += self.width - 1
            across = -across
        if self.orientation >= 5:
            down, across = across, down
        return View(start, down, across, self.height * self.width)


def read_baseline(path: Path | str) -> tuple[Jpeg, bytes] | None:
    """A whole baseline JPEG in grey or YCbCr. Any other file is Pillow's to decode, or to name what is wrong with it.

    The GPU's decoder would take a file that is cut short, and is slower than the workers on a progressive one.
    """
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            components = [component[0] for component in getattr(image, "layer", ())]
            is_rgb = len(components) == 3 and image.info.get("adobe_transform") == 0
            if components not in _GREY_OR_YCBCR or is_rgb or image.info.get("progressive"):
                return None
            if image.height * image.width > _MOST_PIXELS:
                return None
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            jpeg = Jpeg(image.height, image.width, int(orientation) if orientation in range(1, 9) else 1)
        content = Path(path).read_bytes()
    except DAMAGE:
        return None
    return (jpeg, content) if content.endswith(_END_OF_IMAGE) else None


def check_decoder(device: torch.device) -> None:
    """Afterwards a failure is a file's fault, and not the decoder's."""
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG")
    try:
        _decoded([torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)], 3, device)
    except (ImportError, RuntimeError) as error:
        raise BackendError(
            f"--decode gpu needs a CUDA build of torchvision (pip install 'tflite-gpu-ops[decode]'): {error}"
        ) from None


def decoded(files: Sequence[torch.Tensor], channels: int, device: torch.device) -> list[torch.Tensor | None]:
    """Each file as [channel, y, x], or None where the decoder refuses it."""
    try:
        return [*_decoded(files, channels, device)]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # one file fails them all
        if len(files) == 1:
            return [None]
    return [decoded([file], channels, device)[0] for file in files]


def _decoded(files: Sequence[torch.Tensor], channels: int, device: torch.device) -> list[torch.Tensor]:
    from torchvision.io import ImageReadMode, decode_jpeg

    if device.type == "cuda":  # the decoder has its own stream, and writes to memory that ours may still be using
        torch.cuda.current_stream(device).synchronize()
    return decode_jpeg(list(files), ImageReadMode.GRAY if channels == 1 else ImageReadMode.RGB, device=device)
