"""The `run` command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from .support import networks
from .support.litert import LiteRT

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL, SEVEN, LABELS = (EXAMPLES / "digits" / name for name in ("model.tflite", "seven.png", "labels.txt"))


@pytest.fixture
def run(command):
    """Gives standard output if the command is to succeed, and standard error if not."""
    return lambda *arguments, status=0: getattr(command("run", *arguments, status=status), "err" if status else "out")


@pytest.mark.parametrize("model", ["mobilenet_v2_uint8", "mobilenet_v2_int8"])
def test_a_photograph_gets_its_class_and_litert_s_bytes(run, data, model):
    path, inputs = data / "models" / f"{model}.tflite", data / "models" / "inputs"
    printed = run(path, inputs / "macaw.png", "--labels", inputs / "imagenet_labels.txt", "--output", "y.npz")
    assert "macaw.png: macaw (class 89" in printed
    (saved,) = np.load("y.npz").values()
    np.testing.assert_array_equal(
        saved, LiteRT(path.read_bytes()).run([np.array(Image.open(inputs / "macaw.png"))[None, None]])[0][0]
    )


def test_the_training_script_writes_a_model_that_reads_digits(run, tmp_path):
    command = [sys.executable, EXAMPLES / "train_digits.py", "--output", tmp_path, "--epochs", "6"]
    assert int(subprocess.check_output(command, text=True).split()[0]) > 310
    assert "two.png: two (" in run("model.tflite", "two.png", "--labels", "labels.txt")


@pytest.mark.parametrize("name", ["large.JPG", "palette.gif", "alpha.png", "deep.png", "turned.png"])
def test_images_as_people_save_them(run, name):
    image, exif = Image.open(SEVEN), Image.Exif()
    exif[0x0112] = 6  # the camera was held sideways
    image, options = {
        "large.JPG": (image.resize((80, 120), Image.Resampling.NEAREST).convert("RGB"), {}),
        "palette.gif": (image.convert("P"), {}),
        "alpha.png": (image.convert("RGBA"), {}),
        "deep.png": (Image.fromarray(np.array(image, np.uint16) * 257), {}),
        "turned.png": (image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}),
    }[name]
    image.save(name, **options)
    assert f"{name}: seven (" in run(MODEL, name, "--labels", LABELS)


@pytest.mark.parametrize(
    ("shape", "count"), [((8, 8, 1), 1), ((1, 8, 8, 1), 1), ((5, 8, 8, 1), 5), ((5, 1, 8, 8, 1), 5)]
)
def test_arrays_in_every_form_of_batch(run, shape, count):
    x = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    np.save("x.npy", np.asfortranarray(x))
    np.savez("x.npz", anything=x.astype(">i8"))
    run(MODEL, "x.npy", "x.npz", "--output", "y.npz", "--batch-size", 2, "--device", "CPU")
    (want,) = LiteRT(MODEL.read_bytes()).run([x.reshape(count, 1, 8, 8, 1)])
    np.testing.assert_array_equal(np.load("y.npz")["scores"], np.tile(want[:, 0], (2, 1)))


def test_real_values_and_pixel_ranges(run):
    np.save("x.npy", np.array(Image.open(SEVEN))[..., None] / 510)
    assert "--quantize" in run(MODEL, "x.npy", status=2)
    assert run(MODEL, "x.npy", "--quantize").split(":")[1] == run(MODEL, SEVEN, "--pixel-range", 0, 0.5).split(":")[1]


def test_several_inputs_by_name_or_by_position(run):
    Path("sum.tflite").write_bytes(networks.float_sum([2, 3], [3]))
    a, b = np.arange(24.0).reshape(4, 2, 3), np.ones(3)
    np.savez("named.npz", b=b, first=a), np.savez("plain.npz", a, b), np.save("a", a), np.save("b", b)
    for inputs in ["named.npz"], ["plain.npz"], ["a.npy", "b.npy"]:
        run("sum.tflite", *inputs, "--output", "y.npz")
        np.testing.assert_array_equal(next(iter(np.load("y.npz").values())), a + b)
    assert "2 inputs ('a', 'b')" in run("sum.tflite", "a.npy", status=2)


def test_with_no_input_it_runs_on_zeros(run):
    assert "zeros:\n  scores int8[1, 10] [" in run(MODEL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.tflite"], "absent.tflite: no such file"),
        ([SEVEN], "not a .tflite file"),
        ([MODEL, SEVEN, "absent.png"], "absent.png: No such file"),
        ([MODEL, LABELS], "is not an image"),
        ([MODEL, "cut.png"], "cut.png: "),
        ([MODEL, "cut.npy"], "cut.npy is damaged"),
        ([MODEL, "flat.npy"], "needs the shape [1, 8, 8, 1], but got [64]"),
        ([MODEL, SEVEN, "--labels", "titled.txt"], "11 labels, but the model has 10 classes; is one line a title?"),
        ([MODEL, SEVEN, "--labels", SEVEN], "not UTF-8"),
        ([MODEL, "--device", "gpu"], "no device 'gpu'"),
        ([MODEL, "--backend", "fast"], "backend is 'fast'"),
        ([MODEL, "kept.npz"], "also an input"),
        ([MODEL, "--output", "absent/y.npz"], "its folder does not exist"),
    ],
)
def test_a_mistake_gives_one_line_and_loses_nothing(run, arguments, message):
    np.save("flat.npy", np.zeros(64, np.int8))
    Path("cut.png").write_bytes(SEVEN.read_bytes()[:70])
    Path("cut.npy").write_bytes(Path("flat.npy").read_bytes()[:150])
    Path("titled.txt").write_text("Digits\n" + LABELS.read_text())
    Path("kept.npz").write_text("earlier results")
    assert message in run("--output", "kept.npz", *arguments, status=2)
    assert Path("kept.npz").read_text() == "earlier results"


@pytest.mark.parametrize(
    "words",
    [
        "MODEL --top 1 SEVEN --mean 0 --std 255 SEVEN",
        "--std 255 MODEL --mean 0 SEVEN --top 1 SEVEN",
        "MODEL SEVEN --pixel-range 0 1 --top 1 -- SEVEN",
        "MODEL --mean=0 --st 2.55e2 SEVEN SEVEN --top 1",
    ],
)
def test_options_may_stand_anywhere(run, words):
    arguments = ({"MODEL": MODEL, "SEVEN": SEVEN}.get(word, word) for word in words.split())
    assert run("--labels", LABELS, *arguments) == run(MODEL, SEVEN, SEVEN, "--labels", LABELS, "--top", 1)
