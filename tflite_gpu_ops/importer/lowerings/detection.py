"""TFLite_Detection_PostProcess: decodes boxes against their anchors, and suppresses those that overlap a better one."""

import functools

import numpy as np
import torch

from ...ir.meanings import Detection
from ...quantization.profiles import Feature
from ..builder import Builder
from ..checks import affine, require
from ..table import lowers
from .custom import custom_name, flexible_options

Tensor = torch.Tensor
_KINDS = "float32", "uint8", "int8"
_REQUIRED_OPTIONS = (
    *("max_classes_per_detection", "max_detections", "nms_iou_threshold", "nms_score_threshold", "num_classes"),
    *("h_scale", "w_scale", "x_scale", "y_scale"),
)


@lowers(custom_name("TFLite_Detection_PostProcess"), "", [(x, y, "float32") for x in _KINDS for y in _KINDS])
def detection_post_process(b: Builder) -> None:
    """Places past the number of detections are zero."""
    options, (encodings, scores, anchors) = flexible_options(b), map(b.input, range(3))
    for name in _REQUIRED_OPTIONS:
        require(name in options, f"its options lack {name}")
    for name in (*_REQUIRED_OPTIONS, "detections_per_class", "use_regular_nms"):
        require(isinstance(options.get(name, 0), int | float), f"its option {name} is no number")
    require(0 < options["nms_iou_threshold"] <= 1, "its nms_iou_threshold must be above 0 and at most 1")
    scales, zero_points = zip(*(_quantization(b, position) for position in range(3)), strict=True)
    settings = Detection(
        classes=int(options["num_classes"]),
        detections=int(options["max_detections"]),
        classes_per_detection=int(options["max_classes_per_detection"]),
        detections_per_class=int(options.get("detections_per_class", 100)),
        is_per_class=bool(int(options.get("use_regular_nms", 0))),
        score_threshold=float(np.float32(options["nms_score_threshold"])),
        overlap_threshold=float(np.float32(options["nms_iou_threshold"])),
        scales=scales,
        zero_points=zero_points,
        box_scales=tuple(float(np.float32(options[f"{name}_scale"])) for name in "yxhw"),
    )
    (_, count, width), places = encodings.shape, settings.detections * settings.classes_per_detection
    fits = count > 0 and width >= 4 and anchors.shape == (count, 4) and encodings.shape[:2] == (1, count)
    require(
        fits and scores.shape in [(1, count, settings.classes + extra) for extra in (0, 1)], "its inputs do not agree"
    )
    require(
        min(settings.classes, settings.detections, places, settings.detections_per_class) > 0, "a count is not positive"
    )
    b.profile.needs(Feature.DETECTION_OF_SEVERAL_CLASSES, settings.classes_per_detection > 1)
    b.limits.check("loop_turns", settings.detections, "the number of detections")
    results = [(shape, np.dtype(np.float32)) for shape in ((1, places, 4), (1, places), (1, places), (1,))]
    function = functools.partial(_detections, settings=settings)
    b.define(*b.formulas(function, [encodings, scores, anchors], results, meaning=settings))


def _quantization(b: Builder, position: int) -> tuple[float, int]:
    if b.input(position).dtype.kind == "f":
        return 1.0, 0
    source = affine(b.tensor(position))
    return source.scale, source.zero_point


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
