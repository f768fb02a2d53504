"""Detectors' outputs become the boxes, and the mAP, that LiteRT and pycocotools give."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import tflite_gpu_ops as tgo
from tflite_gpu_ops.tools.detection.boxes import Detections, non_max_suppression

from .support import detectors
from .support.detectors import NAMES, by_pycocotools, coco_results, planted, with_appended

BOXES, CLASSES, SCORES, COUNT = (
    [[[0.1, 0.2, 0.5, 0.6], [0, 0, 1, 1], [9, 9, 9, 9]]],
    [[2, 0, 7.5]],
    [[0.9, 0.1, 7]],
    [2],
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return folder, detectors.write_scenes(folder)


@pytest.fixture
def detect(tmp_path):
    """The detections in a picture of 200x100 pixels."""

    def run(content, **options):
        Image.new("RGB", (200, 100)).save(tmp_path / "picture.png")
        model = tgo.load(content, device="cpu")
        (record,) = tgo.predict(model, [tmp_path / "picture.png"], **options)
        return [(x["label"], round(x["score"], 3), [round(n, 1) for n in x["box"]]) for x in record["detections"]]

    return run


def evaluated(content, folder, device="cpu"):
    model = tgo.load(content, device=device, arithmetic="reference")
    return tgo.evaluate(model, folder / "images", annotations=folder / "coco.json", labels=NAMES, workers=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("yolov8", {}),
        ("yolov8", {"pixels": True, "transposed": False}),
        ("yolov8", {"dtype": "int8"}),
        ("yolov5", {"pixels": True}),
        ("yolov5", {"dtype": "uint8"}),
    ],
)
def test_yolo_has_the_map_of_pycocotools_on_literts_outputs(scenes, layout, options, device):
    folder, coco = scenes
    content, unit = detectors.yolo(layout, **options), 1 if options.get("pixels") else 64
    results = coco_results(coco, folder / "images", lambda x: detectors.yolo_by_litert(content, x, unit))
    want = by_pycocotools(folder / "coco.json", results)
    report = evaluated(content, folder, device)
    assert 0.2 < want["map"] < want["map50"] < 1
    assert report.metrics == pytest.approx(want, abs=0.002)
    assert report.samples == len(report.predictions) == 5
    assert [x["label"] for x in report.per_class] == NAMES
    assert np.mean([x["ap"] for x in report.per_class]) == pytest.approx(report.metrics["map"])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1), (0, 2, 1, 3)])
def test_ssd_has_the_map_of_pycocotools_in_any_order(scenes, order):
    folder, coco = scenes
    content = detectors.ssd(order)
    results = coco_results(coco, folder / "images", lambda x: detectors.ssd_by_litert(content, x, order))
    want = by_pycocotools(folder / "coco.json", results)
    assert want["map"] > 0.2
    assert evaluated(content, folder).metrics == pytest.approx(want, abs=1e-6)


def test_a_real_ssd_finds_literts_boxes_and_names_them(data, command):
    model, path = data / "tasks/detector_uint8.tflite", data / "tasks/cats_and_dogs.jpg"
    with Image.open(path) as picture:
        boxes, scores, classes = detectors.ssd_by_litert(model.read_bytes(), picture, size=300, convert=np.array)
    (record,) = json.loads(command("run", model, path, "--json", "--arithmetic", "reference").out)
    found = record["detections"]
    assert [(x["class"], x["score"]) for x in found] == list(zip(classes.tolist(), scores.tolist(), strict=True))
    np.testing.assert_allclose([x["box"] for x in found], boxes, atol=0.01)
    assert {x["label"] for x in found} == {"cat", "dog"}


@pytest.mark.parametrize("device", DEVICES)
def test_suppression_of_a_batch_is_that_of_a_plain_loop(device):
    generator = torch.Generator().manual_seed(0)
    pictures = []
    for count in 200, 0, 1, 37:
        corners = torch.randint(20, (count, 2), generator=generator).float()
        boxes = torch.cat([corners, corners + torch.randint(12, (count, 2), generator=generator)], 1)
        classes = torch.randint(3, (count,), generator=generator)
        pictures.append(Detections(boxes, torch.linspace(1, 0, count), classes))
    on_device = [Detections(*(field.to(device) for field in x)) for x in pictures]
    for most in 5, 300:
        for x, kept in zip(pictures, non_max_suppression(on_device, 0.25, most), strict=True):
            want = detectors.not_suppressed(*(field.numpy() for field in x), 0.25)[:most]
            assert kept.scores.tolist() == x.scores[want].tolist()
    assert not len(non_max_suppression(on_device[1:2], 0.3, 300)[0].scores)


@pytest.mark.parametrize(
    ("outputs", "names"),
    [
        ((BOXES, CLASSES, SCORES, COUNT), None),
        ((SCORES, BOXES, COUNT, CLASSES), None),
        ((BOXES, SCORES, CLASSES, COUNT), ["a", "detection_scores", "b", "c"]),
    ],
)
def test_ssd_without_the_operator_is_read_by_names_or_order_up_to_its_count(detect, outputs, names):
    found = detect(planted(*outputs, names=names), labels=NAMES)
    assert found == [("blue", 0.9, [40, 10, 120, 50]), ("red", 0.1, [0, 0, 200, 100])]


@pytest.mark.parametrize("unit", [1, 128])
def test_end_to_end_rows_are_taken_out_of_the_letterbox_and_not_suppressed(detect, unit):
    rows = np.zeros((1, 300, 6))
    rows[0, :3] = [0.25, 0.375, 0.5, 0.9, 0.5, 1], [0.25, 0.375, 0.5, 0.9, 0.8, 1], [0, 0, 1, 1, 0.2, 0]
    rows[..., :4] *= unit
    box = [50, 25, 100, 100]
    assert detect(planted(rows, size=128), labels=NAMES[:2]) == [("green", 0.8, box), ("green", 0.5, box)]


def test_a_box_has_its_best_class_and_the_thresholds_can_be_set(detect):
    rows = np.zeros((84, 6))
    rows[:3] = [0.5, 0.5, 0.5, 0.25, 0.6, 0.9], [0.5, 0.5, 0.3, 0.25, 0, 0.8], [0.1, 0.5, 0.1, 0.1, 0.2, 0]
    content = planted(rows.T[None])
    assert detect(content) == [("1", 0.9, [50, 25, 150, 75]), ("1", 0.8, [70, 25, 130, 75])]
    assert [x[:2] for x in detect(content, min_score=0.1, max_overlap=0.5)] == [("1", 0.9), ("0", 0.2)]


@pytest.mark.parametrize(("name", "spell"), [("metadata.json", json.dumps), ("meta.txt", str)])
def test_an_exporters_notes_give_the_labels_and_the_layout(detect, name, spell):
    rows = np.zeros((1, 84, 6))
    rows[0, 0] = 16, 24, 32, 40, 0.9, 1
    with pytest.raises(ValueError, match=r"may be end-to-end or yolov5 with 1 classes or yolov8 with 2 classes"):
        detect(planted(rows))
    notes = {"task": "detect", "end2end": True, "names": {0: "cat", 1: "dog"}}
    assert detect(with_appended(planted(rows), name, spell(notes))) == [("dog", 0.9, [50, 25, 100, 75])]
    with pytest.raises(ValueError, match="'pose' model"):
        detect(with_appended(planted(rows), name, spell(notes | {"task": "pose"})), task="detection")


def test_labels_or_the_option_settle_whether_there_is_an_objectness(detect):
    rows = np.zeros((1, 84, 8))
    rows[0, 0] = 0.5, 0.5, 0.5, 0.25, 0.8, 0, 0.5, 0
    with pytest.raises(ValueError, match="may be yolov5 with 3 classes or yolov8 with 4 classes; pass --labels"):
        detect(planted(rows))
    assert detect(planted(rows), labels=NAMES)[0][:2] == ("green", 0.4)
    assert detect(planted(rows), labels=[*NAMES, "black"])[0][:2] == ("red", 0.8)
    assert detect(planted(rows), layout="yolov5")[0][:2] == ("1", 0.4)


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        ((BOXES, SCORES, CLASSES, COUNT), {}, "its scores run from 0 to 2"),
        ((BOXES, [[0.9, 0.1, 0]], [[1, 0, 0]], COUNT), {}, "it gives 0.9 as a class"),
        ((COUNT, SCORES, CLASSES, BOXES), {}, "nothing in the model says which of the outputs"),
        ((BOXES, CLASSES, SCORES, COUNT), {"labels": NAMES[:2]}, "gives class 2, but there are labels for 0 to 1"),
        ((np.full((1, 7, 84), -3),), {}, "its scores run from -3 to -3"),
        ((np.zeros((1, 252, 8)),), {"labels": [*NAMES, "black"]}, "has 4 labels, but the model has 3 classes"),
        ((np.tile([30, 30, 9, 9, 0.9, 0], (1, 300, 1)),), {}, "its boxes would have negative sizes"),
        ((np.tile([2.5, -0.3, 1, 1, 0.9, 1, 0, 0], (1, 84, 1)),), {"labels": NAMES}, "lie in one corner"),
        ((np.zeros((1, 2, 2, 18)),) * 2, {}, "neither SSD's four nor YOLO's one"),
        ((np.zeros((1, 7, 84)),), {"layout": "end-to-end"}, "does not have the layout end-to-end"),
        ((np.zeros((1, 7, 84)),), {"min_score": 25}, "takes a number from 0 to 1"),
    ],
)
def test_what_would_be_misread_is_named(detect, outputs, options, message):
    with pytest.raises(ValueError, match=message):
        detect(planted(*outputs), task="detection", **options)


def test_boxes_that_are_not_finite_are_left_out_with_a_warning(detect):
    rows = np.zeros((84, 5))
    rows[:3] = [0.5, 0.5, 0.5, 0.25, 0.6], [np.nan, 0.5, 0.3, 0.25, 0.8], [0.1, 0.5, 0.1, 0.1, np.nan]
    with pytest.warns(UserWarning, match="NaN or infinite"):
        assert detect(planted(rows.T[None])) == [("0", 0.6, [50, 25, 150, 75])]


def test_batches_with_torchvisions_targets_and_a_users_own_decoding():
    model = tgo.load(planted(BOXES, CLASSES, SCORES, COUNT), device="cpu")
    hit = torch.tensor([[0.2, 0.1, 0.6, 0.5]]) * 64
    targets = [{"boxes": hit, "labels": torch.tensor([2])}, {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}]
    images = torch.zeros(2, 64, 64, 3)
    # The second picture's detection has the same score, and ranks after the hit.
    assert tgo.evaluate(model, [(images, targets)]).metrics == pytest.approx({"map": 1, "map50": 1})
    assert tgo.evaluate(model, [(images, targets[::-1])]).metrics == pytest.approx({"map": 0.5, "map50": 0.5})
    stacked = {"boxes": torch.stack([hit, hit + 40]), "labels": torch.tensor([[2], [2]])}
    assert tgo.evaluate(model, [(images, stacked)]).metrics["map"] == pytest.approx(51 / 101)

    def postprocess(outputs):
        return [{"boxes": hit + n, "scores": torch.ones(1), "labels": torch.tensor([2])} for n in (0, 40)]

    report = tgo.evaluate(model, [(images, stacked)], task="detection", postprocess=postprocess)
    assert report.metrics["map"] == pytest.approx(1)
    with pytest.raises(ValueError, match="not left, top, right and bottom"):
        tgo.evaluate(model, [(images, stacked | {"boxes": stacked["boxes"].flip(-1)})])
