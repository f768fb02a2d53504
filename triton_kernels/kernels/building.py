"""From plain data to a kernel, and to its code for a GPU. Neither needs that GPU, or torch."""

from importlib import import_module
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from tflite_gpu_ops.backends.printer import Generated

from .common import Constants
from .generated import function_of


def function(source: str, values: dict[str, Any]) -> tuple[Any, Constants]:
    """The kernel and its last argument."""
    constants = Constants(values)
    for name, text in values.items():
        if isinstance(text, Generated):
            constants.replace(name, function_of(text))
    if isinstance(source, Generated):
        return function_of(source), constants
    module, _, name = source.partition(".")
    return getattr(import_module(f"{__package__}.{module}"), name or "kernel"), constants


def compiled(source: str, values: dict[str, Any], types: tuple, gpu: tuple, options: dict[str, Any]) -> Any:
    kernel, constants = function(source, values)
    signature = dict(zip(kernel.arg_names, (*types, "constexpr"), strict=True))
    fixed = {name: None for name, kind in signature.items() if kind == "constexpr"} | {"C": constants}
    leaves: dict[tuple, str] = {(index,): kind for index, kind in enumerate(types) if isinstance(kind, str)}
    for index, kinds in enumerate(types):
        leaves |= {(index, inner): kind for inner, kind in enumerate(kinds) if isinstance(kinds, tuple)}
    aligned = {path: [["tt.divisibility", 16]] for path, kind in leaves.items() if kind.startswith("*")}
    return triton.compile(triton.compiler.ASTSource(kernel, signature, fixed, aligned), GPUTarget(*gpu), options)


def cubin(*job: Any) -> tuple[bytes, str, int, int]:
    """For `compiled`'s arguments: the code, its entry, its threads and its bytes of shared memory."""
    kernel = compiled(*job)
    return kernel.asm["cubin"], kernel.metadata.name, 32 * kernel.metadata.num_warps, kernel.metadata.shared
