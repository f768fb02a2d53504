"""The Signal library's way from a frame to its spectrum and back. Its FFT rounds as KISS FFT does.

Each pass of butterflies is one region. They are laid out in Stockham's order, which needs no table of places.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ....ir.expr import INT32, INT64, Expr, constant, param, select
from ....ir.graph import Value
from ....ir.indexing import affine, clipped, indices, load, offset_in, pick, within
from ...builder import Builder, loaded, loaded_at
from ...checks import require
from ...table import lowers, same
from ..bits import chosen
from ..custom import custom_name
from .common import bit_length, option, rows_of, vector

_TYPES = same(("float32", "int16", "int32"))
_LEAST, _MOST = -(2**15), 2**15 - 1


@lowers(custom_name("SignalWindow"), "", same(["int16"], 2))
def window(b: Builder) -> None:
    x, weights = b.input(0), vector(b, 1)
    count, rest = divmod(x.operand.size, weights.operand.size)
    require(rest == 0, f"a window of {weights.operand.size} does not fit the shape {list(x.shape)}")
    product = loaded(x, (count, weights.operand.size)) * loaded(weights)
    b.compute((product >> param(option(b, "shift", 0, 31), INT32, (0, 31))).clip(_LEAST, _MOST), x.shape)


@lowers(custom_name("SignalFftAutoScale"), "", same(["int16"]))
def fft_auto_scale(b: Builder) -> None:
    """Shifts a frame up as far as its peak allows.

    tflite-micro's running peak wraps at -32768. That forgets what came before, and the rising negative values after it.
    """
    x = vector(b, 0)
    (place,), value, size = indices(x.shape), loaded(x), param(x.operand.size, INT32)

    def scalar(expression: Expr) -> Expr:
        return loaded(b.fused(expression, (), INT32))

    wrap = scalar(select(value == _LEAST, place, -1).amax(-1))
    is_rising = (wrap >= 0) & (value < 0) & (value > loaded_at(x, clipped(place - 1, x.operand.size)))
    start = scalar(select((place > wrap) & ~is_rising, place, size).amin(-1))
    peak = select(place >= start, abs(value), 0).amax(-1)
    bits = b.fused(select(peak > 0, 15 - bit_length(peak), 0), (), INT32)
    b.define(b.fused(value << loaded(bits), x.shape), bits)


@lowers(custom_name("SignalEnergy"), "", [("int16", "uint32")])
def energy(b: Builder) -> None:
    """Bins outside the range are zeros, where tflite-micro leaves them unwritten."""
    x = vector(b, 0)
    bins = x.operand.size // 2
    start, end = option(b, "start_index"), option(b, "end_index", 0, bins)
    (place,) = indices([bins])
    real, imaginary = (loaded_at(x, affine([(place, 2)], part)) for part in (0, 1))
    is_inside = (place >= param(start, INT32)) & (place < param(end, INT32))
    b.compute(select(is_inside, real * real + imaginary * imaginary, 0), [bins])


@dataclass(frozen=True)
class _Complex:
    real: Expr
    imaginary: Expr

    def __add__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def map(self, function: Callable[[Expr], Expr]) -> "_Complex":
        return _Complex(function(self.real), function(self.imaginary))

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, -self.imaginary)

    def times_i(self) -> "_Complex":
        return _Complex(-self.imaginary, self.real)


class _Arithmetic:
    """Floats, or fractions that fill an integer type. Sums of those wrap, so they are narrowed before a product."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.is_float = dtype.kind == "f"
        self.fraction_bits = 8 * dtype.itemsize - 1
        self.one = 2**self.fraction_bits - 1

    def turns(self, angles: np.ndarray) -> np.ndarray:
        """The cosine and sine of each angle, side by side."""
        pairs = np.stack([np.cos(angles), np.sin(angles)], -1)
        return (pairs if self.is_float else np.floor(0.5 + self.one * pairs)).astype(self.dtype)

    def narrowed(self, z: _Complex) -> _Complex:
        return z.map(lambda x: x.cast(self.dtype))

    def product(self, z: _Complex, turn: _Complex) -> _Complex:
        z = z.map(self._widened)
        exact = _Complex(
            z.real * turn.real - z.imaginary * turn.imaginary, z.real * turn.imaginary + z.imaginary * turn.real
        )
        return exact.map(self._rounded)

    def scaled(self, z: _Complex, factor: float) -> _Complex:
        return z.map(lambda x: self._rounded(self._widened(x) * factor))

    def shrunk(self, z: _Complex, radix: int) -> _Complex:
        """Fractions are divided by the radix before a butterfly, so that they stay in range."""
        return z if self.is_float else self.scaled(z, self.one // radix)

    def halved(self, z: _Complex) -> _Complex:
        return z.map(lambda x: x * 0.5 if self.is_float else x >> 1)

    def _widened(self, x: Expr) -> Expr:
        return x if self.is_float else x.cast(self.dtype).cast(INT64 if self.dtype == INT32 else INT32)

    def _rounded(self, x: Expr) -> Expr:
        return x if self.is_float else ((x + 2 ** (self.fraction_bits - 1)) >> self.fraction_bits).cast(self.dtype)


@lowers(custom_name("SignalRfft"), "", _TYPES)
def rfft(b: Builder) -> None:
    """Even and odd values go through one complex FFT of half the length, and are then told apart."""
    x, a = b.input(0), _Arithmetic(b.result.dtype)
    (rows, size), half = rows_of(x), _half_length(b)
    require(size <= 2 * half, f"rows of {size} are longer than its fft_length")
    row, place = indices((rows, 2 * half))
    is_inside = within(place, size)
    value = load(x, x.dtype, x.operand.size, offset_in((rows, size), (row, place)), is_inside)
    packed = _fft(b, a, b.fused(select(is_inside, value, 0), (rows, half, 2)), is_inverse=False)

    row, place, part = indices((rows, half + 1, 2))
    is_low = place * 2 < param(half, INT32)
    total, turned = _mirrored(a, packed, row, select(is_low, place, param(half, INT32) - place), half, -1)
    total = a.narrowed(total)
    low = a.halved(total + turned)
    high = a.halved(_Complex(total.real - turned.real, turned.imaginary - total.imaginary))
    first = a.shrunk(_at(packed, affine([(row, half)])), 2)
    edge = select(part == 0, select(is_low, first.real + first.imaginary, first.real - first.imaginary), 0)
    is_edge = (place == 0) | (place == param(half, INT32))
    b.compute(select(is_edge, edge, select(is_low, _part(low, part), _part(high, part))), (*x.shape[:-1], 2 * half + 2))


@lowers(custom_name("SignalIrfft"), "", _TYPES)
def irfft(b: Builder) -> None:
    x, a = b.input(0), _Arithmetic(b.result.dtype)
    (rows, size), half = rows_of(x), _half_length(b)
    require(size == 2 * half + 2, f"its fft_length asks for rows of {2 * half + 2}, not {size}")
    row, place, part = indices((rows, half, 2))
    is_low = place * 2 < param(half, INT32)
    total, turned = _mirrored(a, x, row, select(is_low, place, param(half, INT32) - place), half, 1)
    inner = select(is_low, _part(total + turned, part), _part((total - turned).conjugate(), part))
    first, last = (_at(x, affine([(row, half + 1)], end)).real for end in (0, half))
    edge = _part(a.shrunk(_Complex(first + last, first - last), 2), part)
    y = loaded(_fft(b, a, b.fused(select(place == 0, edge, inner), (rows, half, 2)), is_inverse=True))
    b.compute(y / np.float32(2 * half) if a.is_float else y, (*x.shape[:-1], 2 * half))


def _half_length(b: Builder) -> int:
    length = option(b, "fft_length", 4)
    is_served = length == 2 * math.prod(_radices(length // 2))
    require(is_served, f"its fft_length must be even and have no prime factor above 5, unlike {length}")
    return length // 2


def _radices(size: int) -> list[int]:
    """In the order of their passes."""
    found = []
    for radix in 4, 2, 3, 5:
        while size % radix == 0:
            found.append(radix)
            size //= radix
    return found[::-1]


def _at(x: Value, place: Expr) -> _Complex:
    return _Complex(*(loaded_at(x, affine([(place, 2)], part)) for part in (0, 1)))


def _turn(table: np.ndarray, place: Expr) -> _Complex:
    return _Complex(*(pick(table, affine([(place, 2)], part)) for part in (0, 1)))


def _part(z: _Complex, part: Expr) -> Expr:
    return select(part == 0, z.real, z.imaginary)


def _mirrored(a: _Arithmetic, x: Value, row: Expr, place: Expr, half: int, sign: int) -> tuple[_Complex, _Complex]:
    """The sum of a bin and its mirror image's conjugate, and their difference turned by the bin's angle."""
    bins = x.shape[-1] // 2 if sign > 0 else half
    near, far = (_at(x, affine([(row, bins), (clipped(at, bins), 1)])) for at in (place, param(half, INT32) - place))
    near, far = a.shrunk(near, 2), a.shrunk(far.conjugate(), 2)
    turns = a.turns(sign * np.pi * (np.arange(half // 2 + 1) / half + 0.5))
    return near + far, a.product(near - far, _turn(turns, clipped(place, len(turns))))


def _fft(b: Builder, a: _Arithmetic, x: Value, is_inverse: bool) -> Value:
    """Of [rows, size, 2]. Before each pass, a row holds the spectra of its `size // done` interleaved sequences."""
    rows, size, _ = x.shape
    turns = a.turns((2 if is_inverse else -2) * np.pi * np.arange(size) / size)
    done = 1
    for radix in _radices(size):
        count = size // (done * radix)
        row, sequence, lane, place, part = indices((rows, count, radix, done, 2))
        terms = []
        for leg in range(radix):
            at = offset_in((rows, radix, count, done), (row, constant(leg, INT32), sequence, place))
            term = a.shrunk(_at(x, at), radix)
            terms.append(a.product(term, _turn(turns, affine([(place, leg * count)]))) if leg else term)
        results = _butterfly(a, terms, turns[:: size // radix].tolist(), is_inverse)
        x = b.fused(chosen(lane, [_part(z, part) for z in results]), x.shape)
        done *= radix
    return x


def _butterfly(a: _Arithmetic, z: Sequence[_Complex], roots: list[list[float]], is_inverse: bool) -> list[_Complex]:
    """The DFT of two to five terms. `roots` are the cosines and sines of its roots of unity."""
    if len(z) == 2:
        return [z[0] + z[1], z[0] - z[1]]
    if len(z) == 4:
        even, odd, across = z[0] + z[2], z[1] + z[3], z[0] - z[2]
        turned = (z[1] - z[3] if is_inverse else z[3] - z[1]).times_i()
        return [even + odd, across + turned, even - odd, across - turned]
    if len(z) == 3:
        total = z[1] + z[2]
        middle = z[0] - a.halved(a.narrowed(total))
        turned = a.scaled(z[1] - z[2], roots[1][1]).times_i()
        return [z[0] + total, middle + turned, middle - turned]
    (cosine, sine), (double_cosine, double_sine) = roots[1:3]
    outer_sum, inner_sum = z[1] + z[4], z[2] + z[3]
    outer_gap, inner_gap = z[1] - z[4], z[2] - z[3]
    near = z[0] + a.scaled(outer_sum, cosine) + a.scaled(inner_sum, double_cosine)
    far = z[0] + a.scaled(outer_sum, double_cosine) + a.scaled(inner_sum, cosine)
    near_turned = (a.scaled(outer_gap, sine) + a.scaled(inner_gap, double_sine)).times_i()
    far_turned = (a.scaled(outer_gap, double_sine) - a.scaled(inner_gap, sine)).times_i()
    return [z[0] + (outer_sum + inner_sum), near + near_turned, far + far_turned, far - far_turned, near - near_turned]
