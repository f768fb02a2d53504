"""From plain data to a kernel, and to its code for a GPU. Neither needs that GPU, or torch."""

import functools
import re
from importlib import import_module
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from tflite_gpu_ops.backends.printer import Generated

from .common import Constants
from .generated import function_of

_PACKED_SUM = re.compile(r"add\.[su]16x2\s+(%\w+),\s*(\S+),\s*(\S+);")
_HALF_BY_HALF = (
    r"{.reg .b32 a, b; .reg .b16 a0, a1, b0, b1; mov.b32 a, \2; mov.b32 b, \3; mov.b32 {a0, a1}, a; "
    r"mov.b32 {b0, b1}, b; add.s16 a0, a0, b0; add.s16 a1, a1, b1; mov.b32 \1, {a0, a1};}"
)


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
    code = triton.compile(triton.compiler.ASTSource(kernel, signature, fixed, aligned), GPUTarget(*gpu), options)
    split_packed_sums(code)
    return code


def split_packed_sums(kernel: Any) -> None:
    """Assembles a compiled kernel anew if it adds pairs of 16-bit integers. It must not have been loaded.

    From Hopper on, LLVM packs small indices so, and ptxas 12.8 and 12.9 then drop some of the constant addends.
    """
    ptx, count = _PACKED_SUM.subn(_HALF_BY_HALF, kernel.asm.get("ptx", ""))
    if count:
        options, target = kernel.metadata, kernel.metadata.target
        kernel.kernel = triton.compiler.make_backend(target).make_cubin(ptx, {}, options, target.arch)
        kernel.asm.update(ptx=ptx, cubin=kernel.kernel)


# Triton's own launcher keeps its kernels, and an operator binds them again at each call.
split_packed_sums_once = functools.cache(split_packed_sums)


def cubin(*job: Any) -> tuple[bytes, str, int, int]:
    """For `compiled`'s arguments: the code, its entry, its threads and its bytes of shared memory."""
    kernel = compiled(*job)
    return kernel.asm["cubin"], kernel.metadata.name, 32 * kernel.metadata.num_warps, kernel.metadata.shared
