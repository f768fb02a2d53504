"""One picture's detections, and the suppression of those that overlap a better one."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch.nn.utils.rnn import pad_sequence


class Detections(NamedTuple):
    boxes: torch.Tensor  # [detection, 4]: left, top, right, bottom
    scores: torch.Tensor
    classes: torch.Tensor

    def select(self, index: torch.Tensor) -> Self:
        return type(self)(*(field[index] for field in self))

    def best(self, count: int | None = None) -> Self:
        """In falling order of score. Equal scores, which quantized models often give, keep their order."""
        return self.select(self.scores.argsort(descending=True, stable=True)[:count])


def corners(boxes: torch.Tensor) -> torch.Tensor:
    """Left, top, right and bottom, from a centre, a width and a height."""
    centres, sizes = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def non_max_suppression(pictures: Sequence[Detections], max_overlap: float, most: int) -> list[Detections]:
    """Greedy suppression within each class, of detections that are in falling order of score.

    Each turn takes the best box that is left in every picture, so that a batch needs no more turns than one picture.
    """
    boxes = pad_sequence([x.boxes for x in pictures], batch_first=True)
    classes = pad_sequence([x.classes for x in pictures], batch_first=True, padding_value=-1)
    left, top, right, bottom = boxes.permute(2, 0, 1).contiguous()
    areas = (right - left) * (bottom - top)
    is_waiting = classes >= 0
    is_kept = torch.zeros_like(is_waiting)
    for _ in range(most):
        if not is_waiting.any():
            break
        best = is_waiting.view(torch.uint8).argmax(1, keepdim=True)  # the first
        is_kept.scatter_(1, best, is_kept.gather(1, best) | is_waiting.gather(1, best))
        widths = torch.minimum(right, right.gather(1, best)) - torch.maximum(left, left.gather(1, best))
        heights = torch.minimum(bottom, bottom.gather(1, best)) - torch.maximum(top, top.gather(1, best))
        intersections = widths.clamp_(min=0) * heights.clamp_(min=0)
        overlaps = intersections / (areas + areas.gather(1, best) - intersections)
        is_waiting &= ~((overlaps > max_overlap) & (classes == classes.gather(1, best)))
        is_waiting.scatter_(1, best, False)
    return [x.select(kept[: len(x.scores)]) for x, kept in zip(pictures, is_kept, strict=True)]
