"""Makes one of LiteRT's modules show our classes, or fills an empty module with them."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from .paths import NAMES, REPLACED, VERSIONS, ours, package_of

_overlaid_types: set[type] = set()


def overlay(module: ModuleType, path: str) -> None:
    """Changes what the module shows, and not what it holds, so that its package still works with its own classes.

    TensorFlow's converter, for one, opens files with operators that only TensorFlow has.
    """
    if not NAMES[path]:
        return
    base: Any = type(module).__base__ if type(module) in _overlaid_types else type(module)
    originals = {name: vars(module).get(name) for name in NAMES[path]}

    class Overlaid(base):
        __slots__ = ()

        def __getattribute__(self, name: str) -> Any:
            if name not in originals:
                return base.__getattribute__(self, name)
            original = originals[name]
            held = vars(self).get(name, original)
            if held is not original:  # the script has set it
                return held
            reader = package_of(str(sys._getframe(1).f_globals.get("__name__")))
            if original is not None and (name not in REPLACED or reader == package_of(path)):
                return original
            return ours(name)

        def __dir__(self) -> list[str]:
            return sorted({*base.__dir__(self), *originals})

        def __reduce__(self) -> tuple:
            """cloudpickle, which joblib and Ray use, knows a module only by its exact type."""
            return import_module, (path,)

    _overlaid_types.add(Overlaid)
    vars(object)["__class__"].__set__(module, Overlaid)  # TensorFlow's wrappers would pass an assignment on


def stand_in(module: ModuleType, path: str, reason: str) -> None:
    """`reason` says why the real module is not there."""

    def missing(name: str) -> ModuleType:
        if f"{path}.{name}" in NAMES:
            return import_module(f"{path}.{name}")
        raise AttributeError(
            f"{path}.{name} needs {package_of(path)} itself, which {reason}; "
            "tflite-gpu-ops stands in only for what runs a .tflite file"
        )

    vars(module).update(__all__=list(NAMES[path]), __getattr__=missing)
    vars(module).setdefault("__path__", [])
    if path in VERSIONS:
        vars(module)["__version__"] = VERSIONS[path]
