"""Choosing a device, and the `devices` command."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends import placement
from tflite_gpu_ops.backends.opencl_fallback import device as opencl
from tflite_gpu_ops.cli import devices, main

from ..support.networks import classifier
from ..test_cli_run import LABELS, MODEL, SEVEN

pytestmark = pytest.mark.opencl


def described(name, kind, **fields):
    platform = SimpleNamespace(name="Some platform", version="OpenCL 2.0")
    usual = {"available": True, "compiler_available": True, "version": "OpenCL 2.0", "profile": "FULL_PROFILE"}
    usual |= {"vendor": "", "opencl_c_version": "", "extensions": "", "max_compute_units": 2, "local_mem_type": 1}
    usual |= {"max_work_item_sizes": [256] * 3, "max_work_group_size": 256}
    return SimpleNamespace(name=name, type={"cpu": 2, "gpu": 4}[kind], platform=platform, **usual | fields)


@pytest.fixture
def board(monkeypatch):
    devices = {
        "0:0": described("Cortex-A76", "cpu"),
        "1:0": described("Mali-T604", "gpu", version="OpenCL 1.1"),
        "1:1": described("PowerVR GE8320", "gpu", profile="EMBEDDED_PROFILE"),
        "2:0": described("Mali-G610", "gpu"),
    }
    monkeypatch.setattr(opencl, "installed_devices", lambda: devices)
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    return devices


def test_the_default_is_a_gpu_that_can_be_used(board):
    assert (opencl.default_label(), opencl.default_is_gpu()) == ("2:0", True)
    del board["2:0"]
    assert (opencl.default_label(), opencl.default_is_gpu()) == ("0:0", False)


@pytest.mark.parametrize(("wanted", "label"), [("0:0", "0:0"), ("g610", "2:0"), (" POWERVR ", "1:1")])
def test_a_device_is_named_by_its_label_or_part_of_its_name(board, wanted, label):
    assert opencl.label_of(wanted) == label


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opencl_device": "adreno"}, tgo.BackendError, r"no OpenCL device 'adreno'; there are 0:0 \(Cortex-A76\)"),
        ({"opencl_device": "1:1"}, tgo.BackendError, "needs a driver with 64-bit integers"),
        ({"opencl_device": 3}, TypeError, "pyopencl.Device or a string"),
        ({"opencl_device": "2:0", "backend": "triton"}, ValueError, "is for backend='opencl'"),
        ({"backend": "opencl", "device": "cuda"}, tgo.BackendError, "torch tensors on the CPU"),
    ],
)
def test_a_wrong_choice_says_why(board, options, error, message):
    with pytest.raises(error, match=message):
        tgo.load(classifier(), **options)


def test_the_command_lists_vendors_and_what_is_missing(board, capsys, monkeypatch):
    monkeypatch.setattr(placement, "default_is_gpu", lambda: False)
    monkeypatch.setattr(devices, "opencl_obstacle", lambda label: None)
    assert main(["devices"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "0:0 Cortex-A76, vendor unknown (not a GPU), from Some platform opencl: ready" in printed
    assert "Mali-T604, vendor mali, from Some platform opencl: it needs a driver for OpenCL 1.2" in printed
    assert ("cuda:0" in printed) == torch.cuda.is_available()


def test_pyopencl_ctx_is_honoured(monkeypatch):
    for label, handle in opencl.installed_devices().items():  # a driver that is registered twice has two labels
        monkeypatch.setenv("PYOPENCL_CTX", label)
        assert f"on {handle.name.strip()} (OpenCL" in tgo.load(classifier(), backend="opencl").explain()
    monkeypatch.setenv("PYOPENCL_CTX", "no such platform")
    with pytest.raises(tgo.BackendError, match="PYOPENCL_CTX is 'no such platform', which names no device"):
        tgo.load(classifier(), backend="opencl")


@pytest.mark.parametrize("has_gpu", [False, True])
def test_auto_takes_an_opencl_gpu_where_torch_has_none(has_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(opencl, "is_gpu", lambda handle: has_gpu)
    assert tgo.load(classifier()).steps()[0].backend == ("opencl" if has_gpu else "reference")
    assert tgo.load(classifier(), device="cpu").steps()[0].backend == "reference"


def test_a_command_runs_on_a_named_device(capsys):
    arguments = MODEL, SEVEN, "--labels", LABELS, "--opencl-device", opencl.default_label()
    assert main(["run", *map(str, arguments)]) == 0
    assert "seven.png: seven (" in capsys.readouterr().out


def test_without_pyopencl_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(opencl, "find_spec", lambda name: None)
    with pytest.raises(tgo.BackendError, match="pip install pyopencl"):
        tgo.load(classifier(), backend="opencl")


def test_without_a_driver_the_error_says_what_to_install(tmp_path):
    nothing = dict.fromkeys(("OCL_ICD_VENDORS", "PYOPENCL_HOME"), str(tmp_path)) | {"OCL_ICD_FILENAMES": ""}
    command = [sys.executable, "-m", "tflite_gpu_ops", "run", MODEL, "--backend", "opencl"]
    done = subprocess.run(command, env=os.environ | nothing, capture_output=True, text=True)
    assert done.returncode == 2
    assert "found no device; install your GPU vendor's OpenCL driver" in done.stderr
