"""From the values of an array to those of an input. What would change their meaning is refused."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from ...runtime.model import Model
from ...tensors import numpy_dtype
from .layout import image_layout
from .normalization import Normalization, along, channel_axis, clipped_share, described_range, real_range
from .preprocessing import Preprocessing

_DEFAULT_INTEGERS = "int32", "int64"
_PIXEL_ADVICE = "; its values look like pixels, so round them and save them as uint8"


class ArrayConverter:
    """Converts arrays of one dtype, whose last axes are the input's."""

    def __init__(self, model: Model, position: int, preprocessing: Preprocessing, dtype: np.dtype, source: str) -> None:
        self._info = info = model.inputs[position]
        self._preprocessing, self._source = preprocessing, source
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise ValueError(f"{source}: the array for input {info.name!r} does not hold plain numbers")
        if preprocessing.normalizes:
            holds_pixels = dtype == np.uint8 or (dtype.name in _DEFAULT_INTEGERS and bool(image_layout(info)))
        else:
            is_raw = info.dtype == torch.uint8 or preprocessing.quantize
            holds_pixels = dtype == np.uint8 and not is_raw and bool(image_layout(info))
        self._normalization = Normalization(model, position, preprocessing) if holds_pixels else None

    def __call__(self, array: np.ndarray) -> torch.Tensor:
        try:
            return torch.from_numpy(np.asarray(self._converted(array), order="C"))
        except ValueError as error:
            raise ValueError(f"{self._source}: {error}") from None

    def _converted(self, array: np.ndarray) -> np.ndarray:
        info, wanted = self._info, numpy_dtype(self._info.dtype)
        if self._normalization:
            if array.dtype != np.uint8 and not _are_pixels(array):
                raise ValueError(f"the array's integers run from {array.min()} to {array.max()}, so they are no pixels")
            if not self._preprocessing.normalizes and array.max(initial=0) == 1:
                raise ValueError(f"the array has only 0 and 1, so it may be a mask and not pixels; save it as {wanted}")
            return self._normalization(torch.from_numpy(np.array(array, np.uint8, order="C"))).numpy()
        if self._preprocessing.normalizes:
            return self._from_real(self._standardized(array))
        takes_real = wanted.kind in "fc" or bool(info.scale)
        if (takes_real and self._preprocessing.quantize) or (array.dtype.kind == "f" and wanted.kind in "fc"):
            return self._from_real(array)
        if array.dtype.name == wanted.name:
            return array.astype(wanted, copy=False)
        if array.dtype.name in _DEFAULT_INTEGERS and np.array_equal(converted := array.astype(wanted), array):
            return converted
        raise ValueError(
            f"input {info.name!r} needs {wanted}, but the array is {array.dtype.name}{self._advice(array)}"
        )

    def _standardized(self, array: np.ndarray) -> np.ndarray:
        preprocessing, info, axis = self._preprocessing, self._info, channel_axis(self._info)
        if preprocessing.pixel_range:
            raise ValueError(f"--pixel-range is for pictures and uint8 arrays, and this array is {array.dtype.name}")
        is_raw = array.dtype.kind != "f" and array.dtype.name == numpy_dtype(info.dtype).name
        if (is_raw and not preprocessing.quantize) or not (info.scale or info.dtype.is_floating_point):
            raise ValueError(
                f"--mean and --std are for pixels and real values, not the raw ones of input {info.name!r}"
            )
        mean, std = preprocessing.mean or [0], preprocessing.std or [1]
        channels = info.shape[axis] if info.shape else 1
        if {len(mean), len(std)} - {1, channels}:
            raise ValueError(f"--mean and --std take one value or {channels}")
        if image_layout(info) and array.size and array.min() >= 0:
            high = array.max()
            if (0 < high <= 1 and max(*mean, *std) > 16) or (high > 16 and preprocessing.white == 1 and min(std) < 1):
                raise ValueError(
                    f"the array runs up to {high:.4g}, but --mean and --std are for pixels up to "
                    f"{preprocessing.white}; give them on the array's scale"
                )
        return (array - along(mean, axis)) / along(std, axis)

    def _from_real(self, real: np.ndarray) -> np.ndarray:
        info = self._info
        if not info.scale:
            with np.errstate(over="ignore"):
                converted = real.astype(numpy_dtype(info.dtype), copy=False)
            if converted is not real and (np.isinf(converted) & np.isfinite(real)).any():
                raise ValueError(f"the array has values too large for {converted.dtype}, the type of {info.name!r}")
            return converted
        if np.isnan(real).any():
            raise ValueError(f"the array has NaN, which the quantized input {info.name!r} cannot hold")
        if self._has_clipped_pixels(real) and not self._preprocessing.normalizes:
            raise ValueError(
                f"input {info.name!r} holds {described_range(info)}, and the array does not{_PIXEL_ADVICE}"
            )
        if clipped_share(real, info) > 0.1:
            warnings.warn(
                f"{self._source}: many values are clipped, since input {info.name!r} holds {described_range(info)}",
                stacklevel=1,
            )
        return info.quantize(torch.from_numpy(real.astype(np.float32))).numpy()

    def _has_clipped_pixels(self, array: np.ndarray) -> bool:
        """Whether the values are pixels, for a quantized input whose real values are far smaller."""
        is_bright = array.max(initial=0) > max(64, 16 * real_range(self._info)[1])
        return bool(is_bright and image_layout(self._info) and _are_pixels(array))

    def _advice(self, array: np.ndarray) -> str:
        """Quantizing is advised only where it would keep the values."""
        info = self._info
        if not array.size or array.dtype.kind == "b" or info.dtype == torch.bool:
            return ""
        if info.scale and clipped_share(array, info) < 0.02 and not self._has_clipped_pixels(array):
            return "; --quantize converts real values"
        if image_layout(info) and _are_pixels(array) and array.max() > 1:
            return _PIXEL_ADVICE
        if info.scale:
            return f", from {array.min():.4g} to {array.max():.4g}; the input holds {described_range(info)}"
        return ""


def array_converters(
    model: Model, dtypes: Mapping[int, np.dtype], preprocessing: Preprocessing, source: str
) -> dict[int, ArrayConverter]:
    """The converters for a sample's arrays, by the position of their inputs. Its other inputs are pictures.

    Among several inputs, only those of pixels are normalized.
    """
    infos, has_picture = model.inputs, len(dtypes) < len(model.inputs)
    if preprocessing.features is not None:
        raise ValueError(f"{source}: --features is for .wav files")
    if preprocessing.resizes and not has_picture:
        raise ValueError(
            f"{source}: --crop, --letterbox, --size, --resize and --interpolation are for pictures, "
            "and arrays are not resized"
        )
    normalized = {n for n, dtype in dtypes.items() if len(infos) == 1 or (dtype == np.uint8 and image_layout(infos[n]))}
    if preprocessing.normalizes and not (normalized or has_picture):
        raise ValueError(f"{source}: no array holds uint8 pixels, so which of the inputs to normalize is not known")
    plain = replace(preprocessing, pixel_range=None, mean=None, std=None)
    return {
        position: ArrayConverter(model, position, preprocessing if position in normalized else plain, dtype, source)
        for position, dtype in dtypes.items()
    }


def _are_pixels(array: np.ndarray) -> bool:
    return bool(((array >= 0) & (array <= 255)).all())
