"""Pictures and plots show what was found, where it was found."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from tflite_gpu_ops.tools import charts, drawing

from .support.detectors import litert_outputs, planted

GREY = 90, 90, 90


def drawn(command, content, *options):
    """What `run` draws on a grey picture of 400x200 pixels, which is stored on its side."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 400), GREY).save("picture.png", exif=exif)
    with open("model.tflite", "wb") as file:
        file.write(content)
    printed = command("run", "model.tflite", "picture.png", "--output", "drawn.png", *options)
    with Image.open("drawn.png") as picture:
        assert picture.size == (400, 200)
        assert not picture.getexif()
        return picture.copy(), printed.out


def test_run_draws_boxes_on_the_upright_picture(command):
    picture, printed = drawn(command, planted([[[0.25, 0.5, 0.75, 1.2]]], [[3]], [[0.9]], [1]))
    assert "3 (class 3, score 0.9, box 200 50 480 150)" in printed
    assert {picture.getpixel(point) for point in ((200, 100), (300, 150), (399, 100))} == {drawing.colour_of(3)}
    assert {picture.getpixel(point) for point in ((190, 100), (300, 100), (300, 160))} == {GREY}


@pytest.mark.parametrize("shape", [(1, 1, 17, 3), (1, 6, 56)])
def test_run_draws_the_keypoints_that_were_seen(command, shape):
    values = np.zeros(shape)
    values.flat[15:24] = 0.5, 0.25, 0.9, 0.5, 0.75, 0.9, 0.9, 0.25, 0.1  # the shoulders and an elbow
    values.flat[55:56] = 0.8
    picture, printed = drawn(command, planted(values))
    assert "left shoulder (100, 100); right shoulder (300, 100)\n" in printed
    assert picture.getpixel((100, 100)) == (255, 255, 255)
    assert picture.getpixel((200, 100)) == drawing.colour_of(0)
    assert picture.getpixel((100, 180)) == GREY


def test_movenets_keypoints_are_literts(data, command):
    model, path = data / "models/movenet_lightning_int8.tflite", data / "tasks/person.jpg"
    with Image.open(path) as picture:
        (((*rows,),),) = litert_outputs(model.read_bytes(), np.array(picture.resize((192, 192), Image.BILINEAR)))
    (record,) = json.loads(command("run", model, path, "--json", "--arithmetic", "reference").out)
    (pose,) = record["poses"]
    want = [(x * picture.width, y * picture.height, score) for y, x, score in rows]
    np.testing.assert_allclose([(*x["point"], x["score"]) for x in pose], want, atol=0.01)


def test_a_mask_tints_all_but_the_background_and_what_was_not_seen():
    mask = np.array([[0, 0, 0], [-1, 2, 0]])
    for first, is_tinted in ("background", False), ("0", False), ("road", True):
        picture = drawing.draw_mask(Image.new("RGB", (300, 200), GREY), mask, [first, "car", "bus"].__getitem__)
        assert [picture.getpixel((x, 150)) != GREY for x in (50, 150, 250)] == [False, True, is_tinted]


def test_a_tiny_picture_is_enlarged_for_its_text():
    picture = drawing.draw_classes(Image.new("L", (8, 8), 90), [("two\nlines" * 99, 0.5)])
    assert picture.size == (224, 224)
    assert [picture.getpixel((1, y)) for y in (1, 20)] == [(32, 32, 32), GREY]


def texts_of(path):
    return re.findall(r"<!-- (.*?) -->", path.read_text())


def test_a_confusion_matrix_of_many_classes_keeps_those_with_most_mistakes(tmp_path):
    counts = {(n, n): 1 for n in range(1000)} | {(700, 900): 25_000}
    charts.plot_confusion({"$\\title$": counts}, "$\\c{}$".format, tmp_path / "plot.svg")
    assert {"$\\title$", "$\\c700$", "$\\c900$", "25k", "(976 others)", "976"} <= set(texts_of(tmp_path / "plot.svg"))


def test_curves_of_many_classes_name_the_worst(tmp_path):
    curves = [(f"_{n}", np.full(101, 1 - n / 20)) for n in range(12)]
    charts.plot_precision_recall({"a": curves}, tmp_path / "plot.svg")
    named = [text for text in texts_of(tmp_path / "plot.svg") if ": " in text]
    assert named == ["mean: 0.725", *(f"_{n}: {1 - n / 20:.3f}" for n in range(2, 12))]
