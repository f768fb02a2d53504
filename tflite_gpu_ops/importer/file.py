"""What a .tflite file says, as plain values whose indices and sizes have been checked."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import ModelError
from ..ir.indexing import Shape
from ..ir.packed import PackedArray

_PLAIN = "bool", "complex64", "float16", "float32", "float64", "int8", "int16", "int32", "int64"
PACKED_BITS = {"int2": 2, "int4": 4}
# Packed integers unpack to bytes, and a resource is its number in the file.
DTYPES = {name: np.dtype(name) for name in (*_PLAIN, "uint8", "uint16", "uint32", "uint64")}
DTYPES |= dict.fromkeys(PACKED_BITS, np.dtype(np.int8)) | {"resource": np.dtype(np.int32)}
_STATE_WRITERS = {"ASSIGN_VARIABLE", "MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"}  # a generator counts
_STATE_WRITERS |= {
    f"custom operator 'Signal{name}'"
    for name in ("Delay", "FilterBankSpectralSubtraction", "Framer", "OverlapAdd", "Stacker")
}


@dataclass(frozen=True, eq=False)
class Quantization:
    """One scale and zero point, or one for each index along `axis`."""

    scales: np.ndarray
    zero_points: np.ndarray
    axis: int
    stated_axis: int  # as the file has it, even beside one scale

    def broadcastable(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The scales and the zero points, shaped for a tensor of that rank."""
        shape = (-1, *(1,) * (rank - 1 - self.axis)) if self.scales.size > 1 else ()
        return self.scales.reshape(shape), self.zero_points.reshape(shape)


@dataclass(frozen=True, eq=False)
class Blocks:
    """Blockwise quantization: a scale, and perhaps a zero point, for each `size` values along the last axis."""

    size: int
    scales: np.ndarray
    zero_points: np.ndarray | None
    has_shape: bool  # the file gives a block's shape and not only its size, which picks other kernels in LiteRT


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    dynamic_axes: frozenset[int]
    type: str  # such as "int8", or "custom-quantized int4" where more than the element type decides what can read it
    quantization: Quantization | None
    stored: np.ndarray | PackedArray | None
    is_variable: bool = False
    sparsity: dict[str, Any] = field(default_factory=dict)  # how it was stored, in LiteRT's words; `data` is dense
    bounds: tuple[float, float] | None = None  # for a float that stands in for a quantized tensor
    blocks: Blocks | None = None  # in place of `quantization`

    @property
    def data(self) -> np.ndarray | None:
        """A constant's values. Packed ones are unpacked for good, where `stored` costs nothing."""
        return self.stored.array if isinstance(self.stored, PackedArray) else self.stored

    @property
    def packed(self) -> PackedArray:
        """Of a constant."""
        assert self.stored is not None
        return self.stored if isinstance(self.stored, PackedArray) else PackedArray.of(self.stored)

    @property
    def dequantized(self) -> PackedArray:
        """The real values of a tensor with blocks."""
        assert self.blocks is not None
        blocks, dtype = self.blocks, np.dtype(np.float32)
        return replace(self.packed, dtype=dtype, zero_points=blocks.zero_points, scales=blocks.scales)

    @property
    def dtype(self) -> np.dtype:
        if self.type not in DTYPES:
            raise ModelError(f"tensor {self.name!r} is {self.type}, which is not supported")
        return DTYPES[self.type]

    @property
    def is_quantized(self) -> bool:
        """Plain integers have no scale, or one of zero."""
        return self.type in ("int8", "uint8", "int16") and bool(self.quantization and self.quantization.scales.any())


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    inputs: tuple[int, ...]  # -1 stands for an absent one
    outputs: tuple[int, ...]
    options_type: str
    options: dict[str, Any]  # by the schema's accessor names, such as "StrideH"
    custom_options: bytes = b""
    intermediates: tuple[int, ...] = ()
    version: int = 1


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(frozen=True, eq=False)
class ModelFile:
    subgraphs: tuple[Subgraph, ...]
    signatures: dict[str, Signature]

    @functools.cached_property
    def resources(self) -> dict[tuple, int]:
        """The resource variables, numbered in the order in which the file first mentions them."""
        names = dict.fromkeys(map(resource_name, self._operators("VAR_HANDLE")))
        return {name: number for number, name in enumerate(names)}

    @functools.cached_property
    def initializers(self) -> list[int]:
        return sorted({operator.options.get("InitSubgraphIndex", 0) for operator in self._operators("CALL_ONCE")})

    @functools.cached_property
    def changes_state(self) -> bool:
        """Otherwise variables keep their first values, and are constants."""
        return any(
            any(op.name in _STATE_WRITERS for op in subgraph.operators) or any(x.is_variable for x in subgraph.tensors)
            for index, subgraph in enumerate(self.subgraphs)
            if index not in self.initializers
        )

    def _operators(self, name: str) -> list[Operator]:
        return [operator for subgraph in self.subgraphs for operator in subgraph.operators if operator.name == name]


def resource_name(handle: Operator) -> tuple:
    return handle.options.get("Container") or b"", handle.options.get("SharedName") or b""
