"""The example's detector in each exporter's layout, data for it, and detection done by other libraries."""

import contextlib
import io
import json
import zipfile

import make_blocks
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers
from PIL import Image
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tflite_writer import ModelWriter

NAMES = list(make_blocks.COLOURS)
CATEGORY_IDS = 7, 2, 40
SIZES = (120, 90), (90, 130), (100, 100), (151, 70), (120, 90)


def yolo(layout, *, pixels=False, dtype=None, transposed=None):
    g = make_blocks.Network()
    boxes = g.apply("MUL", g.boxes, g.floats(64)) if pixels else g.boxes
    if layout == "yolov5":  # three anchors for each cell, of which two are a little off
        objectness = g.apply("SQRT", g.apply("SUM", g.scores, g.integers([2]), shape=[1, 84, 1], keepDims=True))
        rows = g.joined([boxes, objectness, g.apply("SQRT", g.scores)], 2)
        y = g.joined([g.apply("MUL", rows, g.floats([1, 1, k, k, 2 - k, 1, 1, 1])) for k in (1, 1.2, 1.5)], 1)
    else:
        y = g.joined([boxes, g.scores], 2)
    if layout == "yolov8" if transposed is None else transposed:
        y = g.transposed(y)
    if dtype:
        limits = np.iinfo(dtype)
        y = g.operator("QUANTIZE", [y], g.tensor(g.shape(y), dtype, 1.1 / (limits.max - limits.min), limits.min))
    g.connect([g.image], [y])
    return g.content()


def planted(*outputs, names=None, size=64):
    """A model that gives these arrays whatever it sees."""
    g = ModelWriter()
    image = g.tensor([1, size, size, 3], "float32")
    low = g.operator("REDUCE_MIN", [image, g.constant(np.int32([0, 1, 2, 3]))], g.tensor([], "float32"))
    zero = g.operator("SUB", [low, low], g.tensor([], "float32"))
    results = []
    for values, name in zip(outputs, names or [None] * len(outputs), strict=True):
        values = np.float32(values)
        results.append(g.operator("ADD", [g.constant(values), zero], g.tensor(values.shape, "float32", name=name)))
    g.connect([image], results)
    return g.content()


def ssd(order):
    """`order` has the operator's result for each output."""
    g = make_blocks.Network()
    x, y, width, height = (g.columns(g.boxes, n, 1) for n in range(4))
    sizes = g.apply("LOG", g.apply("ADD", g.joined([height, width], 2), g.floats(0.001)))
    anchors = g.floats([[0, 0, 1, 1]] * 84)
    options = {"num_classes": 3, "max_detections": 8, "max_classes_per_detection": 1, "nms_iou_threshold": 0.5}
    options |= {"nms_score_threshold": 0.05, "y_scale": 1.0, "x_scale": 1.0, "h_scale": 1.0, "w_scale": 1.0}
    outputs = [g.tensor([], "float32") for _ in range(4)]
    inputs = [g.joined([y, x, sizes], 2), g.scores, anchors]
    g.custom("TFLite_Detection_PostProcess", inputs, outputs, flexbuffers.Dumps(options))
    g.connect([g.image], [outputs[n] for n in order])
    return g.content()


def with_appended(content, name, text):
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr(name, text)
    return stream.getvalue()


def write_scenes(folder):
    """Writes images/, labels/ and coco.json, and gives the last one's content. The last picture has no objects."""
    generator = np.random.default_rng(3)
    (folder / "images").mkdir()
    (folder / "labels").mkdir()
    images, annotations = [], []
    for n, size in enumerate(SIZES):
        picture, blocks = make_blocks.scene(generator, size)
        picture.save(folder / f"images/p{n}.png")
        images.append({"id": 50 - 3 * n, "file_name": f"p{n}.png", "width": size[0], "height": size[1]})
        lines = []
        for number, (x, y, w, h) in blocks if n < len(SIZES) - 1 else ():
            entry = {"id": len(annotations) + 1, "image_id": images[-1]["id"], "category_id": CATEGORY_IDS[number]}
            annotations.append(entry | {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0})
            lines.append(f"{number} {(x + w / 2) / size[0]} {(y + h / 2) / size[1]} {w / size[0]} {h / size[1]}\n")
        (folder / f"labels/p{n}.txt").write_text("".join(lines))
    categories = [{"id": key, "name": name} for key, name in zip(CATEGORY_IDS, NAMES, strict=True)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "coco.json").write_text(json.dumps(content))
    return content


def litert_outputs(content, pixels):
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels[None])
    interpreter.invoke()
    outputs = []
    for details in interpreter.get_output_details():
        scale, zero_point = details["quantization"]
        outputs.append((interpreter.get_tensor(details["index"])[0].astype("f") - zero_point) * np.float32(scale or 1))
    return outputs


def ssd_by_litert(content, picture, order=(0, 1, 2, 3), size=64, convert=lambda x: np.float32(x) / 255):
    """Boxes, scores and classes."""
    outputs = litert_outputs(content, convert(picture.resize((size, size), Image.BILINEAR)))
    boxes, classes, scores, count = (outputs[order.index(n)] for n in range(4))
    count = int(count)
    return boxes[:count, [1, 0, 3, 2]] * (picture.size * 2), scores[:count], classes[:count].astype(int)


def yolo_by_litert(content, picture, unit, min_score=0.001):
    zoom = 64 / max(picture.size)
    size = np.array([round(side * zoom) for side in picture.size])
    padded = Image.new("RGB", (64, 64), (114, 114, 114))
    padded.paste(picture.resize(tuple(size), Image.BILINEAR), tuple((64 - size) // 2))
    (rows,) = litert_outputs(content, np.float32(padded) / 255)
    rows = rows.T if len(rows) < 10 else rows
    scores = rows[:, 4:] if rows.shape[1] == 7 else rows[:, 5:] * rows[:, 4:5]
    places, classes = np.nonzero(scores > min_score)
    x, y, width, height = rows[places, :4].T * unit
    boxes = np.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2], 1)
    scores = scores[places, classes]
    kept = not_suppressed(boxes, scores, classes, 0.7)
    boxes = (boxes[kept] - np.tile((64 - size) // 2, 2)) * np.tile(picture.size / size, 2)
    return boxes.clip(0, picture.size * 2), scores[kept], classes[kept]


def not_suppressed(boxes, scores, classes, max_overlap):
    sized = np.float64(np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1))
    overlaps = mask.iou(sized, sized, [0] * len(sized))
    kept = []
    for n in np.argsort(-scores, kind="stable"):
        if not any(classes[better] == classes[n] and overlaps[n, better] > max_overlap for better in kept):
            kept.append(n)
    return kept


def coco_results(content, folder, detect, category_ids=CATEGORY_IDS):
    results = []
    for image in content["images"]:
        with Image.open(folder / image["file_name"]) as picture:
            for box, score, number in zip(*detect(picture.convert("RGB")), strict=True):
                entry = {"image_id": image["id"], "category_id": category_ids[number], "score": float(score)}
                results.append(entry | {"bbox": [*box[:2], *(box[2:] - box[:2])]})
    return results


def by_pycocotools(annotations, results):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"map": evaluation.stats[0], "map50": evaluation.stats[1]}
