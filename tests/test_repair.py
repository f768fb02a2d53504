"""`repair`, judged in LiteRT on inputs that it never saw."""

import importlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tflite_gpu_ops as tgo

from .support import twins
from .support.twins import Source, converted, in_litert, pictures, spoiled

FLOAT, INT8 = converted(Source(), False), converted(Source())
SPOILED = spoiled(spoiled(INT8, twins.STEM, 30), twins.LAST, 30)
X, UNSEEN = pictures(160, seed=1), pictures(100, seed=2)


def error(content, twin=FLOAT, x=UNSEEN):
    return np.square(in_litert(content, x)[0] - in_litert(twin, x)[0]).mean()


def test_the_person_detector(data, tmp_path):
    twin, unseen = (data / "models/vww_float32.tflite").read_bytes(), twins.crops(data, 16, 1)
    content = spoiled((data / "models/vww_int8.tflite").read_bytes(), 10, 30)
    tgo.repair(content, twins.crops(data, 16, 0), twin, tmp_path / "new.tflite", steps=1)
    assert error((tmp_path / "new.tflite").read_bytes(), twin, unseen) < error(content, twin, unseen) / 3


@pytest.mark.parametrize("twin", [FLOAT, Source()], ids=["file", "module"])
def test_correction_alone_brings_a_spoiled_file_back(twin, tmp_path):
    outcome = tgo.repair(
        spoiled(SPOILED, twins.LEFT, 9000, operand=2), iter(X.split(50)), twin, tmp_path / "new.tflite", steps=0
    )
    assert (outcome.samples, outcome.held_back, outcome.is_written) == (160, 32, True)
    new = error((tmp_path / "new.tflite").read_bytes())
    assert new < 1.5 * error(INT8) < error(SPOILED) / 10
    assert new / 2 < outcome.error_after < 2 * new


def test_careful_rounding_beats_the_nearest(tmp_path):
    """On weights of a few steps, and pictures whose pixels are alike."""

    def coarser(model, subgraph):
        for index in subgraph.operators[twins.STEM].inputs[1:]:
            tensor, buffer = subgraph.tensors[index], model.buffers[subgraph.tensors[index].buffer]
            codes = buffer.data.view(np.int8 if len(tensor.shape) > 1 else np.int32)
            buffer.data = (codes / 50).round().astype(codes.dtype).view(np.uint8)
            tensor.quantization.scale = tensor.quantization.scale * 50

    content, (x, unseen) = twins.edited(INT8, coarser), (each[:, :1, :1] + each / 8 for each in (X, UNSEEN))
    tgo.repair(content, x, FLOAT, tmp_path / "new.tflite", steps=0)
    assert error((tmp_path / "new.tflite").read_bytes(), x=unseen) < error(content, x=unseen) / 3


def test_distillation_alone_helps(tmp_path):
    with mock.patch.object(importlib.import_module("tflite_gpu_ops.tools.repair"), "corrected", return_value={}):
        tgo.repair(spoiled(INT8, twins.STEM, 4), X, FLOAT, tmp_path / "new.tflite", steps=100)
    assert error((tmp_path / "new.tflite").read_bytes()) < 0.7 * error(spoiled(INT8, twins.STEM, 4))


def test_a_draw_from_more_samples_than_it_keeps(tmp_path):
    """The first ones alone would show nothing."""
    outcome = tgo.repair(SPOILED, [X[:40] * 0, X], FLOAT, tmp_path / "new.tflite", steps=0, max_samples=40)
    assert outcome.samples == 40
    assert outcome.error_before == pytest.approx(error(SPOILED), 0.6)
    assert error((tmp_path / "new.tflite").read_bytes()) < error(SPOILED) / 10


def test_the_command(command):
    for name, content in ("m", SPOILED), ("float", FLOAT), ("old", b"kept"):
        Path(f"{name}.tflite").write_bytes(content)
    np.save("x.npy", X[:20].numpy())
    np.save("few.npy", X[:3].numpy())
    arguments = "--float", "float.tflite", "--steps", 2, "--output"
    assert "nothing was written" in command("repair", "float.tflite", "x.npy", *arguments, "old.tflite", status=1).out
    assert "at least 8 samples" in command("repair", "m.tflite", "few.npy", *arguments, "old.tflite", status=2).err
    assert "is the source" in command("repair", "m.tflite", "x.npy", *arguments, "./m.tflite", status=2).err
    assert (
        "also an input"
        in command("repair", "m.tflite", "x.npy", *arguments, "float.tflite", "--overwrite", status=2).err
    )
    assert [Path(f"{name}.tflite").read_bytes() for name in ("m", "float", "old")] == [SPOILED, FLOAT, b"kept"]
    printed = command("repair", "m.tflite", "x.npy", *arguments, "m.tflite", "--overwrite")
    assert "correcting" in printed.err
    assert "distilling" in printed.err
    assert error(Path("m.tflite").read_bytes()) < error(SPOILED) / 3
