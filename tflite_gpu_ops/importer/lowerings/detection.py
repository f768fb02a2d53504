"""TFLite_Detection_PostProcess: decodes boxes against their anchors, and suppresses those that overlap a better one."""

import numpy as np

from ...ir.operations import Detection
from ...quantization.profiles import Feature
from ..builder import Builder
from ..checks import affine, require
from ..table import lowers
from .custom import custom_name, flexible_options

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
    b.define(*b.add_all(settings, [encodings, scores, anchors], results))


def _quantization(b: Builder, position: int) -> tuple[float, int]:
    if b.input(position).dtype.kind == "f":
        return 1.0, 0
    source = affine(b.tensor(position))
    return source.scale, source.zero_point
