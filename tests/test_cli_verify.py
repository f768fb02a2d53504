"""The `verify` command."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from .support import networks
from .support.generators import Generator
from .support.litert import LiteRT, with_shapes
from .test_cli_run import MODEL, SEVEN


def saved(content):
    Path("model.tflite").write_bytes(content)
    return "model.tflite"


@pytest.mark.parametrize(
    ("options", "other"),
    [
        ((), "LiteRT's reference kernels"),
        ((SEVEN, "--arithmetic", "xnnpack"), "LiteRT's XNNPACK"),
        (("--against", "tflite-micro"), "micro profile against tflite-micro"),
    ],
)
def test_each_profile_agrees_with_its_runtime(command, options, other):
    if "tflite-micro" in options:
        pytest.importorskip("tflite_micro")
    assert f"{other}: all 8 tensors agree" in command("verify", MODEL, *options).out


@pytest.mark.parametrize(
    ("name", "arithmetic"),
    [("mobilenet_v2_int8", "xnnpack"), ("blazeface_float16", "xnnpack"), ("wakeword_int8", "reference")],
)
def test_real_files_agree(command, data, name, arithmetic):
    path = data / "models" / f"{name}.tflite"
    assert "tensors agree" in command("verify", path, "--arithmetic", arithmetic, "--samples", 1).out


def test_two_profiles_differ_where_their_runtimes_do(command):
    model = saved(with_shapes(networks.halving(256)))
    printed = command("verify", model, "--against", "XNNPACK", "--plot", "errors.png", status=1).out
    assert "the first difference is in operator 1 (FULLY_CONNECTED), tensor 'tensor4'" in printed
    assert "by up to 1 step(s)" in printed
    assert Image.open("errors.png").size == (900, 500)


def dump(content, samples):
    oracle = LiteRT(content, keeps_tensors=True)
    indices = [0, *(int(op["outputs"][0]) for op in oracle.interpreter._get_ops_details())]
    return dict(zip(indices, oracle.run(oracle.random_inputs(np.random.default_rng(0), samples), indices), strict=True))


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("form", ["by name", "by index, flat", "raw bytes"])
def test_a_dump_from_a_device(command, form, samples):
    model, tensors = saved(networks.classifier()), dump(networks.classifier(), samples)

    def save():
        forms = {"by name": lambda x: x[:, 0], "by index, flat": np.ravel, "raw bytes": lambda x: x.view(np.uint8)}
        np.savez("dump.npz", **{"tensor" * (form == "by name") + str(n): forms[form](x) for n, x in tensors.items()})

    save()
    assert "all 6 tensors agree" in command("verify", model, "--against", "dump.npz").out
    third = list(tensors)[3]
    tensors[third].flat[5:7] ^= 4
    save()
    printed = command("verify", model, "--against", "dump.npz", status=1).out
    assert f"operator 2 (CONV_2D), tensor 'tensor{third}': 2 of {288 * samples} values, by up to 4 step(s)" in printed


@pytest.mark.parametrize(("change", "status"), [(1e-6, 0), (1e-2, 1), (np.nan, 1)])
def test_floats_have_a_tolerance(command, change, status):
    content = networks.classifier(dtype="float32")
    tensors = dump(content, 1)
    tensors[max(tensors)][0, 0, 0] += change
    np.savez("dump.npz", **{str(index): x for index, x in tensors.items()})
    printed = command("verify", saved(content), "--against", "dump.npz", status=status).out
    assert ("operator 5 (FULLY_CONNECTED)" if status else "floats are within") in printed


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"other": np.zeros(3)}, "no array with the name or the index"),
        ({"tensor3": np.zeros(288, np.int8)}, "needs the input 'tensor0'"),
        ({"tensor0": np.full(108, 0.5)}, "holds float64 values, but the tensor is int8"),
        ({"tensor0": np.zeros(108, np.int8)}, "no operator's result in common"),
        ({"tensor0": np.zeros(108, np.int8), "tensor3": np.zeros(5, np.int8)}, "288 values here, and 5 there"),
    ],
)
def test_a_dump_that_does_not_fit(command, arrays, cause):
    np.savez("dump.npz", **arrays)
    assert cause in command("verify", saved(networks.classifier()), "--against", "dump.npz", status=2).err


def test_an_abort_in_the_other_runtime_is_reported(command):
    g = Generator(0, "int8")
    x = g.tensor((1, 4000), "int8", 1e-4)
    model = saved(g.done([x], g.operator("SOFTMAX", [x], g.tensor([], "int8", 1 / 256, -128), beta=1.0)))
    assert "LiteRT ended its process on this file and input (Aborted)" in command("verify", model, status=2).err


def test_an_operator_that_only_xnnpack_has_names_the_option(command, data):
    (model,) = (data / "models").glob("selfie_segmentation*.tflite")
    assert "pass --arithmetic xnnpack" in command("verify", model, status=2).err
    assert "LiteRT's XNNPACK" in command("verify", model, "--arithmetic", "xnnpack", "--samples", 1).out
