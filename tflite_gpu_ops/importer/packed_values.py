"""Constants that lowering passes on packed. One is unpacked only if something asks for its array."""

import functools
from dataclasses import dataclass

import numpy as np

from ..ir.graph import Value
from ..ir.operations import Operand
from ..ir.packed import PackedArray
from ..limits import Limits


@dataclass
class Unpacker:
    """Holds what one lowering unpacks against the limits."""

    limits: Limits
    total_bytes: int = 0

    def unpacked(self, packed: PackedArray) -> np.ndarray:
        if not packed.is_unpacked:
            self.limits.check_tensor("an unpacked constant", packed.shape, packed.dtype.itemsize)
            self.total_bytes += packed.size * packed.dtype.itemsize
            self.limits.check("total_bytes", self.total_bytes, "the size of the unpacked constants")
        return packed.array


class PackedValue(Value):
    """Reading `constant` unpacks it, so `operand.shared` is the cheap way to tell that a value is constant."""

    packed: PackedArray
    unpacker: Unpacker

    def __init__(self, packed: PackedArray, unpacker: Unpacker) -> None:
        vars(self).update(shape=packed.shape, dtype=packed.dtype, packed=packed, unpacker=unpacker)

    @functools.cached_property
    def constant(self) -> np.ndarray:
        return self.unpacker.unpacked(self.packed)

    @property
    def operand(self) -> Operand:
        return Operand(self.shape, self.dtype, True)


def packed_form(x: Value) -> PackedArray:
    """Of any constant."""
    if isinstance(x, PackedValue):
        return x.packed
    assert x.constant is not None
    return PackedArray.of(x.constant)
