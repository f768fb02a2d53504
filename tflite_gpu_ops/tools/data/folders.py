"""Finds the images in a folder of class folders. What cannot be looked into is an error, never left out."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

_IMAGES = (
    *(".apng", ".avif", ".bmp", ".dcm", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".jxl", ".pbm", ".pcx", ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga", ".tif", ".tiff", ".webp"),
)


def class_folders(root: Path) -> dict[str, list[str]]:
    """The sorted images of each folder in `root`, by their paths from `root`."""
    entries = _entries(root)
    if loose := sum(not entry.is_dir() and _is_image(entry.name) for entry in entries):
        warnings.warn(f"{loose} image(s) in {root} itself have no class, and are left out", stacklevel=1)
    real_root = root.resolve()
    above = {real_root, *real_root.parents}
    return {entry.name: sorted(_images(root, entry.name, set(above))) for entry in entries if entry.is_dir()}


def pictures_in(root: Path) -> list[str]:
    """The sorted images in `root` and in the folders below it, by their paths from `root`."""
    return sorted(name.removeprefix("./") for name in _images(root, ".", set(root.resolve().parents)))


def _images(root: Path, folder: str, seen: set[Path]) -> Iterator[str]:
    """Follows links. `seen` keeps one that leads back from counting images again."""
    waiting = [folder]
    while waiting:
        folder = waiting.pop()
        real = (root / folder).resolve()
        if real in seen:
            continue
        seen.add(real)
        for entry in _entries(root / folder):
            if entry.is_dir():
                waiting.append(f"{folder}/{entry.name}")
            elif _is_image(entry.name):
                yield f"{folder}/{entry.name}"


def _entries(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry for entry in listing if not _is_hidden(entry.name)), key=lambda entry: entry.name)
    except OSError as error:
        raise ValueError(f"cannot read the folder {folder}: {error.strerror}") from None
    for entry in entries:
        # A broken link with an image's name is counted as unreadable. Any other may stand for a whole folder.
        if entry.is_symlink() and not _is_image(entry.name) and not os.path.exists(entry):
            raise ValueError(f"{entry.path} is a link to something that cannot be read; mend it or remove it")
    return entries


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir"))


def _is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGES)
