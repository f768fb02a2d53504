"""The `eval` command. The model's score for a class is the mean of one colour, so the right answers are known."""

import csv
import json
import os
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType
from PIL import Image

from .support.generators import Generator
from .support.litert import LiteRT, run_alone
from .test_cli_run import MODEL

COLOURS = {"red": (200, 10, 10), "green": (10, 200, 10), "blue": (10, 10, 200)}
QUICK = "--workers", 0, "--json"


def colour_model(has_background=False, dtype="uint8", size=4):
    g = Generator(0, dtype)
    x = g.tensor((1, size, size, 3), dtype, *(() if g.is_float else (1 / 255, np.iinfo(dtype).min)))
    y = g.operator("MEAN", [x, g.integers(1, 2)], g.like(x))
    if has_background:
        y = g.operator("PAD", [y, g.integers([0, 0], [1, 0])], g.like(x))
    Path("model.tflite").write_bytes(g.done([x], y))
    return "model.tflite"


def folders(names=tuple(COLOURS)):
    """Six images, of which one is in the wrong folder."""
    for name, colour in zip(names, COLOURS.values(), strict=False):
        Path("data", name).mkdir(parents=True)
        for file in "a.png", "b.JPG":
            Image.new("RGB", (9, 7), colour).save(Path("data", name, file))
    Image.new("RGB", (4, 4), COLOURS["blue"]).save(Path("data", names[0], "a.png"))
    return "data"


def labels(text="red\ngreen\nblue\n"):
    Path("labels.txt").write_bytes(text.encode())
    return "--labels", "labels.txt"


@pytest.fixture
def totals(command):
    """The samples, and how many were right."""

    def run(*arguments):
        found = json.loads(command("eval", *arguments, *QUICK).out)
        return found["samples"], found["correct"]["reference"]["top1"]

    return run


def rows(name="out.csv"):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_report_with_workers(command):
    printed = command("eval", colour_model(), folders(), *labels(), "--workers", 2, "--batch-size", 2).out
    assert printed.startswith("6 samples, 0 unreadable; ")
    assert printed.split()[-5:] == ["reference", "83.33%", "(5/6)", "100.00%", "(6/6)"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffred\r\ngreen\r\nblue\r\n\r\n\r\n",
        "0 red\n1 green\n2 blue",
        "1 red\n2 green\n3 blue",
        "id;name\n2;Blue\n0;RED\n1;green",
        "background\nred\ngreen\nblue",
        "n00000001 red, scarlet\nn00000002 lime, green\nn00000003 blue",
    ],
    ids=repr,
)
def test_labels_as_people_have_them(totals, text):
    assert totals(colour_model(), folders(), *labels(text)) == (6, 5)


@pytest.mark.parametrize(
    ("has_background", "names", "text", "more"),
    [
        (False, ("0", "1", "2"), None, ()),
        (False, ("1", "2", "3"), None, ("--class-offset", -1)),
        (False, ("a", "b", "c"), None, ()),
        (False, ("a", "b", "c"), "red\ngreen\nblue", ("--class-offset", 0)),
        (False, ("7", "5", "3"), "7\n5\n3", ()),
        (False, ("Deep_Red", "02-green", "2"), "deep red\ngreen\nblue", ()),
        (True, tuple(COLOURS), "background\nred\ngreen\nblue", ()),
        (True, tuple(COLOURS), "red\ngreen\nblue", ("--class-offset", 1)),
        (True, ("0", "1", "2"), "background\nred\ngreen\nblue", ()),
        (True, ("1", "2", "3"), None, ()),
        (True, ("n00000001", "n00000002", "n00000003"), "dummy\nred\ngreen\nblue", ()),
        (True, ("a", "b", "c"), None, ("--class-offset", 1)),
    ],
)
def test_folders_find_their_classes(totals, has_background, names, text, more):
    assert totals(colour_model(has_background), folders(names), *(labels(text) if text else ()), *more) == (6, 5)


