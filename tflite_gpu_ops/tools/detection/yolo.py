"""The one output of a YOLO model, which has a row of numbers for each box."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ...runtime.tensor_info import TensorInfo
from .boxes import Detections, corners, non_max_suppression
from .values import LayoutError, check_scores, class_numbers, misread, real_values

# These two limits are Ultralytics', so that mAP compares with what it reports.
MOST_DETECTIONS = 300
_MOST_CANDIDATES = 30_000
_FIRST_CLASS_COLUMN = {"yolov5": 5, "yolov8": 4}
_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (4, 8, 16, 32, 64), (16, 32)
_ANCHORS = 3  # for each cell of YOLOv5's grids
_LARGEST_FRACTION = 2  # of the input, for a box's centre. Boxes with a larger one are in pixels


class YoloOutput(NamedTuple):
    """One way to read the output."""

    layout: str
    rows: int
    columns: int
    is_transposed: bool  # the boxes run along the last axis

    @property
    def classes(self) -> int | None:
        return None if self.layout == "end-to-end" else self.columns - _FIRST_CLASS_COLUMN[self.layout]

    def __str__(self) -> str:
        return self.layout + (f" with {self.classes} classes" if self.classes else "")

    def fits_grids(self, size: Sequence[int]) -> bool:
        """Whether an exporter gives so many rows for an input of this height and width."""
        cells = [sum(math.prod(-(-side // step) for side in size) for step in strides) for strides in _STRIDES]
        if self.layout == "end-to-end":
            return self.rows in (min(count, MOST_DETECTIONS) for count in cells)
        # YOLOv6 has the columns of YOLOv5, and no anchors.
        return self.rows in cells or (self.layout == "yolov5" and self.rows / _ANCHORS in cells)

    def decode(
        self,
        info: TensorInfo,
        samples: torch.Tensor,
        size: torch.Tensor,
        classes: int | None,
        *,
        min_score: float,
        max_overlap: float,
        all_classes: bool,
    ) -> list[Detections]:
        """`size` is the input's width and height. With `all_classes`, a box counts for each class that scores."""
        size = size.to(samples.device)
        tables = (self._table(info, y) for y in samples)
        if self.layout == "end-to-end":
            return [self._final(info, table, size, classes, min_score) for table in tables]
        candidates = [self._candidates(info, table, size, min_score, all_classes) for table in tables]
        return non_max_suppression(candidates, max_overlap, MOST_DETECTIONS)

    def _table(self, info: TensorInfo, y: torch.Tensor) -> torch.Tensor:
        values = real_values(info, y)
        return values.reshape(self.columns, -1).T if self.is_transposed else values.reshape(-1, self.columns)

    def _candidates(
        self, info: TensorInfo, table: torch.Tensor, size: torch.Tensor, min_score: float, all_classes: bool
    ) -> Detections:
        check_scores(table[:, 4:], info, self.layout)
        scores = table[:, 5:] * table[:, 4:5] if self.layout == "yolov5" else table[:, 4:]
        boxes = table[:, :4] * _unit(table[:, :2], size)
        # YOLOX gives each cell's offsets, which read as small boxes in one corner.
        if (boxes[:, :2] < size / 8).all() & (table[:, :2] > _LARGEST_FRACTION).any() & boxes.any(1).all():
            raise misread(info, self.layout, "all its boxes would lie in one corner")
        boxes = corners(boxes)
        if all_classes:
            rows, classes = (scores > min_score).nonzero(as_tuple=True)
        else:
            highest, classes = scores.max(1)
            (rows,) = (highest > min_score).nonzero(as_tuple=True)
            classes = classes[rows]
        return self._checked(info, Detections(boxes[rows], scores[rows, classes], classes)).best(_MOST_CANDIDATES)

    def _final(
        self, info: TensorInfo, table: torch.Tensor, size: torch.Tensor, classes: int | None, min_score: float
    ) -> Detections:
        check_scores(table[:, 4], info, self.layout)
        unit = _unit(table[:, :2] + table[:, 2:4], size, 2 * _LARGEST_FRACTION)
        table = table[(table[:, 4] > min_score) & table[:, 5].isfinite()]  # unused rows score 0
        numbers = class_numbers(table[:, 5], classes, info, self.layout)
        return self._checked(info, Detections(table[:, :4] * unit, table[:, 4], numbers)).best()

    def _checked(self, info: TensorInfo, found: Detections) -> Detections:
        """A sound model turns a faint box inside out now and then. Boxes in another form do so all the time."""
        is_inside_out = (found.boxes[:, 2:] < found.boxes[:, :2] - 1).any(1)
        if is_inside_out.sum() > len(is_inside_out) / 3 and (found.scores[is_inside_out] > 0.25).any():
            raise misread(info, self.layout, "its boxes would have negative sizes")
        return found.select(found.boxes.isfinite().all(1))


def readings(info: TensorInfo) -> list[YoloOutput]:
    """Every way to read an output of this shape."""
    if len(info.shape) < 2 or math.prod(info.shape[:-2]) != 1 or not (info.dtype.is_floating_point or info.scale):
        return []
    height, width = info.shape[-2:]
    found = [YoloOutput("end-to-end", height, width, False)] if width == 6 else []
    for layout, first_class in _FIRST_CLASS_COLUMN.items():
        both = YoloOutput(layout, height, width, False), YoloOutput(layout, width, height, True)
        found += [reading for reading in both if reading.columns > first_class]
    return found


def likeliest(info: TensorInfo, size: Sequence[int], layout: str | None, label_counts: Collection[int]) -> YoloOutput:
    """Each kind of evidence in turn drops the readings that lack it, unless all do. One reading must be left."""
    # No exporter transposes YOLOv5's rows, so that is read only on request.
    left = [
        x for x in readings(info) if (x.layout == layout if layout else x.layout != "yolov5" or not x.is_transposed)
    ]
    if not left:
        raise LayoutError(f"output {info.name!r} {list(info.shape)} does not have the layout {layout or 'of YOLO'}")
    is_usual = any(x.fits_grids(size) for x in left)
    for has_evidence in (
        lambda x: x.fits_grids(size),
        lambda x: x.layout == "end-to-end" and (x.rows == MOST_DETECTIONS or not is_usual),
        lambda x: label_counts and (x.classes is None or x.classes in label_counts),
        lambda x: x.rows > x.columns,
    ):
        left = [x for x in left if has_evidence(x)] or left
    if len(left) > 1:
        raise LayoutError(
            f"output {info.name!r} {list(info.shape)} may be {' or '.join(map(str, left))}; pass --labels or --layout"
        )
    return left[0]


def _unit(centres: torch.Tensor, size: torch.Tensor, largest: float = _LARGEST_FRACTION) -> torch.Tensor:
    """What turns a box's four numbers into pixels. Sizes would not tell, since a box may be larger than the input."""
    return torch.where((centres > largest).any(), 1, size).repeat(2)
