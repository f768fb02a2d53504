"""Which output of a model has a class for each pixel, and how it says so."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..runtime.model import Model, runner_of
from ..runtime.tensor_info import TensorInfo
from .classifier import fitted_classes, last_operator, output_position
from .data.classes import Classes
from .data.labels import all_labels, embedded_label_texts, label_source, label_text
from .data.layout import MODES, image_layout
from .data.normalization import real_range

MOST_CLASSES = 4096
_MOST_DISTORTION = math.log(1.5)  # of a mask against the input; a list of boxes has far more
_RESIZES = "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE"


@dataclass(frozen=True)
class MaskOutput:
    position: int
    info: TensorInfo
    class_axis: int | None  # counted from the end; an output of one channel may have none
    holds_classes: bool  # and not scores
    classes: int | None  # a map of classes may not say how many there are
    threshold: float  # above which a single score means class 1
    is_certain: bool  # it cannot be a picture, a depth map or a map of features

    def class_maps(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """[sample, height, width], on the outputs' device."""
        y = outputs[self.position]
        axis = self.class_axis
        is_single = axis is None or y.shape[axis] == 1
        # One scale keeps the order of bytes, and four times the memory is saved.
        keeps_order = y.dtype.itemsize == 1 and isinstance(self.info.scale, float) and not is_single
        if not (self.holds_classes or keeps_order):
            y = self.info.dequantize(y)
        y = y[..., None] if axis is None else y.movedim(axis, -1)
        y = y.reshape(len(y), *y.shape[-3:])
        return y[..., 0] if self.holds_classes else likeliest_classes(y, self.threshold)


def likeliest_classes(scores: torch.Tensor, threshold: float) -> torch.Tensor:
    """The classes are along the last axis. Of equal scores the lowest class wins."""
    if scores.is_floating_point() and scores.isnan().any():
        raise ValueError("some of the pixels' scores are NaN")
    return scores[..., 0] > threshold if scores.shape[-1] == 1 else scores.argmax(-1)


def mask_outputs(model: Model) -> list[MaskOutput]:
    if not model.inputs or not image_layout(model.inputs[0]):
        return []
    return [output for position in range(len(model.outputs)) if (output := _mask_output(model, position))]


def find_mask_output(model: Model, scores: str | None) -> MaskOutput:
    candidates = mask_outputs(model)
    if scores is not None:
        candidates = [x for x in candidates if x.position == output_position(model, scores)]
    if not candidates:
        shapes = ", ".join(f"{x.name!r} {list(x.shape)}" for x in model.outputs)
        raise ValueError(f"the model is no segmenter of pictures: it gives {shapes}")
    best = max((x.is_certain, x.holds_classes) for x in candidates)
    likeliest = [x for x in candidates if (x.is_certain, x.holds_classes) == best]
    if len(likeliest) > 1:
        names = " or ".join(f"{x.info.name!r} {list(x.info.shape)}" for x in likeliest)
        raise ValueError(f"the mask may be output {names}; name it with --scores")
    return likeliest[0]


def mask_classes(model: Model, output: MaskOutput, labels: Path | Sequence[str] | None, offset: int | None) -> Classes:
    stated = _stated_labels(model, output.position)
    if output.classes is None:
        names = all_labels(labels) if labels else stated
        return Classes(len(names) if names else MOST_CLASSES, names, offset)
    texts = [label_text(labels or stated or ())] if labels or stated else embedded_label_texts(model)[output.position]
    try:
        classes = fitted_classes(
            texts, label_source(labels), [2, 1] if output.classes == 2 else [output.classes], offset
        )
    except ValueError:
        if labels:
            raise
        return Classes(output.classes, None, offset)
    if classes.count == 1 and classes.labels:  # only what it detects is named
        return Classes(2, ["background", *classes.labels], offset)
    return classes


def _stated_labels(model: Model, position: int) -> list[str] | None:
    metadata = model.metadata
    labels = metadata.outputs[position].labels if metadata and metadata.outputs else None
    return [label or f"class {n}" for n, label in enumerate(labels)] if labels else None


def _mask_output(model: Model, position: int) -> MaskOutput | None:
    info, subgraph = model.outputs[position], runner_of(model).subgraph
    if len(info.shape) not in (2, 3, 4) or info.dtype.is_complex or (len(info.shape) == 4 and info.shape[0] != 1):
        return None
    picture, layout = model.inputs[0], image_layout(model.inputs[0])
    assert layout is not None
    input_size = picture.shape[layout.height_axis : layout.height_axis + 2]
    class_axis, size = _axes(info.shape, input_size, layout.channels_first)
    has_free_size = bool(picture.dynamic_axes - {0} and info.dynamic_axes - {0})
    distortion = _distortion(size, input_size)
    if not has_free_size and (min(size) < 2 or distortion > _MOST_DISTORTION):
        return None
    channels = 1 if class_axis is None else info.shape[class_axis]
    last = last_operator(subgraph, position, _RESIZES)
    is_integer = not (info.scale or info.dtype.is_floating_point)
    holds_classes = channels == 1 and (is_integer or last.name == "ARG_MAX")
    classes: int | None = max(channels, 2)
    if holds_classes and info.dtype != torch.bool:
        classes = None
        if last.name == "ARG_MAX" and len(shape := subgraph.tensors[last.inputs[0]].shape) > 2:
            axis = _axes(shape, input_size, layout.channels_first)[0]
            classes = shape[axis] if axis and shape[axis] > 1 else None
    is_probability = last.name == "LOGISTIC" or bool(info.scale and real_range(info)[0] >= 0)
    is_whole = size == input_size and min(size) > 1
    ranks_classes = last.name == "ARG_MAX" or (last.name == "SOFTMAX" and channels > 1)
    is_picture_shaped = min(size) > 1 and distortion < 0.05
    is_certain = is_whole and channels not in MODES
    is_certain |= is_picture_shaped and (ranks_classes or bool(_stated_labels(model, position)))
    return MaskOutput(position, info, class_axis, holds_classes, classes, 0.5 * is_probability, is_certain)


def _axes(shape: Sequence[int], input_size: Sequence[int], prefers_first: bool) -> tuple[int | None, tuple[int, ...]]:
    """The axis of the classes, and the height and width: the pair that has the input's proportions."""
    if len(shape) == 2 or (len(shape) == 3 and shape[0] == 1):
        return None, tuple(shape[-2:])
    forms = [(-1, tuple(shape[-3:-1])), (-3, tuple(shape[-2:]))]
    return min(forms[::-1] if prefers_first else forms, key=lambda form: _distortion(form[1], input_size))


def _distortion(size: Sequence[int], input_size: Sequence[int]) -> float:
    return abs(math.log(max(size[0] * input_size[1], 1) / max(size[1] * input_size[0], 1)))
