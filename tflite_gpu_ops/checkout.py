"""The folders that a wheel holds inside the package, and a checkout at its root."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).parent
_BACKENDS = [f"{__package__}.backends.{name}" for name in ("opencl_fallback", "triton_kernels")]
# An installed copy must not look beside itself: there, `triton_kernels` is another project's package.
_IS_CHECKOUT = not (_PACKAGE / "backends" / "triton_kernels" / "__init__.py").exists()

EXAMPLES = (_PACKAGE.parent if _IS_CHECKOUT else _PACKAGE) / "examples"


class _RootFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(_PACKAGE.parent)]) if name in _BACKENDS else None


def find_backends_at_root() -> None:
    if _IS_CHECKOUT:
        sys.meta_path.insert(0, _RootFinder())
