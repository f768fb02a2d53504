"""The import hook for LiteRT's modules."""

import contextlib
import linecache
import re
import sys
import traceback
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .modules import overlay, stand_in
from .paths import NAMES


def redirect_imports() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for path in NAMES.keys() & sys.modules.keys():
        if sys.modules[path] is None:  # which makes an import fail
            del sys.modules[path]
        else:
            overlay(sys.modules[path], path)


def is_stand_in(spec: ModuleSpec) -> bool:
    return isinstance(spec.loader, _StandInLoader)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in NAMES:
            return None
        spec = _real_spec(name, path, target)
        may_stand_in = name != "tensorflow" or not _is_library_that_needs_tensorflow()
        if spec and spec.loader:
            spec.loader = _RealLoader(spec.loader, may_stand_in)
        elif may_stand_in:
            spec = spec or ModuleSpec(name, None, is_package=True)  # a bare folder of that name keeps its files
            spec.loader = _StandInLoader()
        return spec


class _StandInLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        stand_in(module, module.__name__, "is not installed")
        overlay(module, module.__name__)


class _RealLoader(Loader):
    def __init__(self, loader: Loader, may_stand_in: bool) -> None:
        self._loader = loader
        self._may_stand_in = may_stand_in

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__
        try:
            self._loader.exec_module(module)
        except ImportError as error:  # as when its binaries were built for another C library
            if not self._may_stand_in:
                raise
            stand_in(module, path, f"fails to import ({error})")
        overlay(sys.modules.get(path, module), path)  # TensorFlow's modules put a wrapper in their own place


def _real_spec(name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
    later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
    finders = [finder for finder in later if hasattr(finder, "find_spec")]
    with contextlib.suppress(ImportError):
        return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
    return None


def _is_library_that_needs_tensorflow() -> bool:
    """Whether the importer is an installed library that never mentions tf.lite.

    TensorBoard and others import TensorFlow to learn if it is there, and would then fail on a stand-in.
    """
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(2)))
    importer = next((file for file in files if not re.search(r"<frozen |[/\\]importlib[/\\]", file)), "")
    is_library = not {"site-packages", "dist-packages"}.isdisjoint(Path(importer).parts)
    return is_library and not re.search(r"\blite\b", "".join(linecache.getlines(importer)))
