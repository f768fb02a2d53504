"""Defines each of `torch.ops.tflite_gpu` when it is first asked for, as by a stored program that is being loaded.

So importing the package is enough for such a program, and still imports no torch.
"""

from importlib import import_module
from types import ModuleType
from typing import NoReturn

import wrapt


def _define(name: str) -> NoReturn:
    """A module's `__getattr__` hook. When it raises, torch looks the operator up as usual."""
    if not name.startswith("_"):
        import_module(".runtime.operator" if name == "model" else ".ops", __package__)
    raise AttributeError(name)


def _watch(torch: ModuleType) -> None:
    vars(torch.ops.tflite_gpu)["__getattr__"] = _define


wrapt.register_post_import_hook(_watch, "torch")
