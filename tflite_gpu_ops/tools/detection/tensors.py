"""Targets and predictions as torchvision gives them: a dict of tensors for each picture."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .boxes import Detections
from .detector import Detector
from .truth import Truth, class_by_number


def each_picture(batch: Any, count: int | None = None) -> Sequence[Mapping[str, Any]]:
    """A DataLoader without a collate_fn stacks the pictures' dicts into one."""
    if isinstance(batch, Mapping) and "boxes" in batch:
        batch = [{key: values[n] for key, values in batch.items()} for n in range(len(batch["boxes"]))]
    if not (isinstance(batch, Sequence) and all(isinstance(x, Mapping) for x in batch)) or count not in (
        None,
        len(batch),
    ):
        raise ValueError("detection takes a dict of boxes and labels for each picture")
    return batch


def truth_of(entry: Mapping[str, Any], detector: Detector, offset: int | None) -> Truth:
    boxes = _boxes(entry).double().numpy()
    sizes = boxes[:, 2:] - boxes[:, :2]
    if not (np.isfinite(boxes).all() and (sizes >= 0).all()):
        raise ValueError("a target's boxes are not left, top, right and bottom")
    classes = np.array([class_by_number(n, offset, detector) for n in _labels(entry, len(boxes)).tolist()], np.int64)
    is_crowd = _column(entry, "iscrowd", len(boxes)).numpy() != 0 if "iscrowd" in entry else np.zeros(len(boxes), bool)
    image_id = np.asarray(entry["image_id"]).item() if "image_id" in entry else None
    return Truth(image_id, np.concatenate([boxes[:, :2], sizes], 1), classes, is_crowd)


def detections_of(entry: Mapping[str, Any], class_count: int | None) -> Detections:
    boxes = _boxes(entry).float()
    classes = _labels(entry, len(boxes))
    strays = classes[(classes < 0) | (classes >= (class_count or torch.inf))]
    if len(strays):
        raise ValueError(f"postprocess gives the class {int(strays[0])}, which has no label")
    scores = _column(entry, "scores", len(boxes)).float()
    if not (boxes.isfinite().all() and scores.isfinite().all()):
        raise ValueError("postprocess gives boxes or scores that are NaN or infinite")
    return Detections(boxes, scores, classes)


def _boxes(entry: Mapping[str, Any]) -> torch.Tensor:
    boxes = _tensor(entry, "boxes")
    form = getattr(entry["boxes"], "format", None)  # torchvision's BoundingBoxes say
    if form is not None and form.name != "XYXY":
        raise ValueError(f"the boxes are {form.name}; convert them to XYXY")
    if boxes.numel() and boxes.shape[1:] != (4,):
        raise ValueError(f"a picture's boxes have the shape {list(boxes.shape)}, not [N, 4]")
    return boxes.reshape(-1, 4)


def _labels(entry: Mapping[str, Any], count: int) -> torch.Tensor:
    labels = _column(entry, "labels", count)
    if (labels != labels.long()).any():
        raise ValueError("a picture's labels are not whole numbers")
    return labels.long()


def _column(entry: Mapping[str, Any], key: str, count: int) -> torch.Tensor:
    values = _tensor(entry, key).flatten()
    if len(values) != count:
        raise ValueError(f"a picture has {count} boxes and {len(values)} {key}")
    return values


def _tensor(entry: Mapping[str, Any], key: str) -> torch.Tensor:
    if key not in entry:
        raise ValueError(f"a picture's dict has no {key!r}; it has {', '.join(map(repr, entry))}")
    return torch.as_tensor(entry[key]).detach().cpu().as_subclass(torch.Tensor)
