"""Custom operators: MediaPipe's transposed convolution, the Hadamard rotation, and those that a user serves."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from flatbuffers import flexbuffers

from ...errors import ModelError
from ...ir.expr import INT32, Expr, constant, select
from ...ir.graph import Value
from ...ir.indexing import indices, offset_in
from ...ir.operations import Extern
from ...tensors import torch_dtype, upload
from ..builder import Builder, literal, loaded_at
from ..checks import known, require
from ..file import Tensor
from ..schema.model_generated import Padding
from ..table import FLOAT, lowers, same
from .convolution import transposed_convolution
from .products import Filters

_MOST_RADIX = 16  # a kernel loads so many values for each result


def custom_name(name: str) -> str:
    return f"custom operator {name!r}"


def flexible_options(b: Builder) -> dict[str, Any]:
    return parsed_options(b.operator.custom_options)


def parsed_options(raw: bytes) -> dict[str, Any]:
    """The FlexBuffer map that converters write. Other bytes come under the key "raw"."""
    try:
        return flexbuffers.GetRoot(raw).AsMap.Value if raw else {}
    except (AssertionError, LookupError, RecursionError, TypeError, ValueError, struct.error):
        return {"raw": raw}


@lowers(custom_name("Convolution2DTransposeBias"), "", same(FLOAT, 3))
def convolution_transpose_bias(b: Builder) -> None:
    require(len(b.operator.custom_options) >= 12, "its options are missing")
    mode, across, down = struct.unpack_from("<3i", b.operator.custom_options)
    require(mode in (1, 2), f"padding {mode} is neither SAME nor VALID")
    activation = b.operator.custom_options[12:16]
    require(not any(activation), "it cannot have a fused activation")
    sizes = zip(b.input(0).shape[1:3], b.input(1).shape[1:3], (down, across), strict=True)
    is_same = mode == 1
    size = tuple(stride * (n - 1) + k - max(k - (n - 1) % stride - 1, 0) * is_same for n, k, stride in sizes)
    filters = Filters(b.input(1), b.tensor(1), 0, b.input(2))
    b.define(transposed_convolution(b, 0, filters, size, (down, across), Padding.SAME if is_same else Padding.VALID))


@lowers(custom_name("aeq.hadamard_rotation"), "", same(FLOAT))
def hadamard_rotation(b: Builder) -> None:
    """The normalized Walsh-Hadamard transform of each run of values. Like LiteRT, it ignores the vector of signs."""
    x, size = b.input(0), flexible_options(b).get("hadamard_size")
    if not isinstance(size, int) or size < 1 or size & (size - 1):
        raise ModelError(f"its hadamard_size must be a power of two, not {size!r}")
    require(x.shape and x.shape[-1] % size == 0, f"the shape {list(x.shape)} must end in a multiple of {size}")
    stride = 1
    while stride * _MOST_RADIX < size:
        x = b.fused(_butterflies(x, stride, _MOST_RADIX), x.shape)
        stride *= _MOST_RADIX
    b.compute(_butterflies(x, stride, size // stride) * np.float32(1 / math.sqrt(size)), x.shape)


def _butterflies(x: Value, stride: int, radix: int) -> Expr:
    """The rounds that mix `radix` values, `stride` apart. The sums are LiteRT's, in its order."""
    shape = x.operand.size // (radix * stride), radix, stride
    outer, own, inner = indices(shape)
    terms = [loaded_at(x, offset_in(shape, (outer, constant(other, INT32), inner))) for other in range(radix)]
    for bit in range(radix.bit_length() - 1):
        sign = select((own & (1 << bit)) == 0, 1.0, -1.0)
        terms = [first + sign * second for first, second in zip(terms[::2], terms[1::2], strict=True)]
    return terms[0]


def register_custom_op(name: str, function: Callable[..., Any]) -> None:
    """Serve a custom operator in the files that are loaded from now on.

    `function(options, *tensors)` gets one sample's tensors, and gives a tensor or a sequence of them.
    """
    if not isinstance(name, str) or not callable(function):
        raise TypeError("register_custom_op takes the operator's name and a function")

    @lowers(custom_name(name), "", None)
    def lower(b: Builder) -> None:
        positions, options = list(filter(b.has, range(len(b.operator.inputs)))), flexible_options(b)
        inputs, outputs = list(map(b.input, positions)), [b.subgraph.tensors[index] for index in b.operator.outputs]
        is_declared = all(y.shape and y.dynamic_axes <= {0} for y in outputs)
        is_declared &= all(b.input(at).shape == b.tensor(at).shape for at in positions)

        def call(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            results = function(dict(options), *(x.clone() for x in tensors))
            return _checked(name, [results] if isinstance(results, torch.Tensor) else results, outputs, is_declared)

        if is_declared:
            b.define(
                *b.add_all(
                    Extern(b.operator.name.lower(), call, is_foreign=True),
                    inputs,
                    [(y.shape, y.dtype) for y in outputs],
                )
            )
        else:  # only a run can tell the shapes
            arguments = [upload(known(x), torch.device("cpu")) for x in inputs]
            b.define(*(literal(np.array(y.numpy(force=True))) for y in call(*arguments)))


def _checked(
    name: str, results: Sequence[torch.Tensor], outputs: Sequence[Tensor], is_declared: bool
) -> Sequence[torch.Tensor]:
    got = [(y.dtype, list(y.shape) if is_declared else "any") for y in results]
    want = [(torch_dtype(y.dtype), list(y.shape) if is_declared else "any") for y in outputs]
    if got != want:
        raise ModelError(f"the function for {name!r} gave {got}, but the file declares {want}")
    return results
