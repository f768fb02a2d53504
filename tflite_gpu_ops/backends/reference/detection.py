"""TFLite_Detection_PostProcess for one sample: decodes boxes, and suppresses those that overlap a better one."""

import functools

import torch

from ...ir.operations import Detection, Extern

Tensor = torch.Tensor


def as_extern(settings: Detection) -> Extern:
    return Extern("detection", functools.partial(_detections, settings=settings))


def _detections(*stored: Tensor, settings: Detection) -> list[Tensor]:
    inputs = zip(stored, settings.scales, settings.zero_points, strict=True)
    encodings, scores, anchors = ((q.float() - zero_point) * scale for q, scale, zero_point in inputs)
    boxes, scores = (
        _decoded(encodings[0].double(), anchors.double(), settings.box_scales),
        scores[0, :, -settings.classes :],
    )
    if settings.is_per_class:
        turns = min(settings.detections_per_class, settings.detections, len(boxes))
        chosen, best = _suppressed(boxes, scores.T, turns, settings)
        best, order = (x[: settings.detections] for x in best.flatten().sort(stable=True, descending=True))
        chosen, classes, is_found = chosen.flatten()[order], order // turns, best > -torch.inf
        count = is_found.sum()
    else:
        chosen, best = (x[0] for x in _suppressed(boxes, scores.amax(1)[None], settings.detections, settings))
        count, width = (best > -torch.inf).sum(), settings.classes_per_detection
        ranked = scores[chosen].sort(stable=True, descending=True)
        is_found = (best > -torch.inf)[:, None] & (torch.arange(width, device=best.device) < settings.classes)
        best, classes = (_resized(x.T, width).T.flatten() for x in ranked)
        chosen, is_found = chosen[:, None].expand(-1, width).flatten(), is_found.flatten()
    columns = torch.where(is_found[:, None], torch.cat([boxes[chosen], classes[:, None].float(), best[:, None]], 1), 0)
    columns = _resized(columns, settings.detections * settings.classes_per_detection)
    return [columns[:, :4], columns[:, 4], columns[:, 5], count]


def _resized(rows: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 0, count - len(rows)))


def _decoded(encodings: Tensor, anchors: Tensor, scales: tuple[float, ...]) -> Tensor:
    """From centres and sizes to (top, left, bottom, right)."""
    steps = torch.stack([encodings[:, axis] / scale for axis, scale in enumerate(scales)], 1)
    centres, halves = (
        (steps[:, :2] * anchors[:, 2:] + anchors[:, :2]).float(),
        (steps[:, 2:].exp() / 2 * anchors[:, 2:]).float(),
    )
    return torch.cat([centres - halves, centres + halves], 1)


def _suppressed(boxes: Tensor, scores: Tensor, turns: int, settings: Detection) -> tuple[Tensor, Tensor]:
    """For each row of scores, the boxes that are taken in turn, and their scores. Once none is left, that is -inf."""
    scores, areas = (
        torch.where(scores >= settings.score_threshold, scores, -torch.inf),
        (boxes[:, 2:] - boxes[:, :2]).prod(1),
    )
    everyone, chosen, best = torch.arange(len(boxes), device=boxes.device), [], []
    for _ in range(turns):
        chosen.append(index := scores.argmax(1, keepdim=True))
        best.append(scores.gather(1, index))
        box, area = boxes[index], areas[index]
        shared = (
            (torch.minimum(box[..., 2:], boxes[:, 2:]) - torch.maximum(box[..., :2], boxes[:, :2])).clamp(min=0).prod(2)
        )
        overlaps = (shared / (area + areas - shared) > settings.overlap_threshold) & (area > 0) & (areas > 0)
        scores = torch.where(overlaps | (everyone == index), -torch.inf, scores)
    return torch.cat(chosen, 1), torch.cat(best, 1)
