"""Finds the images and sounds in folders. What cannot be looked into is an error, never left out."""

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

_IMAGES = (
    *(".apng", ".avif", ".bmp", ".dcm", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".jxl", ".pbm", ".pcx", ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga", ".tif", ".tiff", ".webp"),
)


def class_folders(root: Path) -> dict[str, list[str]]:
    """The sorted files of each folder in `root`, by their paths from `root`: images, or sounds if those are more."""
    entries = _entries(root)
    real_root = root.resolve()
    above = {real_root, *real_root.parents}
    folders = {x.name: sorted(_files(root, x.name, set(above), _is_sample)) for x in entries if x.is_dir()}
    sounds = sum(is_sound(name) for names in folders.values() for name in names)
    images = sum(map(len, folders.values())) - sounds
    is_wanted, kind = (is_sound, "sound") if sounds > images else (is_image, "image")
    if loose := sum(not entry.is_dir() and is_wanted(entry.name) for entry in entries):
        warnings.warn(f"{loose} {kind}(s) in {root} itself have no class, and are left out", stacklevel=1)
    if sounds and images:
        warnings.warn(f"{root} has {images:,} image(s) and {sounds:,} sound(s); the {kind}s are taken", stacklevel=1)
    return {folder: list(filter(is_wanted, names)) for folder, names in folders.items()}


def pictures_in(root: Path) -> list[str]:
    """The sorted images in `root` and in the folders below it, by their paths from `root`."""
    return files_in(root, is_image)


def sounds_in(root: Path) -> list[str]:
    return files_in(root, is_sound)


def files_in(root: Path, is_wanted: Callable[[str], bool]) -> list[str]:
    return sorted(name.removeprefix("./") for name in _files(root, ".", set(root.resolve().parents), is_wanted))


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
        if entry.is_symlink() and not _is_sample(entry.name) and not os.path.exists(entry):
            raise ValueError(f"{entry.path} is a link to something that cannot be read; mend it or remove it")
    return entries


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir"))


def _is_sample(name: str) -> bool:
    return is_image(name) or is_sound(name)


def is_sound(name: str) -> bool:
    return name.lower().endswith((".wav", ".wave"))


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGES)
