"""Our resizing beside the libraries whose values it gives."""

import hashlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from tflite_gpu_ops.tools.data import resizing
from tflite_gpu_ops.tools.data.geometry import framing
from tflite_gpu_ops.tools.data.preprocessing import Preprocessing
from tflite_gpu_ops.tools.data.transfer import interleaved

SIZES = (24, 24), (37, 16), (5, 61), (1, 1)


def mixed_pictures(size, channels=3):
    """Of random sizes, of the input's own and twice that, and very tall, very wide and tiny."""
    random = np.random.default_rng(sum(size))
    shapes = [*random.integers(1, 120, (24, 2)), size, 2 * np.array(size), (700, 3), (3, 700), (1, 1)]
    return [random.integers(0, 256, (*shape, channels), np.uint8) for shape in shapes]


def ours(pictures, size, **options):
    preprocessing = Preprocessing(**options)
    starts = np.cumsum([0, *(x.size for x in pictures)]).tolist()
    sources = {
        n: resizing.Source(interleaved(x.shape, starts[n]), framing(x.shape[:2], size, preprocessing))
        for n, x in enumerate(pictures)
    }
    pixels = torch.from_numpy(np.concatenate([x.ravel() for x in pictures]))
    results = {}
    for plan in resizing.planned(sources, pictures[0].shape[2], preprocessing.resize):
        numbers, group = plan.numbers, resizing.resized(pixels, plan)
        results.update(zip(numbers, group.numpy(), strict=True))
    return [results[n] for n in sources]


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize(("channels", "crop"), [(3, None), (1, None), (3, 0.875), (3, 0.31)])
def test_pillows_bytes(size, channels, crop):
    pictures = mixed_pictures(size, channels)
    for picture, got in zip(pictures, ours(pictures, size, crop=crop), strict=True):
        box = framing(picture.shape[:2], size, Preprocessing(crop=crop)).box
        image = Image.fromarray(picture[..., 0] if channels == 1 else picture)
        np.testing.assert_array_equal(got, np.atleast_3d(image.resize(size[::-1], Image.Resampling.BILINEAR, box)))


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_opencvs_bytes(size, channels):
    cv2 = pytest.importorskip("cv2")
    pictures = mixed_pictures(size, channels)
    for picture, got in zip(pictures, ours(pictures, size, resize="opencv"), strict=True):
        np.testing.assert_array_equal(got, np.atleast_3d(cv2.resize(picture, size[::-1])))


def test_opencv_crops_and_letterboxes():
    cv2 = pytest.importorskip("cv2")
    picture = np.random.default_rng(0).integers(0, 256, (45, 70, 3), np.uint8)
    (cropped,) = ours([picture], (32, 32), resize="opencv", crop=0.8)
    np.testing.assert_array_equal(cropped, cv2.resize(picture[4:41, 17:53], (32, 32)))
    wide, tall = ours([picture, picture.swapaxes(0, 1)], (32, 32), resize="opencv", letterbox=True)
    grey = {"borderType": cv2.BORDER_CONSTANT, "value": (114, 114, 114)}
    np.testing.assert_array_equal(wide, cv2.copyMakeBorder(cv2.resize(picture, (32, 21)), 5, 6, 0, 0, **grey))
    np.testing.assert_array_equal(
        tall, cv2.copyMakeBorder(cv2.resize(picture.swapaxes(0, 1), (21, 32)), 0, 0, 5, 6, **grey)
    )


@pytest.mark.parametrize(
    ("shape", "size", "digest"),
    [
        ((375, 500, 3), (224, 224), "35c29b2b93e2a97b"),
        ((31, 17, 3), (50, 99), "e318a5e9285f546c"),
        ((100, 7, 1), (33, 20), "9259f6437d2488e9"),
        ((1, 1, 3), (3, 4), "0912e28b3110af90"),
    ],
)
def test_tensorflows_floats(shape, size, digest):
    """TensorFlow is too large to install for this. The digests are of `tf.image.resize(picture, size)` in 2.22.1."""
    picture = (np.arange(np.prod(shape)) ** 2 % 251).astype(np.uint8).reshape(shape)
    (got,) = ours([picture], size, resize="tensorflow")
    planes = torch.from_numpy(picture).permute(2, 0, 1)[None].double()
    close = torch.nn.functional.interpolate(planes, size, mode="bilinear")[0].permute(1, 2, 0)
    np.testing.assert_allclose(got, close, atol=0.02)
    assert hashlib.sha256(got.tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize("library", ["pillow", "tensorflow", "opencv"])
def test_groups_are_bounded_and_change_nothing(library, monkeypatch):
    pictures = mixed_pictures((24, 24))
    together = ours(pictures, (24, 24), resize=library)
    monkeypatch.setattr(resizing, "_GROUP_VALUES", 50_000)
    with Calls() as calls:
        np.testing.assert_array_equal(ours(pictures, (24, 24), resize=library), together)
    assert max(calls.results[1:]) <= 2 * 50_000 < calls.results[0]  # the first is all the pixels


def test_launches_do_not_grow_with_the_pictures():
    pictures = mixed_pictures((24, 24))
    with Calls() as few:
        ours(pictures, (24, 24))
    with Calls() as many:
        ours(pictures * 3, (24, 24))
    assert len(many.results) == len(few.results)


class Calls(TorchDispatchMode):
    """Records the size of each operator's result."""

    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.results.append(result.numel())
        return result
