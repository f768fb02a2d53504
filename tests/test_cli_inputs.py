"""What reaches a model from pictures and arrays. The models give back their input."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import tflite_gpu_ops as tgo

from .support import networks
from .support.generators import Generator
from .support.metadata import with_metadata

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = PIXELS[..., :1]
SHAPE = 1, *PIXELS.shape


def echo(shape=SHAPE, dtype="float32", *quantization, **metadata):
    g = Generator(0, dtype)
    x = g.tensor(shape, dtype, *quantization)
    content = g.done([x], g.operator("RESHAPE", [x, g.integers([-1])], g.like(x)))
    Path("model.tflite").write_bytes(with_metadata(g, **metadata) if metadata else content)
    return "model.tflite"


def picture(pixels=PIXELS, name="x.png", **options):
    Image.fromarray(pixels.squeeze()).save(name, **options)
    return name


def array(values):
    np.save("x.npy", values)
    return "x.npy"


@pytest.fixture
def feeds(command):
    """Checks the values that the model gets."""

    def check(values, *arguments):
        command("run", *arguments, "--output", "y.npz", "--backend", "reference")
        got = next(iter(np.load("y.npz").values()))
        np.testing.assert_allclose(got.ravel(), np.ravel(values), atol=1e-5)

    return check


@pytest.mark.parametrize(
    ("shape", "pixels", "values"),
    [
        ((1, -1, -1, 3), PIXELS, PIXELS),
        ((-1, 3, -1, -1), PIXELS, PIXELS.transpose(2, 0, 1)),
        ((-1, -1, 3), PIXELS, PIXELS),
        ((1, -1, -1), GREY, GREY),
        ((1, 4, -1, 3), PIXELS.repeat(2, 0).repeat(2, 1), PIXELS),
    ],
)
def test_a_free_size_is_the_picture_s(feeds, shape, pixels, values):
    feeds(values / 255, echo(shape), picture(pixels), "--interpolation", "nearest")


def test_a_free_size_can_be_cropped_or_set(feeds, command):
    model, large = echo((1, -1, -1, 3)), picture(PIXELS.repeat(2, 0).repeat(2, 1))
    feeds(PIXELS / 255, model, large, "--size", 4, 6, "--interpolation", "box")
    feeds(PIXELS.repeat(2, 0).repeat(2, 1)[2:6, 3:9] / 255, model, large, "--crop", 0.5)
    assert "--size is for free axes" in command("run", echo(), large, "--size", 2, 2, status=2).err


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("unit.tiff", np.float32(GREY / 255)),
        ("bytes.tiff", np.float32(GREY)),
        ("int32.tiff", np.int32(GREY)),
        ("deep.tiff", np.uint16(GREY) * 257),
        ("deep.pgm", np.int32(GREY) * 257),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_deep_pictures(feeds, name, pixels):
    feeds(GREY.repeat(3, 2) / 255, echo(), picture(pixels, name))
    feeds(GREY, echo((1, 4, 6, 1), "uint8", 1 / 255), name)


def test_a_float_picture_keeps_its_fine_steps(feeds):
    feeds(GREY / 1e4, echo((1, 4, 6, 1)), picture(np.float32(GREY / 1e4), "x.tiff"))


@pytest.mark.parametrize(
    "pixels", [np.float32(GREY) - 99, np.float32(GREY) * np.nan, np.int32(GREY) * 9, np.uint16(GREY)]
)
def test_a_picture_whose_white_is_unknown(command, pixels):
    assert "what is black and what is white" in command("run", echo(), picture(pixels, "x.tiff"), status=2).err


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_plain_integers_get_the_pixels(feeds, command, dtype):
    feeds(PIXELS, echo(SHAPE, dtype), picture())
    feeds(PIXELS.astype(int) - 128, "model.tflite", "x.png", "--mean", 128)
    assert "would lose most of them" in command("run", "model.tflite", "x.png", "--pixel-range", 0, 1, status=2).err


def test_what_is_under_transparent_pixels_is_not_seen(feeds, command):
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)
    model, name = echo(), picture(np.concatenate([PIXELS, alpha], 2))
    feeds(np.where(alpha, PIXELS, 0) / 255, model, name)
    feeds(np.where(alpha, PIXELS, 255) / 255, model, name, "--background", "white")
    feeds(np.where(GREY.max() == GREY, 0, GREY).repeat(3, 2) / 255, model, picture(GREY, transparency=int(GREY.max())))
    Image.fromarray(GREY[..., 0].astype(np.uint16) * 257).save("deep.png")
    opaque = Path("deep.png").read_bytes()
    with open("deep.png", "wb") as file:  # older Pillows cannot write this chunk for 16 bits
        file.write(opaque[:33])
        PngImagePlugin.putchunk(file, b"tRNS", bytes([GREY.max()] * 2))
        file.write(opaque[33:])
    feeds(np.where(GREY.max() == GREY, 0, GREY).repeat(3, 2) / 255, model, "deep.png")
    ink = picture(np.concatenate([0 * PIXELS, alpha], 2))
    assert "pass another colour as --background" in command("run", model, ink, status=2).err


@pytest.mark.parametrize("values", [PIXELS, PIXELS.astype(int), PIXELS.astype(float)], ids=lambda x: x.dtype.name)
def test_arrays_are_normalized_as_pictures_are(feeds, values):
    feeds(PIXELS / 50, echo(), array(values), "--std", 50)
    planes = (PIXELS - np.array([10, 20, 30])).transpose(2, 0, 1)
    feeds(planes / 64, echo((1, 3, 4, 6)), array(values.transpose(2, 0, 1)), "--mean", 10, 20, 30, "--std", 64)


def test_only_the_picture_of_several_inputs_is_normalized(feeds):
    Path("sum.tflite").write_bytes(networks.float_sum(SHAPE, [3]))
    feeds(PIXELS[None] / 50 + 7, "sum.tflite", picture(), array(np.full(3, 7.0)), "--std", 50)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "float64"])
def test_quantize_takes_any_array_for_real_values(feeds, dtype):
    feeds(PIXELS // 8 * 4.0 - 100, echo(SHAPE, "int8", 0.25, -100), array((PIXELS // 8).astype(dtype)), "--quantize")


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (PIXELS / 1.0, (), "look like pixels, so round them and save them as uint8"),
        (PIXELS / 1.0, ("--quantize",), "look like pixels"),
        (np.where(PIXELS.max() == PIXELS, 255.0, 0), (), "look like pixels"),
        (PIXELS / 255, (), "--quantize converts real values"),
        (PIXELS - 99.0, (), "the input holds real values from -1 to 0.9922"),
        (PIXELS * np.nan, ("--quantize",), "the array has NaN"),
        (PIXELS, ("--crop", 0.5), "arrays are not resized"),
        (PIXELS, ("--pixel-range", 0, 255), "would lose most of them"),
        (PIXELS / 255, ("--pixel-range", -1, 1), "for pictures and uint8 arrays"),
        (PIXELS / 255, ("--std", 127.5), "on the array's scale"),
        (PIXELS / 1.0, ("--mean", 0.5, "--std", 0.5), "on the array's scale"),
    ],
)
def test_an_array_that_would_be_spoilt(command, values, options, cause):
    printed = command("run", echo(SHAPE, "uint8", 1 / 128, 128), array(values), *options, status=2).err
    assert (cause in printed, "--quantize" in printed) == (True, "--quantize" in cause)


def test_a_mask_is_not_taken_for_pixels(command):
    assert "may be a mask" in command("run", echo(), array(PIXELS % 2), status=2).err


def test_the_metadata_normalizes_unless_options_do(feeds):
    model = echo(mean=[10, 20, 30], std=[64])
    feeds((PIXELS - np.array([10, 20, 30])) / 64, model, picture())
    feeds((PIXELS - np.array([10, 20, 30])) / 64, model, array(PIXELS))
    feeds(PIXELS / 255, model, picture(), "--pixel-range", 0, 1)
    feeds(PIXELS / 255, model, array(PIXELS / 255))


def test_the_metadata_of_a_quantized_input(feeds):
    even = PIXELS // 2 * 2
    feeds((even - 128.0) / 2, echo(SHAPE, "int8", 1 / 32, 0, mean=[128], std=[64]), picture(even))
    feeds(PIXELS, echo(SHAPE, "uint8", 1 / 127.5, 127, mean=[127.5], std=[127.5]), picture())


def test_the_metadata_names_the_classes(command):
    model = echo((1, 3), labels=["red\n\nblue\n"])
    assert tgo.load(model).metadata.labels == ["red", "", "blue"]
    printed = command("run", model, array([1.0, 2.0, 3.0])).out
    assert printed == "x.npy: blue (class 2, score 3); class 1 (class 1, score 2); red (class 0, score 1)\n"
    assert tgo.load(echo()).metadata is None


def test_labels_do_not_make_a_classifier_of_a_map(command):
    model = echo((1, -1, -1, 3), labels=["red\ngreen\nblue"])
    assert "float32[72]" in command("run", model, picture()).out


def test_damaged_metadata_stops_only_what_needs_it(feeds, command):
    model = echo(stored=b"\xff\xff\xff\x0fM001")
    assert "TFLITE_METADATA is damaged" in command("run", model, picture(), status=2).err
    feeds(PIXELS / 255, model, picture(), "--pixel-range", 0, 1)
    feeds(PIXELS / 255, model, array(PIXELS / 255))


def test_published_metadata(command, data):
    path = data / "tasks" / "classifier_float32.tflite"
    metadata = tgo.load(path).metadata
    assert (metadata.mean, metadata.std, len(metadata.labels), metadata.labels[1]) == ([127.5], [127.5], 1001, "tench")
    assert "score 0.486)" in command("run", path, data / "models" / "inputs" / "cat.png", "--top", 1).out
    assert tgo.load(data / "tasks" / "detector_uint8.tflite").metadata.labels[:2] == ["person", "bicycle"]


def test_a_letterbox_keeps_the_proportions(feeds, command):
    boxed = np.pad(PIXELS, [(1, 2), (0, 0), (0, 0)], constant_values=114)
    feeds(boxed / 255, echo((1, 7, 6, 3)), picture(), "--letterbox")
    assert "not both" in command("run", "model.tflite", "x.png", "--letterbox", "--crop", 0.5, status=2).err
