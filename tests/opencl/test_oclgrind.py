"""Oclgrind simulates a device, and reports accesses out of range, races and barriers that threads do not share."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.vendors import GPUS

ROOT = Path(__file__).parents[2]
OCLGRIND = "oclgrind", "--data-races", "--uniform-writes", "--num-threads", "1"

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")


def reported(tmp_path, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYOPENCL_CTX"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [*OCLGRIND, "--log", tmp_path / "log", sys.executable, *arguments]
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    return (tmp_path / "log").read_text(), set(printed.split())


def test_every_source_is_clean(tmp_path):
    log, built = reported(tmp_path, "-m", "tests.opencl.small_shapes", "all", *GPUS)
    assert log == ""
    assert built | {"common", "trial", "byte_dot_trial"} == {
        path.stem for path in ROOT.glob("opencl_fallback/kernels/*.cl")
    }


RACE = """
import pyopencl as cl
context = cl.create_some_context(False)
program = cl.Program(context, "kernel void run(global int* y) { *y = get_global_id(0); }").build()
program.run(cl.CommandQueue(context), (2,), (2,), y := cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)).wait()
"""


def test_a_race_would_be_seen(tmp_path):
    assert "data race" in reported(tmp_path, "-c", RACE)[0]
