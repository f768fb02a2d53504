"""Finding a machine's profile: from its dump with `verify --identify`, or from its cores."""

import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflite_gpu_ops as tgo
from tflite_gpu_ops.interpreter import OpResolverType
from tflite_gpu_ops.quantization.profiles import PROFILES
from tflite_gpu_ops.runtime import host

from .support import networks
from .support.arm import emulated_python
from .support.litert import with_shapes
from .test_cli_run import MODEL
from .test_cli_verify import saved

SCRIPT = Path(__file__).parents[1] / "examples" / "dump.py"


def identify(command, model, *options, status=0):
    """The profiles in their order, and the verdict."""
    printed = command("verify", model, "--against", "dump.npz", "--identify", *options, status=status).out
    _, *rows, verdict = printed.splitlines()
    return [row.split()[0] for row in rows], verdict


@pytest.mark.parametrize(("options", "arithmetic"), [((), "xnnpack-a53"), (["--no-delegate"], "builtin-arm")])
def test_the_dump_of_an_arm_board(command, options, arithmetic):
    model = saved(with_shapes(networks.classifier(dtype="uint8", size=16)))
    subprocess.run([emulated_python("a53"), SCRIPT, model, "dump.npz", *options], check=True)
    profiles, verdict = identify(command, model)
    assert sorted(profiles) == sorted(PROFILES)
    assert (profiles[0], verdict) == (arithmetic, f"The dump fits {arithmetic}.")


def test_profiles_that_fit_alike_and_a_dump_that_fits_none(command):
    subprocess.run([sys.executable, SCRIPT, MODEL, "dump.npz"], check=True)
    assert identify(command, MODEL)[1].startswith("The dump fits xnnpack, xnnpack-arm and xnnpack-a53 alike")
    arrays = dict(np.load("dump.npz"))
    next(iter(arrays.values())).flat[0] ^= 1
    np.savez("dump.npz", **arrays)
    verdict = identify(command, MODEL, "--plot", "nearest.png", status=1)[1]
    assert verdict == "No profile fits the dump. The nearest is xnnpack."
    assert Path("nearest.png").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--identify"], "needs --against DUMP.npz"),
        (["--identify", "--against", "dump.npz", "--arithmetic", "micro"], "takes no --arithmetic"),
        (["--arithmetic", "xnnpack-a53"], "this machine does not have the bits of xnnpack-a53"),
    ],
)
def test_what_cannot_be_compared(command, options, cause):
    assert cause in command("verify", MODEL, *options, status=2).err


@pytest.mark.parametrize(
    ("cores", "arithmetic"),
    [
        ([(0x41, 0xD03)] * 4, "xnnpack-a53"),
        ([(0x41, 0xD05), (0x51, 0x801)], "xnnpack-a53"),
        ([(0x41, 0xD05), (0x41, 0xD0B)], "xnnpack-arm"),
        ([(0x48, 0xD03)], "xnnpack-arm"),
        ([], "xnnpack-arm"),
    ],
)
def test_an_interpreter_on_an_arm_host(cores, arithmetic, monkeypatch, tmp_path):
    entry = "processor\t: 0\nCPU implementer\t: {:#x}\nCPU variant\t: 0x0\nCPU part\t: {:#x}\nCPU revision\t: 4\n\n"
    if cores:
        (tmp_path / "cpuinfo").write_text("".join(entry.format(*core) for core in cores))
    monkeypatch.setattr(host, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    for resolver, wanted in zip(OpResolverType, (arithmetic, arithmetic, "reference", "builtin-arm"), strict=True):
        interpreter = tgo.Interpreter(MODEL, experimental_op_resolver_type=resolver, backend="reference")
        assert f"arithmetic={wanted!r}" in repr(interpreter.model)
    assert f"arithmetic={arithmetic!r}" in repr(tgo.CompiledModel.from_file(MODEL, backend="reference").model)
