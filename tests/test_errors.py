"""Bad files, bad inputs and back ends that are not there."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert.schema_py_generated import TensorType
from tflite_writer import ModelWriter

import tflite_gpu_ops as tgo

from .support import networks
from .support.backends import HAS_GPU
from .support.cases import CASES
from .support.damage import damaged, runs
from .support.generators import Generator

IMAGE = torch.zeros(1, 6, 6, 3, dtype=torch.int8)


def test_a_missing_file(tmp_path):
    with pytest.raises(tgo.ModelError, match=r"absent\.tflite: no such file") as caught:
        tgo.load(tmp_path / "absent.tflite")
    assert isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\n\n<!DOCTYPE html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "a Git LFS pointer"),
        (b"PK\x03\x04\x14\x00", "a zip bundle"),
        (b"GIF89a", "starts with b'GIF89a'"),
    ],
)
def test_another_kind_of_file(content, cause):
    with pytest.raises(tgo.ModelError, match=cause):
        tgo.load(content)


def test_a_download_that_was_cut_short():
    content = networks.classifier()
    for length in range(8, len(content) - 40, 97):
        with pytest.raises(tgo.ModelError, match="damaged"):
            tgo.load(content[:length])


def test_a_damaged_example_gives_a_model_error_or_a_model_that_runs():
    content = (Path(__file__).parents[1] / "examples" / "digits" / "model.tflite").read_bytes()
    outcomes = [runs(damaged(content, np.random.default_rng(seed))) for seed in range(400)]
    assert 50 < sum(outcomes) < 350


@pytest.mark.parametrize("key", list({key[0]: key for key in CASES}.values()), ids="-".join)
def test_a_damaged_operator_gives_a_model_error_or_a_model_that_runs(key):
    content = CASES[key](Generator(0, key[1]), key[0])
    assert sum(runs(damaged(content, np.random.default_rng(seed))) for seed in range(30)) < 30


def one_operator(name, dtype="float32", custom=False):
    w = ModelWriter()
    x, y = w.tensor([1], "float32"), w.tensor([1], "float32")
    w.custom(name, [x], [y]) if custom else w.operator(name, [x], y)
    w.subgraph.tensors[x].type = w.subgraph.tensors[y].type = getattr(TensorType, dtype.upper())
    w.connect([x], [y])
    return w.content()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (one_operator("edgetpu-custom-op", custom=True), "compiled for an Edge TPU"),
        (one_operator("FlexMul", custom=True), "'FlexMul'; Flex operators need TensorFlow"),
        (one_operator("Mine", custom=True), "'Mine'; register_custom_op"),
        (one_operator("RESHAPE", "string"), r"RESHAPE \(string -> string\)"),
    ],
    ids=range(4),
)
def test_what_cannot_run_is_named(content, message):
    with pytest.raises(tgo.ModelError, match=message):
        tgo.load(content)


def test_one_message_lists_all_unsupported_operators():
    w = ModelWriter()
    x, y, z = (w.tensor([1], "float32") for _ in range(3))
    w.operator("HASHTABLE_SIZE", [x], y)
    w.operator("STABLEHLO_SORT", [y], z)
    w.operator("SOFTMAX", [w.tensor([1], "bool")], w.tensor([1], "bool"))
    w.connect([x], [z])
    with pytest.raises(tgo.ModelError, match=r"HASHTABLE_SIZE, SOFTMAX \(bool -> bool\), STABLEHLO_SORT"):
        tgo.load(w.content())


@pytest.mark.parametrize("limit", [{"tensor_bytes": 200}, {"rank": 3}, {"operators": 2}, {"total_bytes": 300}])
def test_a_limit_is_named(limit):
    with pytest.raises(tgo.ModelError, match=f"Limits\\({next(iter(limit))}="):
        tgo.load(networks.classifier(), limits=tgo.Limits(**limit))(IMAGE)


def test_a_huge_result_is_refused_before_it_is_allocated():
    with pytest.raises(tgo.ModelError, match="tensor_bytes"):
        tgo.load(networks.float_sum([10**6, 1], [1, 10**6]))


@pytest.mark.parametrize(
    ("inputs", "named", "error", "message"),
    [
        ([IMAGE.float()], {}, TypeError, r"'image'.*torch\.int8.*got torch\.float32.*quantize"),
        ([IMAGE.numpy()], {}, TypeError, r"'image'.*got a numpy\.ndarray"),
        ([IMAGE.permute(0, 3, 1, 2)], {}, ValueError, r"'image'.*\[1, 6, 6, 3\], but got \[1, 3, 6, 6\]"),
        ([IMAGE[0]], {}, ValueError, r"got \[6, 6, 3\]"),
        ([], {}, TypeError, "'image'.*is missing"),
        ([IMAGE, IMAGE], {}, TypeError, "takes 1 input"),
        ([IMAGE], {"image": IMAGE}, TypeError, "twice"),
        ([], {"picture": IMAGE}, TypeError, "no input 'picture'; it takes 'image'"),
    ],
)
def test_a_wrong_input(inputs, named, error, message):
    model = tgo.load(networks.classifier())
    with pytest.raises(error, match=message):
        model(*inputs, **named)
    assert model(IMAGE).shape == (1, 10)


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point", "largest", "advice"),
    [
        ("uint8", 1 / 128, 128, 255, "x.round().to(torch.uint8)"),
        ("uint8", 1 / 255, 0, 255, "x.round().to(torch.uint8)"),
        ("int8", 1 / 255, -128, 255, "(x - 128).round().to(torch.int8)"),
        ("uint8", 1 / 255, 0, 1, "model.inputs[0].quantize(x)"),
        ("int8", 1, -128, 255, "model.inputs[0].quantize(x)"),
        ("uint8", 1, 0, 1, None),
        ("int8", 1 / 128, 0, 30000, None),
    ],
)
def test_the_advice_for_floats_keeps_them_apart(dtype, scale, zero_point, largest, advice):
    g = Generator(0, dtype)
    image = g.tensor([1, 256], dtype, scale, zero_point)
    model, x = tgo.load(g.done([image], image)), torch.linspace(0, largest, 256)[None]
    with pytest.raises(TypeError) as caught:
        model(x)
    assert ("quantize(x)" in str(caught.value)) == ("quantize" in (advice or ""))
    assert (advice or f"run from 0 to {largest}, but") in str(caught.value)
    assert advice is None or len(model(eval(advice)).unique()) == 256


def test_a_huge_file_of_another_kind_is_refused_unread(tmp_path):
    with open(tmp_path / "video.tflite", "wb") as file:
        file.truncate(2**28)
    tracemalloc.start()
    try:
        with pytest.raises(tgo.ModelError, match="no TFL3 identifier"):
            tgo.load(tmp_path / "video.tflite")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_the_shorthand_is_refused_where_a_tensor_does_not_lead_with_1():
    with pytest.raises(ValueError, match=r"one more axis in front: \[N, 1, 3\]"):
        tgo.load(networks.float_sum([1, 3], [3]))(torch.zeros(4, 3), torch.zeros(3))


def test_unequal_batches():
    with pytest.raises(ValueError, match="4 in 'first' and 5 in 'second'"):
        tgo.load(networks.float_sum([1, 3], [1, 3]))(torch.zeros(4, 3), torch.zeros(5, 3))


@pytest.mark.parametrize("option", ["backend", "arithmetic", "precision"])
def test_an_unknown_option_lists_the_known_ones(option):
    with pytest.raises(ValueError, match=f"{option} is 'fast'; this version has '"):
        tgo.load(networks.classifier(), **{option: "fast"})


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "cuda", "device": "cpu"},
        {"backend": "triton", "device": "cpu"},
        {"device": "cuda:99"},
        {"device": "gpu"},
    ],
)
def test_a_named_back_end_or_device_never_falls_back(options, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(tgo.BackendError, match="GPU" if "backend" in options else options["device"]):
        tgo.load(networks.classifier(), **options)


def test_auto_takes_the_best_hardware():
    assert {step.backend for step in tgo.load(networks.classifier()).steps()} == {"cuda" if HAS_GPU else "reference"}