@pytest.mark.parametrize(
    ("has_background", "names", "text", "cause"),
    [
        (False, ("red", "lime", "blue"), "red\ngreen\nblue", "no label matches the folder 'lime'"),
        (False, ("red", "blue"), "red\nblue\nblue", "'blue' matches the labels of classes 1 and 2"),
        (False, ("1", "2", "3"), None, "if 1 is its first class, pass --class-offset -1"),
        (False, ("0", "1", "two"), None, "'two' does not look like a class"),
        (False, ("a", "b", "tmp"), None, "'tmp' does not look like a class"),
        (False, ("n00000001", "n0000002", "n00000003"), "red\ngreen\nblue", "'n0000002' does not look like a class"),
        (False, ("0", "1", "2"), "1\n2\n3", "'1' is a label and '0' is none"),
        (False, ("0", "9"), None, "classes 0 to 9, but the model 0 to 2"),
        (True, ("a", "b", "c"), None, "3 folders and 4 classes"),
        (True, tuple(COLOURS), "red\ngreen\nblue", "background class, pass --class-offset 1"),
        (True, ("0", "1"), "background\nred\ngreen\nblue", "may be the model's background"),
    ],
)
def test_an_ambiguous_mapping_says_why(command, has_background, names, text, cause):
    arguments = colour_model(has_background), folders(names), *(labels(text) if text else ())
    assert cause in command("eval", *arguments, status=2).err


@pytest.mark.parametrize("offset", [None, 0, 1])
@pytest.mark.parametrize(
    ("names", "text"),
    [
        (("n00000001", "n00000003"), "background\nred\ngreen\nblue"),
        (("red", "grene", "blue"), "background\nred\ngreen\nblue"),
        (("a", "c"), None),
    ],
)
def test_no_offset_numbers_an_incomplete_set_of_folders(command, names, text, offset):
    options = *(labels(text) if text else ()), *(() if offset is None else ("--class-offset", offset))
    assert "folder" in command("eval", colour_model(True), folders(names), *options, status=2).err


def test_a_stray_folder_shifts_no_class(command, totals):
    arguments = colour_model(True), folders(("n00000001", "n00000002", "n00000003")), *labels("dummy\nr\ng\nb")
    Path("data/extra").mkdir()
    assert totals(*arguments) == (6, 5)
    Image.new("RGB", (4, 4)).save("data/extra/x.png")
    assert "'extra' does not look like a class" in command("eval", *arguments, status=2).err


@pytest.mark.parametrize("names", [("class_9", "class_10", "class_11"), ("rot", "gruen", "blau")])
def test_a_sorted_order_that_the_model_contradicts(command, totals, names):
    for name, colour in zip(names, COLOURS.values(), strict=True):
        Path("data", name).mkdir(parents=True)
        for file in "a.png", "b.png", "c.png":
            Image.new("RGB", (4, 4), colour).save(Path("data", name, file))
    assert "number them in sorted order" in command("eval", colour_model(), "data", *QUICK, status=2).err
    assert totals(colour_model(), "data", "--class-offset", 0) == (9, 3 * (sorted(names)[1] == names[1]))


def test_an_empty_folder_does_not_stand_for_a_class(command):
    Path(folders(("a", "b", "c")), "spare").mkdir()
    assert "'spare' has no images" in command("eval", colour_model(True), "data", status=2).err


@pytest.mark.parametrize(("has_background", "colours", "offset"), [(True, (1, 1, 1), 1), (False, (0, 1, 1), -1)])
def test_numbers_that_are_one_off_give_no_accuracy(command, totals, has_background, colours, offset):
    np.savez("data.npz", x=PIXELS[list(colours)], y=np.array(colours) + (not has_background))
    arguments = colour_model(has_background), "data.npz", *labels("background\n" * has_background + "r\ng\nb")
    assert f"pass --class-offset {offset}, or 0" in command("eval", *arguments, *QUICK, status=2).err
    assert (totals(*arguments, "--class-offset", offset), totals(*arguments, "--class-offset", 0)) == ((3, 3), (3, 0))


