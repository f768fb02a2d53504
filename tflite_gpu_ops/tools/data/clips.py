"""Reads a .wav file as one channel at a model's sample rate, and fits it to a length."""

import math
from pathlib import Path

import numpy as np

from ...limits import Limits

USUAL_RATE = 16_000
_LOUDEST = 16  # float files may pass full scale, but not by so much


def read_clip(path: Path, rate: int | None, limits: Limits) -> np.ndarray:
    """Full scale is 1. With no `rate` to resample to, only the usual one is taken."""
    import soundfile
    import soxr

    try:
        with path.open("rb") as file:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} cannot be read as sound: {error.error_string}") from None
    if not channels.size:
        raise ValueError(f"{path} holds no sound")
    if not (peak := np.abs(channels).max()) <= _LOUDEST:
        raise ValueError(f"{path} has a sample of {peak:g}, but full scale is 1")
    clip = channels.mean(1)
    if own_rate == (rate or USUAL_RATE):
        return clip
    if rate is None:
        raise ValueError(
            f"{path} has a sample rate of {own_rate} Hz, and the model does not state its own; "
            f"pass the model's as --sample-rate (most take {USUAL_RATE}), and clips are resampled to it"
        )
    limits.check_tensor(f"{path} at {rate} Hz", (math.ceil(len(clip) * rate / own_rate),), clip.itemsize)
    return soxr.resample(clip, own_rate, rate)


def padded(clip: np.ndarray, length: int) -> np.ndarray:
    """With silence after it, if it is shorter."""
    return np.pad(clip, (0, max(length - len(clip), 0)))


def loudest_part(clip: np.ndarray, length: int) -> np.ndarray:
    """Any stretch that holds a whole word is about as loud as the next, so the word is then moved to the middle."""
    energy = np.square(clip - clip.mean(), dtype=np.float64)
    totals = np.concatenate([[0], energy.cumsum()])
    start = int((totals[length:] - totals[:-length]).argmax())
    middle = int(totals.searchsorted((totals[start] + totals[start + length]) / 2))
    start = min(max(middle - length // 2, 0), len(clip) - length)
    return clip[start : start + length]
