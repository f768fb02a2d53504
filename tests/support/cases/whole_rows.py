"""Pools, reductions, normalizations, resizing and detection."""

import numpy as np
from flatbuffers import flexbuffers

from .. import generators
from ..litert import random_array
from .registry import NUMBERS, case


@case("MAX_POOL_2D AVERAGE_POOL_2D", "float32 int8 uint8 int16")
@case("L2_POOL_2D", "float32")
def pool(g, name):
    return generators.pool(g, name)


@case("MEAN SUM REDUCE_MAX REDUCE_MIN", NUMBERS)
@case("REDUCE_PROD", "float32 int8 int16 int32 int64")
@case("REDUCE_ANY REDUCE_ALL", "bool")
def reduction(g, name):
    shape = g.between(1, 2, 3) if name == "REDUCE_PROD" and g.dtype != "float32" else [*g.shape(1, 3), 12]
    x, axes = g.activation(shape, g.scale(0.05)), g.between(-len(shape), len(shape) - 1, g.between(1, 2))
    y = g.like(x) if name[-3:] in ("MAX", "MIN") else g.activation([], g.scale(0.05 if name == "MEAN" else 0.3))
    return g.done([x], g.operator(name, [x, g.integers(axes)], y, keepDims=g.pick(False, True)))


@case("CUMSUM", "float32 int32 int64")
def cumulative_sum(g, name):
    x, options = g.tensor((3, 4, 5), g.dtype), {"exclusive": g.pick(False, True), "reverse": g.pick(False, True)}
    return g.done([x], g.operator(name, [x, g.integers(g.between(-3, 2))], g.like(x), **options))


@case("ARG_MAX ARG_MIN", "float32 int8 uint8 int32 bool")
def arg_extreme(g, name):
    x, (dtype, number) = g.activation((4, 30, 5), 0.1), g.pick(("int32", 2), ("int32", 2), ("int64", 4))
    return g.done([x], g.operator(name, [x, g.integers([g.between(-3, 2)])], g.tensor([], dtype), outputType=number))


@case("TOPK_V2", NUMBERS)
def top_k(g, name):
    x = g.activation((*g.shape(0, 2), 90), 0.1)
    return g.done([x], *g.operator(name, [x, g.integers(g.between(1, 20))], [g.like(x), g.tensor([], "int32")]))


@case("SOFTMAX", "float32 int8 uint8")
def softmax(g, name):
    return generators.softmax(g)


@case("SOFTMAX", "int16")
def int16_softmax(g, name):
    x = g.activation((5, g.pick(2, 12, 300)), g.scale(g.pick(0.005, 0.03, 0.1)))
    return g.done([x], g.operator(name, [x], g.tensor([], "int16", 2**-15, 0), beta=g.pick(1.0, 0.7)))


@case("LOG_SOFTMAX L2_NORMALIZATION", "float32 int8 uint8")
def normalization(g, name):
    x, low = g.activation((30, g.pick(2, 10, 70)), g.scale(g.pick(0.02, 0.1))), -128 * (g.dtype == "int8")
    quantization = () if g.is_float else (1 / 16, low + 255) if name == "LOG_SOFTMAX" else (1 / 128, low + 128)
    return g.done([x], g.operator(name, [x], g.tensor([], g.dtype, *quantization)))


@case("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "float32 int8 uint8 int16")
def resize(g, name):
    x, mode = g.activation((g.pick(1, 2), *g.between(1, 9, 2), 5), 0.1), g.between(0, 2)
    options = {"alignCorners": mode == 1, "halfPixelCenters": mode == 2}
    return g.done([x], g.operator(name, [x, g.integers(g.between(1, 20, 2))], g.like(x), **options))


@case("TFLite_Detection_PostProcess", "float32 uint8")
def detection(g, name):
    classes, count = g.pick(1, 4), 60
    encodings = g.activation((1, count, g.pick(4, 6)), 0.02)
    scores = g.tensor((1, count, classes + g.between(0, 1)), g.dtype, *(() if g.is_float else (1 / 256, 0)))
    anchors = random_array(g.rng, (count, 4), "uint8") // 2 + 60
    anchors = g.constant(anchors / np.float32(256)) if g.is_float else g.constant(anchors, 1 / 256)
    is_regular = g.pick(False, True)
    options = {"num_classes": classes, "max_detections": g.pick(2, 5), "use_regular_nms": is_regular}
    options |= {"max_classes_per_detection": g.pick(1, min(classes, 2)) if g.is_float and not is_regular else 1}
    options |= {"detections_per_class": g.pick(2, 100), "nms_iou_threshold": 0.4, "y_scale": 10.0, "x_scale": 9.0}
    options |= {"nms_score_threshold": g.pick(0.1, 0.99) if is_regular else 0.1, "h_scale": 5.0, "w_scale": 4.0}
    outputs = [g.tensor([], "float32") for _ in range(4)]
    return g.done(
        [encodings, scores], *g.custom(name, [encodings, scores, anchors], outputs, flexbuffers.Dumps(options))
    )