def test_linked_folders_are_followed_once(totals):
    folders()
    Path("data/green").rename("green"), Path("data/green").symlink_to("../green")
    Path("more").mkdir(), Path("data/red/more").symlink_to("../../more")
    Image.new("RGB", (4, 4), COLOURS["red"]).save("more/x.png")
    Path("data/red/again").symlink_to("more"), Path("data/blue/up").symlink_to(".."), Path("more/loop").symlink_to(".")
    assert totals(colour_model(), "data", *labels()) == (7, 6)


@pytest.mark.parametrize("link", ["data/violet", "data/red/more"])
def test_a_broken_link_may_be_a_folder(command, link):
    folders()
    Path(link).symlink_to("unmounted")
    assert f"{link} is a link to something" in command("eval", colour_model(), "data", *labels(), status=2).err


def test_a_folder_that_cannot_be_read_stops_it(command, monkeypatch):
    def scandir(path, real=os.scandir):  # root reads a folder whatever its mode
        if str(path).endswith("green"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    arguments = colour_model(), folders(), *labels()
    monkeypatch.setattr(os, "scandir", scandir)
    assert "cannot read the folder data/green: Permission denied" in command("eval", *arguments, status=2).err


def with_features(last, width):
    """The first output is `width` features, which favour the wrong class."""
    g = Generator(0, "float32")
    x = g.tensor((1, 4, 4, 3), "float32")
    means = g.operator("MEAN", [x, g.integers(1, 2)], g.like(x))
    weights = g.constant(-np.eye(width, 3, dtype="f"))
    features = g.operator("FULLY_CONNECTED", [means, weights, -1], g.tensor((1, width), "float32", name="features"))
    options = {"beta": 1.0} if last == "SOFTMAX" else {}
    scores = g.operator(last, [means], g.tensor((1, 3), "float32", name="head"), **options)
    Path("model.tflite").write_bytes(g.done([x], features, scores))
    return "model.tflite"


@pytest.mark.parametrize(
    ("last", "width", "text", "more"),
    [
        ("SOFTMAX", 8, None, ()),
        ("SOFTMAX", 3, "red\ngreen\nblue", ()),
        ("ABS", 8, "red\ngreen\nblue", ()),
        ("ABS", 8, "0 red\n1 green\n2 blue", ()),
        ("ABS", 3, None, ("--scores", "head")),
        ("ABS", 3, None, ("--scores", 1)),
    ],
)
def test_features_are_not_taken_for_scores(totals, last, width, text, more):
    assert totals(with_features(last, width), folders("012"), *(labels(text) if text else ()), *more) == (6, 5)


def test_outputs_that_may_both_be_scores(command):
    printed = command("eval", with_features("ABS", 8), folders("012"), status=2).err
    assert "'features' [1, 8] or 'head' [1, 3]; name it with --scores" in printed


def test_nan_scores_are_no_class(command):
    x = PIXELS.astype("f")
    x[[0, 3], 0, 0] = np.nan
    np.savez("data.npz", x=x, y=TARGETS)
    found = json.loads(command("eval", colour_model(dtype="float32"), "data.npz", "--output", "out.csv", *QUICK).out)
    assert (found["correct"]["reference"], found["nan"]) == ({"top1": 2, "top5": 2}, {"reference": 2})
    assert [(row["reference_class"], row["error"]) for row in rows()[:2]] == [("", "a score is NaN"), ("1", "")]
    np.savez("data.npz", x=x * np.nan, y=TARGETS)
    assert "all 4 samples are NaN" in command("eval", "model.tflite", "data.npz", *QUICK, status=2).err
    np.save("x.npy", x[0])
    assert command("run", "model.tflite", "x.npy", *labels()).out == "x.npy: no class: a score is NaN\n"


def test_a_model_of_free_size_takes_pictures_of_several_sizes(totals):
    assert totals(colour_model(size=-1), folders(), *labels()) == (6, 5)


def test_labels_come_from_the_appended_zip(totals):
    with zipfile.ZipFile(colour_model(), "a") as archive:
        archive.writestr("vocabulary.txt", "a\nb\nc\nd\ne\nf")
        archive.writestr("labels.txt", "red\ngreen\nblue")
    assert totals("model.tflite", folders()) == (6, 5)


def test_imagenet_labels_may_lack_the_background(command, data):
    inputs = data / "models" / "inputs"
    for name in "macaw", "chickadee":
        Path("data", name).mkdir(parents=True)
        Image.open(inputs / f"{name}.png").save(f"data/{name}/x.png")
    without = labels((inputs / "imagenet_labels.txt").read_text().partition("\n")[2])
    command("eval", data / "models" / "mobilenet_v2_uint8.tflite", "data", *without, "--output", "out.csv")
    assert [(row["true_class"], row["reference_class"]) for row in rows()] == [("20", "20"), ("89", "89")]


def test_stray_files_are_passed_over_and_unreadable_ones_counted(command):
    folders()
    for name in ".DS_Store", "red/._a.png", "red/Thumbs.db", "red/notes.txt", ".cache/a.png", "red/broken.jpeg":
        Path("data", name).parent.mkdir(exist_ok=True)
        Path("data", name).write_text("junk")
    Path("data/blue/cut.png").write_bytes(Path("data/blue/a.png").read_bytes()[:50])
    Image.new("RGBA", (5, 5), (0, 255, 0, 128)).save("data/green/clear.PNG")
    Image.new("L", (5, 5), 99).save("data/red/grey.bmp")
    printed = command("eval", colour_model(), "data", *labels(), "--output", "out.csv", "--batch-size", 1)
    assert (printed.out.startswith("8 samples, 2 unreadable"), "(7/8)" in printed.out) == (True, True)
    assert ("broken.jpeg" in printed.err, "cut.png" in printed.err) == (True, True)
    assert [row["sample"] for row in rows() if row["error"]] == ["blue/cut.png", "red/broken.jpeg"]


@pytest.mark.parametrize(
    ("options", "score"),
    [
        ((), 0.5 * 200 / 255),
        (("--crop", 1), 200 / 255),
        (("--crop", 1, "--pixel-range", -1, 1), 200 / 127.5 - 1),
        (("--crop", 1, "--mean", 127.5, "--std", 127.5), 200 / 127.5 - 1),
        (("--crop", 0.5, "--mean", 0.4, 0.5, 0.6, "--std", 0.2), (200 / 255 - 0.4) / 0.2),
    ],
)
def test_resizing_and_normalization(command, options, score):
    pixels = np.zeros((8, 16, 3), np.uint8)
    pixels[:, 4:12, 0] = 200
    Path("data/0").mkdir(parents=True)
    Image.fromarray(pixels).save("data/0/x.png")
    command("eval", colour_model(dtype="float32"), "data", *options, "--interpolation", "BOX", "--output", "out.csv")
    assert float(rows()[0]["reference_score"]) == pytest.approx(score, 1e-5)


def test_a_label_stays_text_in_the_csv(command):
    command("eval", colour_model(), folders(("0", "1", "2")), *labels('=1+1\n@x, "y"\nblü'), "--output", "out.csv")
    assert [row["true_label"] for row in rows()[::2]] == ["'=1+1", '\'@x, "y"', "blü"]
    assert [row["reference_class"] for row in rows()] == list("201122")


PIXELS = np.array(list(COLOURS.values()), np.uint8)[[0, 1, 2, 2], None, None].repeat(4, 1).repeat(4, 2)
TARGETS = np.array([0, 1, 2, 0])


@pytest.mark.parametrize(
    ("arrays", "more"),
    [
        ({"x": PIXELS, "y": TARGETS}, ()),
        ({"labels": TARGETS[:, None].astype("f"), "images": PIXELS[:, None]}, ()),
        ({"arr_0": PIXELS, "arr_1": np.eye(3)[TARGETS]}, ()),
        ({"x": PIXELS / 255, "y": TARGETS + 1}, ("--quantize", "--class-offset", -1)),
        ({"x": PIXELS, "y": np.array(["a", "b", "c", "a"])}, ()),
        ({"x_train": PIXELS[:1], "x_test": PIXELS, "y_test": TARGETS}, ("--arrays", "x_test", "y_test")),
    ],
)
@pytest.mark.parametrize(("save", "dtype"), [(np.savez, "uint8"), (np.savez_compressed, "int8")])
def test_arrays(totals, save, dtype, arrays, more):
    save("data.npz", **arrays)
    assert totals(colour_model(dtype=dtype), "data.npz", *more, "--batch-size", 3) == (4, 3)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": PIXELS}, "pass --arrays"),
        ({"x": PIXELS, "y": TARGETS[:3]}, "has 4 samples"),
        ({"x": PIXELS[:, :3], "y": TARGETS}, "one sample needs [1, 4, 4, 3]"),
        ({"x": PIXELS / 255, "y": TARGETS}, "--quantize"),
        ({"x": PIXELS, "y": TARGETS / 2}, "whole class numbers"),
    ],
)
def test_wrong_arrays_leave_the_old_predictions(command, arrays, cause):
    np.savez("data.npz", **arrays)
    Path("out.csv").write_text("old")
    assert cause in command("eval", colour_model(), "data.npz", "--output", "out.csv", status=2).err
    assert (Path("out.csv").read_text(), len(list(Path().iterdir()))) == ("old", 3)


