"""Finds the images and sounds in folders. What cannot be looked into is an error, never left out."""

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

_IMAGES = (
    *(".apng", ".avif", ".bmp", ".dcm", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".jxl", ".pbm", ".pcx", ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga", ".tif", ".tiff", ".webp"),
)


def class_folders(root: Path, takes_sounds: bool = False) -> dict[str, list[str]]:
    """The sorted images, or sounds, of each folder in `root`, by their paths from `root`."""
    is_wanted, kind = (is_sound, "sound") if takes_sounds else (is_image, "image")
    entries = _entries(root)
    if loose := sum(not entry.is_dir() and is_wanted(entry.name) for entry in entries):
        warnings.warn(f"{loose} {kind}(s) in {root} itself have no class, and are left out", stacklevel=1)
    real_root = root.resolve()
    above = {real_root, *real_root.parents}
    return {x.name: sorted(_files(root, x.name, set(above), is_wanted)) for x in entries if x.is_dir()}


def pictures_in(root: Path) -> list[str]:
    """The sorted images in `root` and in the folders below it, by their paths from `root`."""
    return sorted(name.removeprefix("./") for name in _files(root, ".", set(root.resolve().parents), is_image))


def _files(root: Path, folder: str, seen: set[Path], is_wanted: Callable[[str], bool]) -> Iterator[str]:
    """Follows links. `seen` keeps one that leads back from counting files again."""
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
            elif is_wanted(entry.name):
                yield f"{folder}/{entry.name}"


def _entries(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry for entry in listing if not _is_hidden(entry.name)), key=lambda entry: entry.name)
    except OSError as error:
        raise ValueError(f"cannot read the folder {folder}: {error.strerror}") from None
    for entry in entries:
        # A broken link with a sample's name is counted as unreadable. Any other may stand for a whole folder.
        if entry.is_symlink() and not (is_image(entry.name) or is_sound(entry.name)) and not os.path.exists(entry):
            raise ValueError(f"{entry.path} is a link to something that cannot be read; mend it or remove it")
    return entries


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir"))


def is_sound(name: str) -> bool:
    return name.lower().endswith((".wav", ".wave"))


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGES)
