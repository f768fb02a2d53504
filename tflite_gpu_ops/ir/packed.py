"""Constants that stay as a file stores them, until a kernel needs them in another form."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .expr import FLOAT32, Expr, param
from .indexing import Shape, divided, pick

Read = Callable[[np.ndarray, Expr], Expr]
MOST_KEPT_VALUES = 2**21  # a larger array is unpacked anew for each use, since that takes many times its memory
_CHUNK = 2**20  # values that are unpacked at a time


@dataclass(frozen=True, eq=False)
class PackedArray:
    """The values (code - zero_point) * scale, in order. Zero points and scales are one, or one for each equal run.

    Codes of under 8 bits are signed, and fill a byte from its low end.
    """

    codes: np.ndarray  # flat
    bits: int
    shape: Shape
    dtype: np.dtype  # of the values
    zero_points: np.ndarray | None = None
    scales: np.ndarray | None = None
    _sums: dict[int, np.ndarray] = field(default_factory=dict)  # by the number of rows, for all who share the codes

    @classmethod
    def of(cls, array: np.ndarray) -> "PackedArray":
        return cls(array.ravel(), 8 * array.itemsize, array.shape, array.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_unpacked(self) -> bool:
        return "array" in vars(self)

    @functools.cached_property
    def array(self) -> np.ndarray:
        return self.part(0, self.size).reshape(self.shape)

    def unpacked(self) -> np.ndarray:
        """The same as `array`, but only a small one is kept."""
        is_kept = self.is_unpacked or self.size <= MOST_KEPT_VALUES
        return self.array if is_kept else self.part(0, self.size).reshape(self.shape)

    def part(self, start: int, stop: int) -> np.ndarray:
        """Flat values."""
        count = max((factors.size for factors in (self.zero_points, self.scales) if factors is not None), default=1)
        run = self.size // count if count > 1 else 1
        first, last = start // run, -(-stop // run)
        values = self._codes(first * run, last * run).reshape(-1, run)
        dtype = FLOAT32 if self.dtype.kind == "f" else self.dtype  # NumPy is slow in float16
        for factors, apply in (self.zero_points, np.subtract), (self.scales, np.multiply):
            if factors is not None:
                own = factors[first:last, None] if factors.size > 1 else factors
                values = apply(values, own, dtype=dtype, casting="unsafe")
        return values.astype(self.dtype, copy=False).ravel()[start - first * run :][: stop - start]

    def row_ranges(self) -> list[range]:
        """The first axis, in parts that are small when unpacked."""
        rows = self.shape[0]
        step = max(_CHUNK * rows // self.size, 1)
        return [range(start, min(start + step, rows)) for start in range(0, rows, step)]

    def rows(self, which: range) -> np.ndarray:
        width = self.size // self.shape[0]
        return self.part(which.start * width, which.stop * width).reshape(len(which), *self.shape[1:])

    def code_sums(self) -> np.ndarray:
        """The int32 sum of the codes for each index of the first axis."""
        rows = self.shape[0]
        if rows not in self._sums:
            width = self.size // rows
            parts = (self._codes(each.start * width, each.stop * width) for each in self.row_ranges())
            self._sums[rows] = np.concatenate([part.reshape(-1, width).sum(1, dtype=np.int32) for part in parts])
        return self._sums[rows]

    def at(self, place: Expr, read: Read = pick) -> Expr:
        """The value at a flat place. `read` loads from one of the stored arrays."""
        if self.bits < 8:
            byte, slot = divided(place, 8 // self.bits)
            value = code_in(read(self.codes, byte), slot * self.bits, self.bits)
        else:
            value = read(self.codes, place)
        if self.zero_points is not None:
            value = value - self.factor_at(self.zero_points, place, read)
        if self.scales is not None:
            return value.cast(FLOAT32) * self.factor_at(self.scales, place, read)
        return value.cast(self.dtype)

    def factor_at(self, factors: np.ndarray, place: Expr, read: Read = pick) -> Expr:
        """The scale or the zero point of the value at a flat place."""
        if factors.size == 1:
            return param(factors, factors.dtype)
        return read(factors, divided(place, self.size // factors.size)[0])

    def taken(self, numbers: np.ndarray) -> "PackedArray":
        """The low-bit values that `numbers` name, in its shape. They count from 1, and 0 stands for a zero."""
        flat = numbers.ravel()
        codes = pack_codes(np.pad(self._codes(0, self.size), (1, 0))[flat], self.bits)
        zero_points, scales = (
            None if each is None else np.pad(each.ravel(), (1, 0))[-(-flat // (self.size // each.size))]
            for each in (self.zero_points, self.scales)
        )
        changes = [np.flatnonzero(np.diff(each)) + 1 for each in (zero_points, scales) if each is not None]
        run = np.gcd.reduce(np.concatenate([[flat.size // len(numbers)], *changes]))
        zero_points, scales = (None if each is None else each[::run].copy() for each in (zero_points, scales))
        return PackedArray(codes, self.bits, numbers.shape, self.dtype, zero_points, scales)

    def _codes(self, start: int, stop: int) -> np.ndarray:
        if self.bits >= 8:
            return self.codes[start:stop]
        count = 8 // self.bits
        stored = self.codes[start // count : -(-stop // count)]
        codes = np.empty((len(stored), count), np.int8)
        for slot in range(count):
            codes[:, slot] = (stored << (8 - self.bits * (slot + 1))) >> (8 - self.bits)
        return codes.ravel()[start % count :][: stop - start]


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, which is filled up to whole bytes."""
    count = 8 // bits
    padded = np.pad(codes.astype(np.int8), [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % count)])
    return np.bitwise_or.reduce([(padded[..., at::count] & (2**bits - 1)) << (at * bits) for at in range(count)])


def code_in(word: Expr, first_bit: Expr | int, bits: int) -> Expr:
    """A signed field of an integer of up to 32 bits."""
    return (word << (32 - bits - first_bit)) >> (32 - bits)
