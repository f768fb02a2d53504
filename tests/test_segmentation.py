"""Segmentation. The small models take a pixel's strongest colour for its class, so the right answers are known."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tflite_gpu_ops as tgo

from .support.generators import Generator
from .support.litert import run_alone
from .support.metadata import with_metadata
from .test_cli_eval import QUICK, rows

HEIGHT, WIDTH = 6, 8
RNG = np.random.default_rng(0)
MAPS = RNG.integers(0, 3, (3, HEIGHT, WIDTH), np.uint8)
PICTURES = np.eye(3, dtype=np.uint8)[MAPS] * 200


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def segmenter(form="last", size=(HEIGHT, WIDTH), labels=None):
    g = Generator(0, "uint8")
    x = g.tensor((1, *size, 3), "uint8", 1 / 255, 0)
    if form == "map":
        y = g.operator("ARG_MAX", [x, g.integers(3)], g.tensor((1, *size), "int32"), outputType=2)
    elif form == "first":
        y = g.operator("TRANSPOSE", [x, g.integers(0, 3, 1, 2)], g.tensor((1, 3, *size), "uint8", 1 / 255, 0))
    elif form == "red":
        sizes = g.integers(0, 0, 0, 0), g.integers(1, *size, 1)
        y = g.operator("SLICE", [x, *sizes], g.tensor((1, *size, 1), "uint8", 1 / 255, 0))
    else:
        y = g.operator("DEQUANTIZE", [x], g.tensor((1, *size, 3), "float32"))
    content = g.done([x], y)
    Path("model.tflite").write_bytes(with_metadata(g, labels=[labels]) if labels else content)
    return "model.tflite"


def data_set(masks, pictures=PICTURES):
    for folder in "images", "masks":
        Path(folder).mkdir()
    for number, (picture, mask) in enumerate(zip(pictures, masks, strict=True)):
        Image.fromarray(picture).save(f"images/a{number}.png")
        Image.fromarray(mask).save(f"masks/a{number}.png")
    return "images", "--annotations", "masks"


def plain_count(maps, masks):
    resized = (
        Image.fromarray(x).resize(y.shape[::-1], Image.Resampling.NEAREST) for x, y in zip(maps, masks, strict=True)
    )
    predicted, truth = (np.concatenate([np.ravel(x) for x in side]) for side in (resized, masks))
    predicted, truth = predicted[truth != 255], truth[truth != 255]
    ious = [
        ((predicted == n) & (truth == n)).sum() / ((predicted == n) | (truth == n)).sum()
        for n in np.union1d(predicted, truth)
    ]
    return pytest.approx({"miou": np.mean(ious), "pixel_accuracy": (predicted == truth).mean()}, abs=1e-12)


def scored(command, *arguments):
    return json.loads(command("eval", *arguments, *QUICK).out)["metrics"]["reference"]


@pytest.mark.parametrize("form", ["last", "first", "map"])
def test_masks_of_any_size_and_format_give_a_plain_count(command, form):
    rng = np.random.default_rng(1)
    masks = [rng.choice(np.uint8([0, 1, 255]), size) for size in ((HEIGHT, WIDTH), (17, 12), (3, 5))]
    arguments = segmenter(form), *data_set(masks)
    palette = Image.fromarray(masks[0])
    palette.putpalette(rng.bytes(768))
    palette.save("masks/a0.png")
    Image.fromarray(masks[1].astype(np.uint16)).save("masks/a1.png")
    Path("masks/a2.png").unlink()
    Image.fromarray(masks[2]).convert("RGB").save("masks/A2.PNG")
    assert scored(command, *arguments, "--batch-size", 2, "--output", "out.csv") == plain_count(MAPS, masks)
    first = {name: float(rows()[0][f"reference_{name}"]) for name in ("miou", "pixel_accuracy")}
    assert first == pytest.approx(plain_count(MAPS[:1], masks[:1]).expected)
    batches = [(PICTURES, [torch.from_numpy(mask)[None] for mask in masks])]
    assert tgo.evaluate("model.tflite", batches, "segmentation").metrics == plain_count(MAPS, masks)


def test_one_score_and_its_label_in_the_metadata():
    masks = (MAPS == 0).astype(np.uint8)
    masks[0, 0] = 1
    report = tgo.evaluate(segmenter("red", labels="red"), [(PICTURES, masks)])
    assert report.metrics == plain_count((MAPS == 0).astype(np.uint8), masks)
    assert [(x["label"], x["pixels"]) for x in report.per_class] == [
        ("background", (masks == 0).sum()),
        ("red", masks.sum()),
    ]
    with pytest.raises(ValueError, match="only 0 and 255"):
        tgo.evaluate("model.tflite", [(PICTURES, masks * 255)])


@pytest.mark.parametrize(("size", "option", "seen"), [((8, 8), ["--letterbox"], 8), ((6, 6), ["--crop", 1], 6)])
def test_padding_and_cropping_are_undone(command, size, option, seen):
    assert scored(command, segmenter("map", size), *data_set(MAPS), *option) == {"miou": 1, "pixel_accuracy": 1}
    (record,) = json.loads(command("run", "model.tflite", "images/a0.png", *option, "--json").out)
    mask = np.repeat(record["mask"]["classes"], record["mask"]["lengths"]).reshape(record["mask"]["size"])
    is_seen = abs(np.arange(WIDTH) - 3.5) < seen / 2
    np.testing.assert_array_equal(mask, np.where(is_seen, MAPS[0].astype(int), -1))
    assert {x["class"]: x["pixels"] for x in record["segments"]} == dict(enumerate(np.bincount(mask[mask >= 0])))


def test_own_decoding_gets_the_task_s_metrics():
    hooks = {"postprocess": lambda y: y.flip(3).permute(0, 3, 1, 2), "task": "segmentation"}
    assert tgo.evaluate(segmenter(), [(PICTURES, 2 - MAPS)], **hooks).metrics["miou"] == 1


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (None, "has no mask for a1.png"),
        (b"junk", "cannot read the mask masks/a1.png"),
        (MAPS[1] + 1, "masks/a1.png has the value 3, but the model's classes are 0 to 2"),
        (PICTURES[1], "masks/a1.png has colours"),
        (MAPS[1].T, "one is turned"),
    ],
    ids=["missing", "damaged", "unknown class", "colours", "turned"],
)
def test_a_wrong_mask_is_never_scored(command, mask, cause):
    arguments = segmenter("map"), *data_set(MAPS)
    Path("masks/a1.png").unlink()
    if isinstance(mask, bytes):
        Path("masks/a1.png").write_bytes(mask)
    elif mask is not None:
        Image.fromarray(mask).save("masks/a1.png")
    assert cause in command("eval", *arguments, *QUICK, status=2).err


def test_masks_below_the_pictures_are_no_pictures_and_are_kept(command):
    data_set(MAPS)
    arguments = segmenter(), "images", "--annotations", Path("masks").rename("images/masks")
    assert scored(command, *arguments)["miou"] == 1
    assert "also an input" in command("eval", *arguments, "--plot", "images/masks/a1.png", status=2).err


def test_it_asks_for_what_does_not_follow(command):
    data_set(MAPS)
    assert "pass --task" in command("eval", segmenter(), "images", status=2).err
    assert "pass it as --annotations" in command("eval", segmenter("map"), "images", status=2).err


def test_memory_does_not_grow_with_the_masks(command):
    arguments = segmenter("map"), *data_set([np.zeros((300, 300), np.uint8)] * 100, [PICTURES[0]] * 100)
    tracemalloc.start()
    try:
        assert scored(command, *arguments, "--batch-size", 4)["pixel_accuracy"] > 0
        assert tracemalloc.get_traced_memory()[1] < 100 * 300 * 300 * 0.7
    finally:
        tracemalloc.stop()


def test_deeplab_finds_the_person_as_litert_does(data):
    path, photograph = data / "models" / "deeplabv3_uint8.tflite", Image.open(data / "tasks" / "person.jpg")
    golden = np.asarray(Image.open(data / "tasks" / "person_mask.png"))
    mask = np.select([golden == 150, golden == 0], [15, 0], 255).astype(np.uint8)
    data_set([mask], [np.asarray(photograph)])
    report = tgo.evaluate(path, "images", annotations="masks", arithmetic="xnnpack")
    x = np.asarray(photograph.resize((513, 513), Image.Resampling.BILINEAR))[None, None]
    classes = run_alone("xnnpack", path.read_bytes(), [[x]])[0][0].reshape(513, 513).astype(np.uint8)
    assert report.metrics == plain_count([classes], [mask])
    assert report.metrics["pixel_accuracy"] > 0.9
