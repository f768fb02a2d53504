"""Steps that look for the best: arg-max, arg-min and the suppression of overlapping boxes."""

import math
from dataclasses import asdict

import numpy as np

from tflite_gpu_ops.backends.spec import Call, Input, KernelSpec, LaunchSpec, Scratch, Target, ceil_div, power_of_two
from tflite_gpu_ops.ir.meanings import ArgExtreme, Detection
from tflite_gpu_ops.ir.operations import Problem

from .resize import resize_pass

_MAX_CLASSES = 4096


def arg_extreme_recipe(op: ArgExtreme, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    x, outputs, name = problem.inputs[0], problem.output.size, "arg_max" if op.is_largest else "arg_min"
    if x.dtype.kind == "b":
        return None
    search = {"is_largest": op.is_largest, "loses_lanes": op.loses_lanes}
    if op.resize:
        fused = resize_pass("resize.best_channel", op.resize, problem, outputs, search)
        return (
            KernelSpec(f"resize_{name}", "blends and compares each pixel's channels in turn", [fused])
            if fused
            else None
        )
    width, inner = x.shape[op.axis], math.prod(x.shape[op.axis + 1 :])
    # Many short searches get a lane each. Long ones are shared out.
    is_plenty = batch * outputs >= 512 * target.processors and (width <= 64 or inner >= 16)
    is_plenty |= op.loses_lanes
    block_terms = 1 if is_plenty else min(power_of_two(width), 1024 // min(power_of_two(inner), 32))
    block = 512 if is_plenty else 1024 // block_terms
    constants = {"width": width, "inner": inner, "outputs": outputs} | search
    constants |= {"block": block, "block_terms": block_terms}
    only = LaunchSpec(
        "extreme", (Input(0), Call.OUTPUT, Call.SAMPLES), constants, lambda n: ceil_div(n * outputs, block)
    )
    return KernelSpec(name, f"searches of {width} values, {block} a program", [only])


def detection_recipe(op: Detection, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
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
        "detection.suppress", (Input(1), boxes, Call.OUTPUT), constants, lambda samples: samples, warps=8
    )
    return KernelSpec(
        "detection", "decodes every box, then a program takes each sample's best in turn", [decode, suppress]
    )
