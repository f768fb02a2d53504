"""The decoding of boxes, and the suppression of those that overlap."""

from dataclasses import asdict

import numpy as np

from tflite_gpu_ops.backends.spec import (
    Call,
    Input,
    KernelSpec,
    LaunchSpec,
    Output,
    Scratch,
    Target,
    ceil_div,
    power_of_two,
)
from tflite_gpu_ops.ir.operations import Detection, Problem

_MAX_CLASSES = 4096


def detection_spec(op: Detection, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    encodings, scores, anchors = problem.inputs
    if op.is_per_class or op.classes_per_detection > 1 or op.classes > _MAX_CLASSES:
        return None
    if encodings.shared or scores.shared or not anchors.shared:
        return None
    count, block = encodings.shape[1], 128
    boxes = Scratch(5 * count, np.dtype(np.float32))
    constants = asdict(op) | {"count": count, "encoding_width": encodings.shape[2], "score_width": scores.shape[2]}
    constants |= {"is_float": False, "block_classes": power_of_two(op.classes)}  # so that no product is contracted
    arguments = Input(0), Input(1), Input(2), boxes, Call.SAMPLES
    decode = LaunchSpec(
        "detection.decode", arguments, constants | {"block": block}, lambda n: ceil_div(n * count, block)
    )
    constants = constants | {"block": min(power_of_two(count), 2048)}
    suppress = LaunchSpec(
        "detection.suppress",
        (Input(1), boxes, tuple(map(Output, range(4)))),
        constants,
        lambda samples: samples,
        warps=8,
    )
    return KernelSpec(
        "detection", "decodes every box, then a program takes each sample's best in turn", [decode, suppress]
    )
