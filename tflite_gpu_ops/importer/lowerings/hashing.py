"""LSH_PROJECTION, and FarmHash's Fingerprint64 that it is built on. An int64 holds the bits of each uint64."""

from collections.abc import Callable

import numpy as np

from ...ir.expr import FLOAT64, INT32, INT64, Expr, constant, param
from ...ir.indexing import Shape, affine, indices, offset_in
from ..builder import Builder, loaded, loaded_at
from ..checks import require
from ..schema.model_generated import LSHProjectionType
from ..table import ANY, FLOAT, lowers
from .bits import chosen, little_endian, reinterpreted
from .operands import require_type

_K0, _K1, _K2 = (
    constant(number - 2**64, INT64) for number in (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F)
)
_SEED_BYTES, _CHUNK = 4, 64

Fetch = Callable[[int], Expr]  # eight bytes of the key, from an offset on


@lowers("LSH_PROJECTION", "LSHProjectionOptions", [(kind, "int32") for kind in ANY], at=[1])
def lsh_projection(b: Builder) -> None:
    """A bit is the sign of a weighted sum of hashes, each of one seed followed by the bytes of one row."""
    seeds, x, kind = b.input(0), b.input(1), b.options["Type"]
    require(kind in (LSHProjectionType.SPARSE, LSHProjectionType.DENSE), f"type {kind} is neither SPARSE nor DENSE")
    require_type(b, FLOAT, 0)
    require(len(seeds.shape) == 2 and 0 < seeds.shape[1] <= 32, f"the seeds have the shape {list(seeds.shape)}")
    require(x.shape and x.operand.size, f"the input has the shape {list(x.shape)}")
    (functions, width), rows = seeds.shape, x.shape[0]
    shape = seeds.operand.size, rows
    b.limits.check_tensor("all its hashes", shape, INT64.itemsize)
    data = reinterpreted(b, x, np.dtype(np.uint8), (rows, x.operand.nbytes // rows))
    seed = loaded(seeds, (shape[0], 1)).view(INT32)

    def byte(offset: int) -> Expr:
        if offset < _SEED_BYTES:
            return seed >> (8 * offset)
        return loaded_at(data, affine([(indices(shape)[1], data.shape[1])], offset - _SEED_BYTES))

    term = loaded(b.fused(_fingerprint(b, byte, _SEED_BYTES + data.shape[1], shape), shape, INT64)).cast(FLOAT64)
    if b.has(2):
        require_type(b, FLOAT, 2)
        require(b.input(2).shape == (rows,), f"it needs a weight for each of {rows} rows")
        term = b.load(2) * term
    bits = b.fused(term.sum(-1) > 0, shape[:1], INT32)
    if kind == LSHProjectionType.DENSE:
        return b.define(bits)
    function, place = indices(seeds.shape)
    signature = (loaded(bits, seeds.shape) << (width - 1 - place)).sum(-1)
    b.compute(signature + (function << (width % 32)), (functions,))


def _fingerprint(b: Builder, byte: Callable[[int], Expr], length: int, shape: Shape) -> Expr:
    """Of keys of at least four bytes."""

    def fetch(offset: int, size: int = 8) -> Expr:
        return little_endian([byte(offset + number) for number in range(size)], 8)

    factor = _K2 + param(2 * length, INT64)
    if length < 8:
        first, last = (fetch(offset, 4).cast(INT64) & 0xFFFFFFFF for offset in (0, length - 4))
        return _mixed((first << 3) + length, last, factor)
    if length <= 16:
        first, last = fetch(0) + _K2, fetch(length - 8)
        return _mixed(_rotated(last, 37) * factor + first, (_rotated(first, 25) + last) * factor, factor)
    if length <= _CHUNK:
        return _medium_fingerprint(fetch, length, factor)
    return _long_fingerprint(b, fetch, length, shape)


def _medium_fingerprint(fetch: Fetch, length: int, factor: Expr) -> Expr:
    first, second = fetch(0) * (_K1 if length <= 32 else _K2), fetch(8)
    last = fetch(length - 8) * factor
    y = _rotated(first + second, 43) + _rotated(last, 30) + fetch(length - 16) * _K2
    z = _mixed(y, first + _rotated(second + _K2, 18) + last, factor)
    if length <= 32:
        return z
    third, fourth = fetch(16) * factor, fetch(24)
    y = (y + fetch(length - 32)) * factor
    z = (z + fetch(length - 24)) * factor
    return _mixed(_rotated(third + fourth, 43) + _rotated(y, 30) + z, third + _rotated(fourth + first, 18) + y, factor)


def _long_fingerprint(b: Builder, fetch: Fetch, length: int, shape: Shape) -> Expr:
    chunks = (length - 1) // _CHUNK
    b.limits.check("loop_turns", chunks, "the number of 64-byte chunks in a row")
    y, zero = _K1 * 81 + 113, constant(0, INT64)
    state = [_K2 * 81 + fetch(0), y, _folded(y * _K2 + 113) * _K2, *[zero] * 4]
    # Each chunk is a step of its own, so that no kernel grows with the rows. The state's axis comes first.
    lane = indices((len(state), *shape))[0]
    for chunk in range(chunks):
        stacked = b.fused(chosen(lane, _absorbed(state, fetch, chunk * _CHUNK, _K1, 1)), (len(state), *shape), INT64)
        places = ((affine([], number), *indices(shape)) for number in range(len(state)))
        state = [loaded_at(stacked, offset_in(stacked.shape, place)) for place in places]
    x, y, z, v0, v1, w0, w1 = state
    factor = _K1 + ((z & 0xFF) << 1)
    w0 = w0 + (length - 1) % _CHUNK
    v0 = v0 + w0
    x, y, z, v0, v1, w0, w1 = _absorbed([x, y, z, v0, v1, w0 + v0, w1], fetch, length - _CHUNK, factor, 9)
    return _mixed(_mixed(v0, w0, factor) + _folded(y) * _K0 + z, _mixed(v1, w1, factor) + x, factor)


def _absorbed(state: list[Expr], fetch: Fetch, start: int, factor: Expr, weight: int) -> list[Expr]:
    x, y, z, v0, v1, w0, w1 = state
    words = [fetch(start + offset) for offset in range(0, _CHUNK, 8)]
    x = (_rotated(x + y + v0 + words[1], 37) * factor) ^ (w1 * weight)
    y = _rotated(y + v1 + words[6], 42) * factor + v0 * weight + words[5]
    z = _rotated(z + w0, 33) * factor
    return [z, y, x, *_weak_hash(words[:4], v1 * factor, x + w0), *_weak_hash(words[4:], z + w1, y + words[2])]


def _weak_hash(words: list[Expr], first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """FarmHash's WeakHashLen32WithSeeds."""
    start = first + words[0]
    total = start + words[1] + words[2]
    return total + words[3], _rotated(second + start + words[3], 21) + _rotated(total, 44) + start


def _mixed(u: Expr, v: Expr, factor: Expr) -> Expr:
    """FarmHash's HashLen16."""
    return _folded((v ^ _folded((u ^ v) * factor)) * factor) * factor


def _folded(x: Expr) -> Expr:
    return x ^ _shifted_down(x, 47)


def _rotated(x: Expr, bits: int) -> Expr:
    return _shifted_down(x, bits) | (x << (64 - bits))


def _shifted_down(x: Expr, bits: int) -> Expr:
    return (x >> bits) & (2 ** (64 - bits) - 1)
