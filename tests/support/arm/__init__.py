"""Arm's LiteRT under an emulator. `install.sh` makes the folder that TFLITE_GPU_OPS_ARM names."""

import atexit
import functools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from . import server

# For each profile, a core that has it and LiteRT's resolver.
RUNTIMES = {
    "xnnpack-arm": ("a76", "AUTO"),
    "xnnpack-a53": ("a53", "AUTO"),
    "builtin-arm": ("a76", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"),
}


def emulated_python(core):
    if "TFLITE_GPU_OPS_ARM" not in os.environ:
        pytest.skip(
            "needs the Arm emulator: run tests/support/arm/install.sh FOLDER, and set TFLITE_GPU_OPS_ARM=FOLDER"
        )
    return Path(os.environ["TFLITE_GPU_OPS_ARM"], f"python-{core}").resolve(strict=True)


@functools.cache
def _server(core):
    """It takes seconds to start, so one serves all tests."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([emulated_python(core), server.__file__], **pipes)
    atexit.register(process.communicate)
    return process


class ArmLiteRT:
    def __init__(self, content, arithmetic, core=None, threads=1):
        usual_core, self.resolver = RUNTIMES[arithmetic]
        self.content, self.core, self.threads = content, core or usual_core, threads

    def run(self, inputs):
        """From a fresh state. Inputs and results have one more axis in front than the file."""
        process, content = _server(self.core), np.frombuffer(self.content, np.uint8)
        server.send(process.stdin, [content, self.resolver, self.threads, *inputs])
        if (reply := server.receive(process.stdout)) is None:
            _server.cache_clear()
            raise RuntimeError("LiteRT ended its process")
        error, *outputs = reply
        if error:
            raise RuntimeError(error)
        return outputs
