"""Checks that a detector's values are what its layout takes them for, so that a misread output is never scored."""

import warnings

import torch

from ...runtime.tensor_info import TensorInfo


class LayoutError(ValueError):
    """The outputs are laid out in no known way, or fit several."""


def real_values(info: TensorInfo, y: torch.Tensor) -> torch.Tensor:
    """One sample's output. What is not finite becomes NaN, which passes no threshold."""
    values = info.dequantize(y.reshape(info.shape) if y.shape != info.shape and not info.dynamic_axes else y)
    if y.is_floating_point() and not values.sum().isfinite():
        warnings.warn(f"output {info.name!r} has NaN or infinite values; their boxes are left out", stacklevel=1)
        return values.where(values.isfinite(), torch.nan)
    return values


def step_of(info: TensorInfo) -> float:
    """The distance between neighbouring values of a quantized output, or 0."""
    return max(info.scale) if isinstance(info.scale, tuple) else info.scale


def check_scores(scores: torch.Tensor, info: TensorInfo, layout: str) -> None:
    if not scores.numel():
        return
    low, high = map(float, scores.nan_to_num().aminmax())
    margin = step_of(info) + 0.01
    if low < -margin or high > 1 + margin:
        raise misread(info, layout, f"its scores run from {low:.4g} to {high:.4g}, and not from 0 to 1")


def class_numbers(values: torch.Tensor, count: int | None, info: TensorInfo, layout: str) -> torch.Tensor:
    numbers = values.round()
    strays = values[((values - numbers).abs() > step_of(info) + 0.001) | (numbers < 0)]
    if len(strays):
        raise misread(info, layout, f"it gives {float(strays[0]):.4g} as a class")
    if count is not None and (numbers >= count).any():
        raise ValueError(f"the model gives class {int(numbers.max())}, but there are labels for 0 to {count - 1}")
    return numbers.long()


def misread(info: TensorInfo, layout: str, cause: str) -> LayoutError:
    return LayoutError(
        f"output {info.name!r} {list(info.shape)} does not have the layout {layout}: {cause}; "
        "name another with --layout, or decode it with a postprocess function in tgo.evaluate"
    )
