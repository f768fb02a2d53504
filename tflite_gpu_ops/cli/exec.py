"""The `exec` command. A new Python runs the script, so that all else is as with `python SCRIPT`."""

import argparse
import contextlib
import os
import subprocess
import sys

from ..dropin import environment_that_installs
from ..limits import Limits

_LOAD_OPTIONS = "device", "backend", "arithmetic", "precision", "opencl_device"


def main(options: argparse.Namespace) -> int:
    load_options = {name: getattr(options, name) for name in _LOAD_OPTIONS if getattr(options, name) is not None}
    if options.limit:
        load_options["limits"] = Limits(**dict(options.limit))
    environment = environment_that_installs(load_options)
    command = [sys.executable, *options.script]
    if options.owns_process and os.name == "posix":  # then signals reach the script itself
        os.execve(sys.executable, command, environment)
    process = subprocess.Popen(command, env=environment)
    while True:
        with contextlib.suppress(KeyboardInterrupt):  # the script gets it too, and decides whether to end
            return process.wait()
