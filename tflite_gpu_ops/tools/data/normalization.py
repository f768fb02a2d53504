"""From pixels, which run from 0 to 255, to the values that an input takes."""

from collections.abc import Sequence

import numpy as np
import torch

from ...errors import ModelError
from ...runtime.model import Model
from ...runtime.tensor_info import TensorInfo
from .layout import image_layout
from .preprocessing import Preprocessing

_BYTES = np.arange(256)
_ADVICE = "pass --pixel-range, or --mean and --std"


class Normalization:
    """The user's options decide, else the model's metadata, else the input's type."""

    _table: np.ndarray  # [pixel, channel]
    _passes_bytes: bool  # the table only moves bytes into the range of an 8-bit input

    def __init__(self, model: Model, position: int, preprocessing: Preprocessing) -> None:
        self._info = info = model.inputs[position]
        layout = image_layout(info)
        self._channels = layout.channels if layout else 1
        self._axis = channel_axis(info)
        if info.dtype == torch.bool:
            raise ValueError(f"input {info.name!r} is bool, which cannot hold pixels; pass an array")
        if preprocessing.normalizes:
            self._follow_options(preprocessing)
        else:
            self._follow_model(*_stated(model, position))

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """The last axes are the input's own, on any device. Pixels that are not bytes keep their finer steps."""
        if pixels.dtype != torch.uint8 and not self._passes_bytes:
            gain = _on_device(along(self._gain, self._axis), pixels)
            bias = _on_device(along(self._bias, self._axis), pixels)
            return self._converted(pixels * gain + bias)
        if pixels.dtype != torch.uint8:
            pixels = pixels.round().to(torch.uint8)
        if self._passes_bytes:  # many times as fast as a look-up
            return pixels if self._info.dtype == torch.uint8 else (pixels ^ 128).view(torch.int8)
        index = pixels.int()
        if self._channels > 1:
            index += _on_device(along(256 * np.arange(self._channels, dtype=np.int32), self._axis), pixels)
        # torch does not look up every unsigned type.
        table = self._table.T.flatten()
        values = _on_device(table.view(f"i{table.itemsize}") if table.dtype.kind == "u" else table, pixels)
        return values.index_select(0, index.flatten()).view(self._info.dtype).view(pixels.shape)

    def _follow_options(self, preprocessing: Preprocessing) -> None:
        mean, std = preprocessing.mean or [0], preprocessing.std or [1]
        if {len(mean), len(std)} - {1, self._channels}:
            raise ValueError(f"--mean and --std take one value or {self._channels}")
        self._set(mean, std, *preprocessing.pixel_range or (0, preprocessing.white))
        if not self._fits():
            real = self._real()
            raise ValueError(
                f"pixels would run from {real.min():.4g} to {real.max():.4g}, and input {self._info.name!r} would "
                f"lose most of them: it holds {described_range(self._info)}"
            )

    def _follow_model(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        info = self._info
        is_plain = not (info.scale or info.dtype.is_floating_point or info.dtype.is_complex)
        if is_plain:  # it has no real values for a normalization to give
            mean = std = None
        if mean and std:
            if {len(mean), len(std)} - {1, self._channels} or not np.isfinite([*mean, *std]).all() or 0 in std:
                raise ValueError(f"the normalization in the model's metadata does not fit its input; {_ADVICE}")
            self._set(mean, std, 0, 255)
        elif is_plain and info.dtype.itemsize > 1:
            self._set([0], [1], 0, 255)
        else:
            self._set([0], [1], 0, 1)
        if info.dtype in (torch.uint8, torch.int8):
            whole_range = (_BYTES[:, None] + torch.iinfo(info.dtype).min).repeat(self._channels, 1)
            # Metadata that is within a step of the bytes means the bytes; the rest is the rounding of its scale.
            # Some files state a normalization that their input cannot hold, and TFLite's Task Library feeds bytes too.
            if not (mean and self._fits() and np.abs(self._table - whole_range).max() > 1):
                self._table = whole_range.astype(self._table.dtype)
                self._passes_bytes = True

    def _set(self, mean: Sequence[float], std: Sequence[float], black: float, white: float) -> None:
        self._gain = (white - black) / 255 / np.array(std, np.float64)
        self._bias = (black - np.array(mean, np.float64)) / std
        real = (black + _BYTES[:, None] * (white - black) / 255 - np.array(mean)) / std
        self._passes_bytes = False
        self._table = self._converted(torch.tensor(real).expand(256, self._channels).contiguous()).numpy()

    def _real(self) -> np.ndarray:
        return _BYTES[:, None] * self._gain + self._bias

    def _fits(self) -> bool:
        """Whether most pixels are neither clipped, nor rounded to a few whole numbers."""
        if self._info.dtype.is_floating_point or self._info.dtype.is_complex:
            return True
        keeps_steps = bool(self._info.scale) or np.abs(self._gain).min() > 0.25
        return keeps_steps and clipped_share(self._real(), self._info) < 0.6

    def _converted(self, real: torch.Tensor) -> torch.Tensor:
        info = self._info
        if not (info.scale or info.dtype.is_floating_point or info.dtype.is_complex):
            real = real.round().clip(*real_range(info))
        return info.quantize(real)


def channel_axis(info: TensorInfo) -> int:
    """The axis of the channels, counted from the end."""
    layout = image_layout(info)
    return -3 if layout and layout.channels_first else -1


def along(values: Sequence[float] | np.ndarray, axis: int) -> np.ndarray:
    """The values shaped to broadcast along an axis that is counted from the end."""
    return np.reshape(values, (-1, *(1,) * (-1 - axis)))


def real_range(info: TensorInfo) -> tuple[float, float]:
    """The least and the greatest real value of an integer input."""
    limits, scale, zero_point = torch.iinfo(info.dtype), np.array(info.scale or 1), np.array(info.zero_point, float)
    return float((scale * (limits.min - zero_point)).min()), float((scale * (limits.max - zero_point)).max())


def described_range(info: TensorInfo) -> str:
    low, high = real_range(info)
    return f"{'real values' if info.scale else 'whole numbers'} from {low:.4g} to {high:.4g}"


def clipped_share(real: np.ndarray, info: TensorInfo) -> float:
    """The share of values that are well outside the range of an integer input."""
    low, high = real_range(info)
    margin = (high - low) / 64 if info.scale else 1
    return float(((real < low - margin) | (real > high + margin)).mean()) if real.size else 0


def _on_device(array: np.ndarray, pixels: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(array).to(pixels.device, non_blocking=True)


def _stated(model: Model, position: int) -> tuple[list[float] | None, list[float] | None]:
    try:
        metadata = model.metadata
    except ModelError as error:
        raise ValueError(f"{error}, so it does not say what pixels are to be; {_ADVICE}") from None
    if not (metadata and metadata.inputs):
        return None, None
    return metadata.inputs[position].mean, metadata.inputs[position].std
