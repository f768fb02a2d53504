"""LiteRT's import paths, and the names that each one offers."""

from importlib import import_module
from typing import Any

# What a stand-in gives as __version__: a release whose interface we have.
VERSIONS = {"ai_edge_litert": "2.4.1", "tensorflow": "2.22.1", "tflite_runtime": "2.14.0"}

_RUNS_MODELS = "Delegate", "Interpreter", "InterpreterWithCustomOps", "SignatureRunner", "load_delegate"
_INTERPRETER = *_RUNS_MODELS, "OpResolverType"
_COMPILED = "CompiledModel", "TensorBuffer"
_ENVIRONMENT = "Environment", "EnvironmentOptions"
_OPTIONS = (
    "CpuKernelMode",
    "CpuOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "IntelOpenVinoOptions",
    "Options",
    "QualcommOptions",
)
# An installed package keeps its other names. They are plain records, which our classes take as they take their own.
REPLACED = {*_RUNS_MODELS, *_COMPILED}

NAMES: dict[str, tuple[str, ...]] = {
    "ai_edge_litert": (),
    "ai_edge_litert.compiled_model": (*_COMPILED, *_ENVIRONMENT, *_OPTIONS),
    "ai_edge_litert.cpu_kernel_mode": ("CpuKernelMode",),
    "ai_edge_litert.cpu_options": ("CpuKernelMode", "CpuOptions"),
    "ai_edge_litert.environment": _ENVIRONMENT,
    "ai_edge_litert.gpu_options": ("GpuOptions",),
    "ai_edge_litert.hardware_accelerator": ("HardwareAccelerator",),
    "ai_edge_litert.intel_openvino_options": ("IntelOpenVinoOptions",),
    "ai_edge_litert.interpreter": _INTERPRETER,
    "ai_edge_litert.options": _OPTIONS,
    "ai_edge_litert.qualcomm_options": ("QualcommOptions",),
    "ai_edge_litert.tensor_buffer": ("TensorBuffer",),
    "tensorflow": (),
    "tensorflow.compat": (),
    "tensorflow.compat.v1": (),
    "tensorflow.compat.v2": (),
    "tensorflow.lite.python": (),
    "tensorflow.lite.python.interpreter": _INTERPRETER,
    "tensorflow.lite.python.lite": ("Interpreter", "OpResolverType", "load_delegate"),
    "tflite_runtime": (),
    "tflite_runtime.interpreter": _INTERPRETER,
}
for _root in "tensorflow", "tensorflow._api.v2":  # an installed TensorFlow keeps its public modules under the second
    for _lite in f"{_root}.lite", f"{_root}.compat.v1.lite", f"{_root}.compat.v2.lite":
        NAMES[_lite] = ("Interpreter",)
        NAMES[f"{_lite}.experimental"] = "OpResolverType", "load_delegate"


def ours(name: str) -> Any:
    module = "interpreter" if name in _INTERPRETER else "interpreter.compiled_model"
    return getattr(import_module(f"..{module}", __package__), name)


def package_of(module: str) -> str:
    return module.partition(".")[0]
