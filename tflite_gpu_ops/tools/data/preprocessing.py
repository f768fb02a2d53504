"""The user's choices of how files become a model's inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...runtime.model import Model


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The fields are the command line's options of the same names."""

    quantize: bool = False
    size: Sequence[int] | None = None
    crop: float | None = None
    letterbox: bool | None = None  # None leaves it to the task
    resize: str = "pillow"
    interpolation: str = "bilinear"
    decode: str = "cpu"
    background: str = "black"
    pixel_range: Sequence[float] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    features: Path | Model | None = None
    sample_rate: int | None = None
    frame_step: float | None = None  # in milliseconds

    def __post_init__(self) -> None:
        if self.resize not in ("pillow", "tensorflow", "opencv"):
            raise ValueError(f"--resize takes pillow, tensorflow or opencv, not {self.resize!r}")
        if self.decode not in ("cpu", "gpu"):
            raise ValueError(f"--decode takes cpu or gpu, not {self.decode!r}")
        if self.interpolation != "bilinear" and (self.resize != "pillow" or self.decode != "cpu"):
            raise ValueError(f"--interpolation {self.interpolation} needs --resize pillow and --decode cpu")
        if self.crop is not None and not 0 < self.crop <= 1:
            raise ValueError("--crop takes a share above 0 and at most 1")
        if self.crop and self.letterbox:
            raise ValueError("pass --crop or --letterbox, but not both")
        if self.pixel_range and (self.mean or self.std):
            raise ValueError("pass --pixel-range, or --mean and --std, but not both")
        if self.pixel_range and self.pixel_range[0] == self.pixel_range[1]:
            raise ValueError("--pixel-range needs different values for black and white")
        if self.std and min(self.std) <= 0:
            raise ValueError("--std takes only positive values")
        if any(value is not None and not 0 < value < math.inf for value in (self.sample_rate, self.frame_step)):
            raise ValueError("--sample-rate and --frame-step take only positive values")

    @property
    def normalizes(self) -> bool:
        return bool(self.pixel_range or self.mean or self.std)

    @property
    def resizes(self) -> bool:
        is_default = self.interpolation == "bilinear" and self.resize == "pillow"
        return bool(self.size or self.crop or self.letterbox or not is_default)

    @property
    def white(self) -> int:
        """The pixel value that `mean` and `std` take for white: 255 in TensorFlow's, and 1 in torchvision's."""
        return 255 if max(*(self.mean or [0]), *(self.std or [1])) > 1 else 1
