"""Puts our Interpreter and CompiledModel under LiteRT's import paths. Nothing here imports torch before it must."""

import contextlib
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..limits import Limits
from .imports import redirect_imports

_VARIABLE = "TFLITE_GPU_OPS_EXEC"  # startup/sitecustomize.py reads it too

installed_options: dict[str, Any] = {}


def install(**load_options: Any) -> None:
    """From now on in this process, LiteRT's Interpreter and CompiledModel are ours, under all their import paths.

    They open their files with `load_options`, which are the keywords of `load`. A later call replaces these.
    """
    _check(load_options)
    _activate(load_options)


def environment_that_installs(load_options: Mapping[str, Any]) -> dict[str, str]:
    """A process of this Python that starts with these variables installs first, and so do those that it starts."""
    environment = dict(os.environ)
    _check(load_options)
    folders = str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    environment[_VARIABLE] = json.dumps({"prefix": sys.prefix, "options": load_options}, default=asdict)
    return environment


def install_from_environment() -> None:
    options = json.loads(os.environ[_VARIABLE])["options"]
    if "limits" in options:
        options["limits"] = Limits(**options["limits"])
    _activate(options)


def _activate(options: Mapping[str, Any]) -> None:
    installed_options.clear()
    installed_options.update(options)
    redirect_imports()


def _check(options: Mapping[str, Any]) -> None:
    """Raises now, since a script may take a later error for a missing runtime and go on with another."""
    if options:
        from ..interpreter import open_model

        with contextlib.suppress(ModelError):  # the options are checked before the file
            open_model(b"", dict(options))
