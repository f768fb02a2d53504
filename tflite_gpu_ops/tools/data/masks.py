"""Finds and reads the masks of a folder of pictures."""

import os
import unicodedata
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .folders import pictures_in

IGNORED = 255


def paired(data: Path, annotations: Path) -> tuple[list[str], list[str]]:
    """The pictures, and the mask of each. Their paths agree but for the extension, and maybe the letter case."""
    if not annotations.is_dir():
        raise ValueError(f"{annotations} is no folder of masks")
    masks = [name for name in pictures_in(annotations) if name.lower().endswith(".png")]
    pictures = _without_masks(pictures_in(data), masks, data, annotations)
    if not pictures:
        raise ValueError(f"{data} has no pictures")
    by_stem = defaultdict(list)
    for mask in masks:
        by_stem[_folded_stem(mask)].append(mask)
    found = [_mask_of(picture, by_stem.get(_folded_stem(picture), [])) for picture in pictures]
    if missing := [picture for picture, mask in zip(pictures, found, strict=True) if not mask]:
        more = f" and {len(missing) - 1:,} more picture(s)" if len(missing) > 1 else ""
        raise ValueError(f"{annotations} has no mask for {missing[0]}{more}; a mask is a .png of the same name")
    if spare := sorted({*masks} - {*found}):
        warnings.warn(f"{len(spare):,} mask(s), such as {spare[0]}, have no picture, and are left out", stacklevel=1)
    return pictures, found


def read_mask(path: Path) -> np.ndarray:
    """The numbers in a grey picture, or the indices of one with a palette."""
    try:
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            pixels = np.asarray(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the mask {path}: {getattr(error, 'strerror', None) or error}") from None
    if pixels.ndim == 2:
        return pixels.astype(np.uint8) if pixels.dtype == bool else pixels
    if pixels.shape[2] > 2 and (pixels[..., 1:3] != pixels[..., :1]).any():
        raise ValueError(f"the mask {path} has colours, which name no classes; save it with a palette, or as indices")
    return pixels[..., 0]


def _without_masks(pictures: list[str], masks: list[str], data: Path, annotations: Path) -> list[str]:
    """The masks may lie among the pictures, or in a folder below them."""
    if not annotations.resolve().is_relative_to(data.resolve()):
        return pictures
    below = annotations.resolve().relative_to(data.resolve())
    taken = {(below / mask).as_posix() for mask in masks}
    return [picture for picture in pictures if picture not in taken]


def _mask_of(picture: str, candidates: list[str]) -> str:
    stem = os.path.splitext(picture)[0]
    matches = [mask for mask in candidates if os.path.splitext(mask)[0] == stem] or candidates
    if len(matches) > 1:
        raise ValueError(f"the mask of {picture} may be {' or '.join(matches)}")
    return matches[0] if matches else ""


def _folded_stem(name: str) -> str:
    return unicodedata.normalize("NFC", os.path.splitext(name)[0]).casefold()
