"""Operators on float16 tensors. Each is its float32 form, between a widening and one rounding."""

import functools
import weakref
from dataclasses import replace

import numpy as np

from ...ir.expr import FLOAT32
from ...ir.graph import Value
from ..builder import Builder, loaded
from ..file import Subgraph, Tensor
from ..table import LOWERINGS, Lowering, Types

# Those that LiteRT runs in float16, with its own kernels or only through XNNPACK.
OPERATORS = """
    ABS ADD ATAN2 AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_TO CEIL CONCATENATION CONV_2D COS DENSIFY
    DEPTHWISE_CONV_2D DEPTH_TO_SPACE DIV ELU EMBEDDING_LOOKUP EQUAL EXP FILL FLOOR FULLY_CONNECTED GELU GREATER
    GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGISTIC MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL
    PAD PADV2 PRELU QUANTIZE REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_N1_TO_1 RESIZE_NEAREST_NEIGHBOR ROUND RSQRT SIN
    SOFTMAX SPACE_TO_BATCH_ND SPLIT SQRT SQUARE SQUARED_DIFFERENCE SUB SUM TANH
""".split()  # noqa: SIM905
_LARGEST = float(np.finfo(np.float16).max)
_wide_subgraphs: weakref.WeakKeyDictionary[Subgraph, Subgraph] = weakref.WeakKeyDictionary()


def _halved(types: Types) -> Types:
    return tuple("float16" if kind == "float32" else kind for kind in types)


def _lower(own: Lowering, b: Builder) -> None:
    if own.types_of(b.operator, b.subgraph) in (own.types or ()):
        return own.function(b)
    if b.subgraph not in _wide_subgraphs:
        _wide_subgraphs[b.subgraph] = replace(b.subgraph, tensors=tuple(map(_wide_tensor, b.subgraph.tensors)))
    wide = Builder(b.context, b.index)
    wide.subgraph = _wide_subgraphs[b.subgraph]
    wide.operator, wide.options, wide.profile = b.operator, b.options, b.profile
    wide.values = {index: _widened(b, b.values[index]) for index in b.operator.inputs if index in b.values}
    own.function(wide)
    b.define(*(_narrowed(b, wide.values[index], b.subgraph.tensors[index]) for index in b.operator.outputs))


def _wide_tensor(tensor: Tensor) -> Tensor:
    if tensor.type != "float16":
        return tensor
    stored = None if tensor.stored is None else replace(tensor.packed, dtype=FLOAT32)
    return replace(tensor, type="float32", stored=stored)


def _widened(b: Builder, x: Value) -> Value:
    return b.fused(loaded(x), x.shape, FLOAT32) if x.dtype == np.float16 else x


def _narrowed(b: Builder, y: Value, tensor: Tensor) -> Value:
    if tensor.type != "float16":
        return y
    is_clamped = b.profile.floats.keeps_finite and b.operator.name in ("ADD", "MUL")
    return b.fused(loaded(y).clip(-_LARGEST, _LARGEST) if is_clamped else loaded(y), y.shape, np.float16)


def _serve_float16(name: str) -> None:
    own = LOWERINGS[name]
    if own.types and (added := frozenset(map(_halved, own.types)) - own.types):
        LOWERINGS[name] = replace(own, function=functools.partial(_lower, own), types=own.types | added)


for _name in OPERATORS:
    _serve_float16(_name)
