"""Run .tflite models as PyTorch modules: batched, on a GPU, with LiteRT's exact integers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import registration as registration
from .errors import BackendError, ModelError
from .limits import Limits

if TYPE_CHECKING:
    from . import interpreter, nn, ops, selectors
    from .convert.optimize import optimize
    from .convert.to_torch import to_torch
    from .convert.trainable import Trainable
    from .dropin import install
    from .importer.lowerings.custom import register_custom_op
    from .interpreter import Interpreter, InterpreterWithCustomOps, OpResolverType, load_delegate
    from .interpreter.compiled_model import CompiledModel
    from .ir.rounding import quantize_multiplier
    from .ops.dispatch import use_backend
    from .runtime.model import Model, load
    from .runtime.program import Step
    from .runtime.tensor_info import TensorInfo
    from .tools.diagnose import Diagnosis, diagnose
    from .tools.evaluate import Report, evaluate
    from .tools.inputs import read_images
    from .tools.predict import predict
    from .tools.repair import repair

__version__ = "0.2.0"

__all__ = [
    "BackendError",
    "CompiledModel",
    "Diagnosis",
    "Interpreter",
    "InterpreterWithCustomOps",
    "Limits",
    "Model",
    "ModelError",
    "OpResolverType",
    "Report",
    "Step",
    "TensorInfo",
    "Trainable",
    "diagnose",
    "evaluate",
    "install",
    "interpreter",
    "load",
    "load_delegate",
    "nn",
    "ops",
    "optimize",
    "predict",
    "quantize_multiplier",
    "read_images",
    "register_custom_op",
    "repair",
    "selectors",
    "to_torch",
    "use_backend",
]

# These load on first use, so that importing the package does not import torch.
_LAZY = {
    "CompiledModel": ".interpreter.compiled_model",
    "Diagnosis": ".tools.diagnose",
    "Interpreter": ".interpreter",
    "InterpreterWithCustomOps": ".interpreter",
    "Model": ".runtime.model",
    "OpResolverType": ".interpreter",
    "Report": ".tools.evaluate",
    "Step": ".runtime.program",
    "TensorInfo": ".runtime.tensor_info",
    "Trainable": ".convert.trainable",
    "diagnose": ".tools.diagnose",
    "evaluate": ".tools.evaluate",
    "install": ".dropin",
    "load": ".runtime.model",
    "load_delegate": ".interpreter",
    "optimize": ".convert.optimize",
    "predict": ".tools.predict",
    "quantize_multiplier": ".ir.rounding",
    "read_images": ".tools.inputs",
    "register_custom_op": ".importer.lowerings.custom",
    "repair": ".tools.repair",
    "to_torch": ".convert.to_torch",
    "use_backend": ".ops.dispatch",
}
_SUBPACKAGES = "interpreter", "nn", "ops", "selectors"


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f".{name}", __name__)
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
