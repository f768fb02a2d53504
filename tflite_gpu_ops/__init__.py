"""Run .tflite models as PyTorch modules: batched, on a GPU, with LiteRT's exact integers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import BackendError, ModelError
from .limits import Limits

if TYPE_CHECKING:
    from . import nn, ops, selectors
    from .arithmetic.rounding import quantize_multiplier
    from .importer.lowerings.custom import register_custom_op
    from .ops.dispatch import use_backend
    from .runtime.model import Model, load
    from .runtime.program import Step
    from .runtime.tensor_info import TensorInfo

__all__ = [
    "BackendError",
    "Limits",
    "Model",
    "ModelError",
    "Step",
    "TensorInfo",
    "load",
    "nn",
    "ops",
    "quantize_multiplier",
    "register_custom_op",
    "selectors",
    "use_backend",
]

# These load on first use, so that importing the package does not import torch.
_LAZY = {
    "Model": ".runtime.model",
    "Step": ".runtime.program",
    "TensorInfo": ".runtime.tensor_info",
    "load": ".runtime.model",
    "quantize_multiplier": ".arithmetic.rounding",
    "register_custom_op": ".importer.lowerings.custom",
    "use_backend": ".ops.dispatch",
}
_SUBPACKAGES = "nn", "ops", "selectors"


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f".{name}", __name__)
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