def test_memory_does_not_grow_with_the_arrays(totals):
    np.savez_compressed("data.npz", x=np.zeros((2000, 128, 128, 3), np.uint8), y=np.zeros(2000, int))
    model = colour_model(size=128)
    tracemalloc.start()
    try:
        assert totals(model, "data.npz", "--output", "out.csv") == (2000, 2000)
        assert tracemalloc.get_traced_memory()[1] < 2000 * 128 * 128 * 3 / 4
    finally:
        tracemalloc.stop()


def noise(content, count):
    return data_set(content, *LiteRT(content).random_inputs(np.random.default_rng(0), count))


def data_set(content, x):
    """The classes are those of LiteRT's reference kernels."""
    Path("model.tflite").write_bytes(content)
    np.savez("data.npz", x=x, y=run_alone("reference", content, [[x]])[0][0].reshape(len(x), -1).argmax(1))
    return x


def test_profiles_are_compared(command):
    pixels = np.load(MODEL.with_name("test.npz"))["image"].reshape(360, 1, 8, 8, 1)
    x = data_set(content := MODEL.read_bytes(), (pixels.astype(int) - 128).astype(np.int8))
    reference, xnnpack = (
        LiteRT(content, r).run([x])[0].argmax(2) for r in (OpResolverType.BUILTIN_REF, OpResolverType.AUTO)
    )
    count = (reference != xnnpack).sum()
    printed = command("eval", "model.tflite", "data.npz", "--arithmetic", "Reference,xnnpack").out
    assert count > 0
    assert f"reference and xnnpack differ on {count} of 360 predictions" in printed
    assert ("(360/360)" in printed, f"({360 - count}/360)" in printed) == (True, True)


def test_state_is_reset_between_batches(totals):
    g = Generator(0, "float32")
    x = g.tensor((1, 6), "float32")
    weights = (g.constant(g.rng.standard_normal(shape, "f")) for shape in ((5, 6), (5, 4)))
    inputs = [x, *weights, -1, g.variable((1, 20), "float32")]
    noise(g.done([x], g.operator("SVDF", inputs, g.like(x), rank=1, fusedActivationFunction="NONE")), 30)
    assert totals("model.tflite", "data.npz", "--batch-size", 4) == (30, 30)


def test_two_processes_give_the_same_totals_and_rows(command):
    folders()
    Path("data/green/broken.png").touch()
    arguments = "eval", colour_model(), "data", *labels(), "--batch-size", "3", "--device", "cpu", "--json", "--output"
    alone = json.loads(command(*arguments, "one.csv").out)
    torchrun = "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    both = json.loads(
        subprocess.check_output([sys.executable, "-m", *torchrun, "-m", "tflite_gpu_ops", *arguments, "two.csv"])
    )
    assert both | {"samples_per_second": 0} == alone | {"samples_per_second": 0}
    assert (both["samples"], both["unreadable"], rows("two.csv")) == (6, 1, rows("one.csv"))
