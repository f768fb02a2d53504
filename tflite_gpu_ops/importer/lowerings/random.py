"""Random numbers, from generators that are pure functions of a key and a counter.

A word is a 32-bit number without a sign, held in an int64.
"""

import math

import numpy as np

from ...ir.expr import FLOAT32, FLOAT64, INT32, INT64, Expr, call, constant, maximum, param, select
from ...ir.indexing import divided, indices, offset_in
from ..builder import Builder, loaded, loaded_at
from ..checks import require
from ..file import Tensor
from ..schema.model_generated import RngAlgorithm
from ..table import INDICES, lowers
from .bits import chosen, computable, reinterpreted
from .search import partition_point

_WORD = 2**32 - 1
_COUNTER = Tensor("the generator's counter", (), frozenset(), "int64", None, None)


@lowers("RANDOM_STANDARD_NORMAL", "RandomOptions", [("float32",)])
@lowers("RANDOM_UNIFORM", "RandomOptions", [("float32",)])
def random_floats(b: Builder) -> None:
    shape = b.integers(0)
    b.limits.check_tensor("the result", tuple(shape), FLOAT32.itemsize)
    count = math.prod(shape)
    block, lane = divided(indices([count])[0], 4)
    words = _next_blocks(b, block, -(-count // 4))
    if b.operator.name == "RANDOM_UNIFORM":
        return b.compute(_fraction(chosen(lane, words)), shape)
    # Box and Muller's transform makes two values of each two words.
    pair, member = divided(lane, 2)
    radius = call("sqrt", -2.0 * call("log", maximum(_fraction(chosen(pair, words[::2])), 1e-7)))
    angle = _fraction(chosen(pair, words[1::2])) * (2 * math.pi)
    b.compute(select(member == 0, call("sin", angle), call("cos", angle)) * radius, shape)


@lowers("MULTINOMIAL", "RandomOptions", [("float32", index) for index in INDICES])
def multinomial(b: Builder) -> None:
    """A logit that is not finite is never drawn."""
    logits, (draws,) = b.input(0), b.integers(1)
    require(len(logits.shape) == 2 and logits.shape[1] > 0, f"the logits have the shape {list(logits.shape)}")
    require(draws >= 0, f"it cannot draw {draws} times")
    rows, classes = logits.shape
    b.limits.check_tensor("the result", (rows, draws), b.result.dtype.itemsize)
    logit = loaded(logits)
    is_finite = abs(logit) < math.inf
    largest = select(is_finite, logit, -math.inf).amax(-1)
    weights = b.fused(select(is_finite, call("exp", logit.cast(FLOAT64) - largest), 0.0), logits.shape, FLOAT64)
    sums = b.extern(lambda weights: weights.cumsum(1), [weights], logits.shape, FLOAT64)
    row, _ = at = indices((rows, draws))
    block, pair = divided(offset_in((rows, draws), at), 2)
    words = _next_blocks(b, block, rows * -(-draws // 4) * 2048)  # LiteRT skips far more than it uses
    fraction = (((chosen(pair, words[::2]) & 0xFFFFF) << 32) | chosen(pair, words[1::2])).cast(FLOAT64) * 2.0**-52

    def sum_up_to(place: Expr) -> Expr:
        return loaded_at(sums, offset_in(sums.shape, (row, place)))

    drawn = fraction * sum_up_to(constant(classes - 1, INT32))
    b.compute(partition_point(lambda place: sum_up_to(place) <= drawn, classes), (rows, draws))


@lowers("STABLEHLO_RNG_BIT_GENERATOR", "StablehloRngBitGeneratorOptions", [("uint64", "uint64")])
def rng_bit_generator(b: Builder) -> None:
    """The state is a key, a counter, and for Philox perhaps the counter's high half. It gives the next, and bits."""
    state, algorithm, bits = (
        computable(b, b.input(0)),
        b.options["Algorithm"],
        b.subgraph.tensors[b.operator.outputs[1]],
    )
    is_threefry = algorithm == RngAlgorithm.THREEFRY
    require(is_threefry or algorithm in (RngAlgorithm.DEFAULT, RngAlgorithm.PHILOX), f"{algorithm} is no algorithm")
    require(state.shape == (2,) or (state.shape == (3,) and not is_threefry), f"the state is {list(state.shape)}")
    require(bits.type in (*INDICES, "uint32", "uint64"), f"it cannot give {bits.type}")
    key, counter, high = (loaded_at(state, constant(place % state.shape[0], INT32)) for place in range(3))
    count, width = math.prod(bits.shape) * bits.dtype.itemsize // 4, 2 if is_threefry else 4
    block, lane = divided(indices([count])[0], width)
    words = _threefry(key, counter + block) if is_threefry else _philox(key, counter + block, high)
    step = select(indices(state.shape)[0] == 1, param(-(-count // width), INT64), 0)
    b.define(
        reinterpreted(b, b.fused(loaded(state) + step, state.shape, INT64), np.dtype(np.uint64), state.shape),
        reinterpreted(b, b.fused(chosen(lane, words), [count], INT32), bits.dtype, bits.shape),
    )


def _next_blocks(b: Builder, block: Expr, count: int) -> list[Expr]:
    """The words of a block of the operator's stream, whose place is state and moves on by `count` blocks."""
    name = f"random_{b.index}_{b.operator.outputs[0]}"
    counter = loaded(b.read_state(name, _COUNTER))
    b.context.state[name] = b.fused(counter + param(count, INT64), (), INT64)
    key, high = (param(b.options[seed], INT32).cast(INT64) for seed in ("Seed", "Seed2"))  # LiteRT keeps 32 bits
    return _philox(key, counter + block, high)


def _fraction(word: Expr) -> Expr:
    """From 0 to below 1."""
    return (word & 0x7FFFFF).cast(INT32).cast(FLOAT32) * 2.0**-23


def _words(x: Expr) -> tuple[Expr, Expr]:
    return x & _WORD, (x >> 32) & _WORD


def _philox(key: Expr, low: Expr, high: Expr) -> list[Expr]:
    """Philox4x32-10, of a 64-bit key and the halves of a 128-bit counter."""
    first_key, second_key = _words(key)
    words = [*_words(low), *_words(high)]
    for _ in range(10):
        first_low, first_high = _words(words[0] * 0xD2511F53)
        second_low, second_high = _words(words[2] * 0xCD9E8D57)
        words = [second_high ^ words[1] ^ first_key, second_low, first_high ^ words[3] ^ second_key, first_low]
        first_key = (first_key + 0x9E3779B9) & _WORD
        second_key = (second_key + 0xBB67AE85) & _WORD
    return words


def _threefry(key: Expr, counter: Expr) -> list[Expr]:
    """Threefry2x32-20."""
    keys = [*_words(key)]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    x, y = ((word + own) & _WORD for word, own in zip(_words(counter), keys, strict=False))
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            x = (x + y) & _WORD
            y = (((y << bits) & _WORD) | (y >> (32 - bits))) ^ x
        x = (x + keys[turn % 3]) & _WORD
        y = (y + keys[(turn + 1) % 3] + turn) & _WORD
    return [x, y]
