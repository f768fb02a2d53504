"""Batches of pictures: their geometry, and the path that a model on a GPU takes. Without one, the CPU stands in."""

import io
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import tflite_gpu_ops as tgo
from tflite_gpu_ops.tools.data import images, transfer
from tflite_gpu_ops.tools.data.images import ImageReader
from tflite_gpu_ops.tools.data.preprocessing import Preprocessing

from .test_cli_inputs import echo

DIGITS = Path(__file__).parents[1] / "examples" / "digits" / "model.tflite"
SHAPE = 1, 20, 24, 3
NORMALIZED = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
CASES = [
    ((SHAPE, "uint8", 1 / 255), {}),
    ((SHAPE, "int8", 1 / 255, -128), {"resize": "tensorflow", "crop": 0.875}),
    ((SHAPE, "int8", 1 / 50, 3), {"resize": "tensorflow", **NORMALIZED}),
    ((SHAPE, "float32"), {"resize": "tensorflow", "letterbox": True, **NORMALIZED}),
    (((1, 3, 20, 24), "float32"), {"resize": "opencv", "letterbox": True, **NORMALIZED}),
    (((1, 20, 24), "int16", 1 / 30000), {"crop": 0.7}),
    (((1, -1, -1, 3), "uint8", 1 / 60, 128), {"size": (9, 40), "letterbox": True, **NORMALIZED}),
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(images, "gpu_of", lambda model: model.device)


@pytest.fixture
def decoder(cpu_as_gpu, monkeypatch):
    """Pillow in the place of torchvision's decoder. It gives the widths of the pictures that were decoded."""
    widths = []

    def decode_jpeg(files, mode, device):
        pictures = [Image.open(io.BytesIO(file.numpy())) for file in files]
        if any("comment" in picture.info for picture in pictures):
            raise RuntimeError("Failed to decode batch")
        widths.extend(picture.width for picture in pictures)
        return [torch.from_numpy(np.atleast_3d(x.convert(mode)).transpose(2, 0, 1).copy()) for x in pictures]

    module = SimpleNamespace(decode_jpeg=decode_jpeg, ImageReadMode=SimpleNamespace(GRAY="L", RGB="RGB"))
    monkeypatch.setitem(sys.modules, "torchvision.io", module)
    return widths


def model_of(*input, device="cpu"):
    return tgo.load(echo(*input), device=device, backend="reference")


def noise(height, width):
    return Image.fromarray(np.random.default_rng([height, width]).integers(0, 256, (height, width, 3), np.uint8))


def smooth(height, width):
    """Decoders agree closely on it, and no turn or mirror maps it to itself."""
    corners = np.uint8([[(20, 60, 40), (120, 90, 60)], [(90, 170, 150), (230, 200, 240)]])
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def odd_files():
    """Mixed sizes and modes, with two files that cannot be read."""
    for number, size in enumerate([(50, 70), (90, 31), (20, 24), (7, 5), (64, 64)]):
        noise(*size).save(f"{number}.png")
    noise(40, 30).convert("L").save("1_grey.jpg")
    noise(41, 30).convert("P").save("2_palette.png", transparency=3)
    Image.fromarray(np.asarray(noise(33, 44))[..., 0].astype(np.uint16) * 257).save("3_deep.png")
    Path("2_text.png").write_text("no picture")
    return [*sorted(Path().glob("*.*g")), Path("missing.png")]


def jpegs():
    """The GPU's have widths below 50."""
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        smooth(57, 32 + orientation).save(f"turned_{orientation}.jpg", exif=exif, quality=95)
    smooth(40, 45).convert("L").save("grey.jpg")
    smooth(40, 51).convert("CMYK").save("cmyk.jpg")
    smooth(40, 52).save("progressive.jpg", progressive=True)
    smooth(40, 53).save("misnamed.jpg", "PNG")
    smooth(40, 54).save("refused.jpg", comment="the stand-in refuses it")
    noise(40, 55).save("short.jpg")
    Path("short.jpg").write_bytes(Path("short.jpg").read_bytes()[:-400])
    Path("empty.jpg").touch()
    return sorted(Path().glob("*.jpg"))


def read(model, paths, **options):
    reader = ImageReader(model, 0, Preprocessing(**options))
    return reader.finish(reader.load(paths))


def assert_same(got, wanted, atol=0):
    assert (list(got.geometries.items()), got.failures) == (list(wanted.geometries.items()), wanted.failures)
    torch.testing.assert_close(got.inputs, wanted.inputs, rtol=0, atol=atol, check_device=False)


class Batches(torch.utils.data.Dataset):
    def __init__(self, reader):
        self.reader = reader

    def __getitem__(self, paths):
        return self.reader.load(paths)


@pytest.mark.parametrize(
    "options", [{}, {"crop": 0.8}, {"crop": 0.8, "resize": "opencv"}, {"letterbox": True}], ids=str
)
@pytest.mark.parametrize("size", [(150, 260), (260, 150)], ids=str)
def test_geometry_leads_back_to_the_picture(size, options):
    pixels = np.zeros((*size, 3), np.uint8)
    top, left = size[0] // 2 - 40, size[1] // 2 - 10
    pixels[top : top + 50, left : left + 40] = 255
    batch = read(model_of((1, 200, 240, 3)), [Image.fromarray(pixels)], **options)
    y, x = (batch.inputs[0][0, 0, :, :, 0] > 0.5).nonzero().T
    box = batch.geometries[0].to_picture(torch.tensor([x.min(), y.min(), x.max() + 1, y.max() + 1]))
    assert box.tolist() == pytest.approx([left, top, left + 40, top + 50], abs=0.7)
    assert batch.geometries[0][:4] == (*size, 200, 240)


@pytest.mark.parametrize(("input", "options"), CASES)
def test_a_batch_is_resized_as_single_pictures_are(input, options, request):
    model, paths = model_of(*input), odd_files()
    wanted = read(model, paths, **options)
    request.getfixturevalue("cpu_as_gpu")
    reader = ImageReader(model, 0, Preprocessing(**options))
    loaded = reader.load(paths)
    assert ([paths[n].name for n in loaded.geometries], len(loaded.failures)) == (["3_deep.png"], 2)
    assert_same(reader.finish(loaded), wanted)


def test_what_finds_no_room_is_resized_by_the_worker(request, monkeypatch):
    model, paths = model_of(SHAPE), odd_files()
    wanted = read(model, paths)
    request.getfixturevalue("cpu_as_gpu")
    monkeypatch.setattr(transfer, "_BYTES_A_PICTURE", 2000)
    reader = ImageReader(model, 0, Preprocessing())
    loaded = reader.load(paths)
    assert 1 < len(loaded.geometries) < len(wanted.geometries)
    assert_same(reader.finish(loaded), wanted)


@pytest.mark.parametrize(("fetches_early", "start_method"), [(False, "fork"), (True, "fork"), (True, "spawn")])
def test_a_worker_uses_its_buffers_again(fetches_early, start_method, request):
    model, paths = model_of(SHAPE), odd_files()
    batches = [(paths * 2)[start : start + 3] for start in range(12)]
    wanted = [read(model, batch) for batch in batches]
    request.getfixturevalue("cpu_as_gpu")
    reader = ImageReader(model, 0, Preprocessing())
    buffers = set()
    loader = torch.utils.data.DataLoader(
        Batches(reader), None, sampler=batches, num_workers=1, multiprocessing_context=start_method
    )
    for loaded, batch in zip(loader, wanted, strict=True):
        (shipment,) = loaded.shipments
        buffers.add(shipment.buffer.memory.data_ptr())
        if fetches_early:
            shipment.pin_memory()
        assert_same(reader.finish(loaded), batch)
    assert len(buffers) <= 3


@pytest.mark.parametrize("shape", [SHAPE, (1, 20, 24, 1), (1, -1, -1, 3)], ids=str)
@pytest.mark.parametrize("part_bytes", [1 << 27, 15_000])
def test_the_gpus_decoder_gets_only_plain_jpegs(shape, part_bytes, request, monkeypatch):
    model, paths = model_of(shape), jpegs()
    wanted = read(model, paths, crop=0.9)
    assert [paths[n].name for n in wanted.failures] == ["empty.jpg", "short.jpg"]
    widths = request.getfixturevalue("decoder")
    monkeypatch.setattr(transfer, "_PART_BYTES", part_bytes)
    assert_same(read(model, paths, crop=0.9, decode="gpu"), wanted)
    assert sorted(widths[1:]) == [*range(32, 42), 45]  # the first tries the decoder


def test_eval_predicts_the_same_on_every_path(command, request):
    Path("photos/0").mkdir(parents=True)
    for path in {*jpegs(), *odd_files()[:-1]}:
        path.rename("photos/0" / path)
    arguments = "eval", DIGITS, "photos", "--class-offset", 0, "--batch-size", 5, "--workers", 1, "--device", "cpu"
    command(*arguments, "--output", "workers.csv")
    widths = request.getfixturevalue("decoder")
    command(*arguments, "--output", "resized.csv")
    assert not widths
    command(*arguments, "--output", "decoded.csv", "--decode", "gpu")
    assert len(set(widths)) > 10
    assert len({Path(f"{name}.csv").read_text() for name in ("workers", "resized", "decoded")}) == 1


def test_decoding_on_the_gpu_names_what_it_lacks(command, request, monkeypatch):
    noise(9, 9).save("x.jpg")
    arguments = "run", echo(), "x.jpg", "--decode", "gpu", "--device", "cpu"
    assert "needs a model on a CUDA device" in command(*arguments, status=2).err
    request.getfixturevalue("cpu_as_gpu")
    monkeypatch.setitem(sys.modules, "torchvision.io", None)
    assert "needs a CUDA build of torchvision" in command(*arguments, status=2).err
    assert "needs --resize pillow and --decode cpu" in command(*arguments, "--interpolation", "box", status=2).err


@pytest.mark.parametrize("library", ["pillow", "tensorflow", "opencv"])
def test_read_images_gives_what_run_feeds(library, command):
    paths = odd_files()[:3]
    command("run", echo(SHAPE), *paths, "--resize", library, "--output", "y.npz", "--backend", "reference")
    batch = tgo.read_images(paths, "model.tflite", resize=library)
    assert batch.shape == (3, *SHAPE[1:])
    np.testing.assert_array_equal(batch.flatten(1), *np.load("y.npz").values())
    assert torch.equal(batch, tgo.read_images(paths, "model.tflite")) == (library == "pillow")


def test_read_images_letterboxes_for_yolo():
    pytest.importorskip("pycocotools")
    from .support.detectors import yolo

    black = Image.new("RGB", (30, 10))
    model = tgo.load(yolo("yolov8"), backend="reference")
    assert tgo.read_images(black, model)[0, 0, 0].tolist() == pytest.approx([114 / 255] * 3)
    assert not tgo.read_images(black, model, task="detection", letterbox=False).any()


def test_read_images_names_a_fault():
    paths = odd_files()
    assert tgo.read_images("0.png", model_of((1, -1, -1, 3))).shape == (1, 50, 70, 3)
    for pictures, options, cause in [
        (paths, {}, "2_text.png is not an image"),
        (paths[:2], {}, "the pictures differ"),
        ([], {}, "at least one picture"),
        (paths[:1], {"resize": "torch"}, "takes pillow, tensorflow or opencv"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tgo.read_images(pictures, model_of((1, -1, -1, 3)), **options)


def through_workers(model, batches, **options):
    reader = ImageReader(model, 0, Preprocessing(**options))
    loader = torch.utils.data.DataLoader(Batches(reader), None, sampler=batches, num_workers=2, pin_memory=True)
    return [reader.finish(loaded) for loaded in loader]


@pytest.mark.gpu
def test_a_gpu_resizes_to_the_cpus_values():
    paths = odd_files()
    for input, options in CASES:
        got = read(model_of(*input, device="cuda"), paths, **options)
        assert got.inputs[0].is_cuda
        assert_same(got, read(model_of(*input), paths, **options))


@pytest.mark.gpu
def test_workers_feed_a_gpu():
    input = (1, 224, 224, 3), "uint8", 1 / 255
    sizes = (375, 500), (500, 333), (640, 400), (120, 90), (480, 640)
    for number, size in enumerate(sizes):
        noise(*size).save(f"{number}.jpg")
    batches = [[f"{(start + n * n) % 5}.jpg" for n in range(6)] for start in range(12)]
    for got, paths in zip(through_workers(model_of(*input, device="cuda"), batches), batches, strict=True):
        assert_same(got, read(model_of(*input), paths))


@pytest.mark.gpu
def test_a_gpu_decodes_nearly_as_pillow_does():
    paths = jpegs()
    batches = [paths, paths[::-1], paths[3:], paths[:9]]
    for shape in SHAPE, (1, 20, 24, 1):
        loaded = through_workers(model_of(shape, device="cuda"), batches, decode="gpu")
        for got, batch in zip(loaded, batches, strict=True):
            assert_same(got, read(model_of(shape), batch), atol=12 / 255)
