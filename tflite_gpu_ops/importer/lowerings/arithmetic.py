"""Functions of two values, which broadcast."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch

from ...ir.epilogue import Epilogue
from ...ir.graph import Value
from ...ir.meanings import Arithmetic
from ...ir.operations import Elementwise
from ...ir.rounding import double_rounding, scaling, split
from ...ir.sums import FloatSum, StagedSum, Sum
from ...quantization import fixed_point as fixed
from ...quantization.affine import Affine
from ...quantization.profiles import Feature
from ..builder import Builder
from ..checks import affine, broadcast_shape, require
from ..table import FLOAT, INDICES, QUANTIZED, Types, lowers, same
from .lookup import looked_up_pairs

_NUMBERS = *FLOAT, *QUANTIZED, *INDICES


def _shape(b: Builder) -> tuple[int, ...]:
    shape = broadcast_shape(b.input(0).shape, b.input(1).shape)
    b.profile.needs(Feature.FLOATS_IN_MORE_THAN_SIX_AXES, b.result.type == "float32" and len(shape) > 6)
    return shape


def _affines(b: Builder) -> tuple[Affine, Affine, Affine]:
    return affine(b.tensor(0), allow_zero_scale=True), affine(b.tensor(1), allow_zero_scale=True), affine(b.result)


def _pairwise(b: Builder, function: Callable, clamp: tuple[float, float] | None = None) -> None:
    """On float32 and int32, the operator's name and `clamp` say all that `function` does."""
    is_plain = b.result.type in ("float32", "int32")
    meaning = Arithmetic(b.operator.name.lower(), clamp) if is_plain else None
    b.define(b.formula(function, b.inputs[:2], _shape(b), meaning=meaning))


def _clamped(b: Builder, function: Callable) -> None:
    bounds = b.clamp()
    b.profile.needs(
        Feature.ACTIVATION_ON_PLAIN_INTEGERS, b.result.type in INDICES and b.options["FusedActivationFunction"]
    )
    _pairwise(b, lambda x, y: function(x, y).clamp(*bounds), bounds)


def _on_steps(b: Builder, function: Callable) -> None:
    """`function` maps two operands less their zero points to the result less its own, in numpy or in torch."""
    (first, second, result), bounds = _affines(b), b.clamp()

    def steps(x: fixed.Integers, y: fixed.Integers) -> fixed.Integers:
        return function(x - first.zero_point, y - second.zero_point)

    if result.dtype.itemsize == 1:
        b.define(looked_up_pairs(b, lambda x, y: result.stored(steps(x, y), bounds)))
    else:
        _pairwise(b, lambda x, y: (steps(x.long(), y.long()) + result.zero_point).clamp(*bounds))


def _refuse_zero_divisors(b: Builder) -> None:
    zero = affine(b.tensor(1)).zero_point if b.tensor(1).is_quantized else 0
    b.fail_where(lambda y: y == zero, b.input(1), "division by zero")


def _safely(function: Callable) -> Callable:
    """Integer division traps on zero, and on the least value over -1."""
    return lambda x, y: function(x.long(), torch.where(y == 0, 1, y).long())


@lowers("ADD", "AddOptions", same(_NUMBERS, 2))
@lowers("SUB", "SubOptions", same(_NUMBERS, 2))
def add_or_subtract(b: Builder) -> None:
    sign = 1 if b.operator.name == "ADD" else -1
    total: Sum = FloatSum(b.clamp())
    if b.result.is_quantized and (shifts := _power_of_two_shifts(b)):
        b.profile.needs(Feature.SUM_BY_SHIFTS)
        first, second = (fixed.shifted_away(x.steps, shift) for x, shift in zip(_affines(b), shifts, strict=False))
        total = StagedSum(first, sign * second, double_rounding(*split(1.0)), 0, b.clamp())
    elif b.result.is_quantized or b.result.dtype.itemsize == 1:
        total = b.profile.add(*_affines(b), b.clamp(), sign)
    elif sign < 0 or b.result.type != "float32":
        return _clamped(b, torch.add if sign > 0 else torch.sub)
    b.emit(Elementwise(Epilogue(b.result.dtype, residual=total)), b.inputs[:2], _shape(b))


def _power_of_two_shifts(b: Builder) -> list[int] | None:
    """An option of int16 sums has each operand rounded by a shift, if all scales are powers of two."""
    if b.result.type != "int16" or not b.options["PotScaleInt16"]:
        return None
    powers = np.log2([x.scale for x in _affines(b)])
    shifts = [round(powers[2] - power) for power in powers[:2]] if (abs(powers - powers.round()) < 1e-3).all() else None
    return shifts if shifts and min(shifts) == 0 and max(shifts) < 32 else None


@lowers(
    "MUL", "MulOptions", [*same((*_NUMBERS, "complex64"), 2), ("int16", "int16", "int8"), ("int16", "int16", "uint8")]
)
def multiply(b: Builder) -> None:
    if b.result.type == "complex64":
        _pairwise(b, torch.mul)
    elif b.tensor(0).type != b.result.type:  # from 15 fraction bits to 7, as old LSTMs had it
        zero_point, bounds = affine(b.result).zero_point, b.clamp()
        _pairwise(
            b,
            lambda x, y: (fixed.shifted_away(fixed.high(x.long(), y, 16).clamp(max=32767), 8) + zero_point).clamp(
                *bounds
            ),
        )
    elif b.result.is_quantized or b.result.dtype.itemsize == 1:
        rescale = b.profile.multiply(*_affines(b))
        _on_steps(b, lambda x, y: rescale(x * y))
    else:
        _clamped(b, torch.mul)


@lowers("DIV", "DivOptions", same((*FLOAT, *QUANTIZED, "int32"), 2))
def divide(b: Builder) -> None:
    if b.result.type == "float32":
        return _clamped(b, torch.div)
    _refuse_zero_divisors(b)
    if b.result.type == "int32":
        return _clamped(b, _safely(functools.partial(torch.div, rounding_mode="trunc")))
    first, second, result = (x.scale for x in _affines(b))
    multiplier, exponent = scaling(first / (second * result))

    def quotient(x: fixed.Integers, y: fixed.Integers) -> fixed.Integers:
        x, (inverse, length) = x * y.clip(-1, 1), fixed.reciprocal(abs(y).clip(1, None))
        headroom = 31 - fixed.bit_length(fixed.chosen(x < 0, -x - 1, x))
        right = (length - 1 + headroom - exponent).clip(0, 62)
        scaled = fixed.high(fixed.high(x << headroom, inverse), multiplier)
        # LiteRT shifts small quotients by 32 bits or more, and gets what x86 makes of that.
        return fixed.chosen(right < 32, fixed.shifted_away(scaled, right), (scaled >> right % 32) + (scaled >= 0))

    _on_steps(b, quotient)


@lowers("FLOOR_DIV", "", same((*FLOAT, "int8", "int16", "int32"), 2))
@lowers("FLOOR_MOD", "", same((*FLOAT, "int8", "int16", *INDICES), 2))
def floored(b: Builder) -> None:
    is_float, is_division = b.result.type == "float32", b.operator.name == "FLOOR_DIV"
    if is_division or not is_float:
        b.fail_where(lambda y: y == 0, b.input(1), "division by zero")
    if is_division:
        _pairwise(b, lambda x, y: (x.double() / y.double()).floor().to(torch.float32 if is_float else torch.int64))
    else:
        _pairwise(b, _floored_remainder if is_float else _safely(torch.remainder))


def _floored_remainder(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """In float64, because torch's float32 `fmod` gives NaN where the quotient overflows."""
    rest = torch.fmod(x.double(), y.double()).float()
    return torch.where((rest != 0) & ((y < 0) != (rest < 0)), rest + y, rest)


@lowers("POW", "", same((*FLOAT, "int32"), 2))
def power(b: Builder) -> None:
    if b.result.type == "int32":
        b.fail_where(lambda y: y < 0, b.input(1), "an integer's exponent is negative")
    _pairwise(b, torch.pow)


@lowers("SQUARED_DIFFERENCE", "", same((*FLOAT, "int8", "int32"), 2))
def squared_difference(b: Builder) -> None:
    if b.result.type != "int8":
        return _pairwise(b, lambda x, y: (x - y).square())
    first, second, result = (x.scale for x in _affines(b))
    common = 2 * max(first, second)

    def square(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        difference = fixed.rescaled(x << 7, *scaling(first / common)) - fixed.rescaled(
            y << 7, *scaling(second / common)
        )
        return fixed.rescaled(difference**2, *scaling(common**2 / (2**14 * result)))

    _on_steps(b, square)


@lowers("PRELU", "", [*same((*FLOAT, *QUANTIZED), 2), ("int16", "int8", "int16")])
def prelu(b: Builder) -> None:
    if b.result.type == "float32":
        return _pairwise(b, lambda x, alpha: torch.where(x >= 0, x, x * alpha))
    source, slope, result = (x.scale for x in _affines(b))
    above, below = scaling(source / result), scaling(source * slope / result)
    _on_steps(b, lambda x, alpha: fixed.chosen(x >= 0, fixed.rescaled(x, *above), fixed.rescaled(x * alpha, *below)))


@lowers("ADD_N", "", same((*FLOAT, "int32")))
def add_n(b: Builder) -> None:
    require(len({x.operand.shape for x in b.inputs}) == 1, "the inputs must have one shape")
    is_clamped = b.result.type == "float32" and b.profile.floats.sums_finite
    largest = float(np.finfo(np.float32).max)

    def add(total: torch.Tensor, term: torch.Tensor) -> torch.Tensor:
        return (total + term).clamp(-largest, largest) if is_clamped else total + term

    b.define(b.formula(lambda *terms: functools.reduce(add, terms), b.inputs, b.input(0).shape))


@lowers("MAXIMUM", "", same(_NUMBERS, 2))
@lowers("MINIMUM", "", same(_NUMBERS, 2))
def extremum(b: Builder) -> None:
    """It compares stored values, whatever their scales. The second operand wins a tie, or if either is NaN."""
    beats = torch.gt if b.operator.name == "MAXIMUM" else torch.lt
    operands = b.inputs[:2]
    if b.profile.floats.swaps_broadcast and _is_swapped(*operands):
        operands.reverse()
    meaning = Arithmetic(b.operator.name.lower())
    b.define(b.formula(lambda x, y: torch.where(beats(x, y), x, y), operands, _shape(b), meaning=meaning))


def _is_swapped(x: Value, y: Value) -> bool:
    """XNNPACK makes a lone constant the bound of a clamp. Its other kernels repeat only their second operand."""
    if y.constant is not None and y.operand.size == 1:
        return True
    if x.constant is not None and x.operand.size == 1:
        return False
    sizes = itertools.zip_longest(reversed(x.shape), reversed(y.shape), fillvalue=1)
    return next((first == 1 for first, second in sizes if first * second != 1), True)


def _comparison(name: str, function: Callable, more_types: Types = ()) -> None:
    @lowers(name, "", [(kind, kind, "bool") for kind in (*_NUMBERS, *more_types)])
    def compare(b: Builder) -> None:
        orders_stored_values = b.tensor(0).type == "int16" and not more_types
        if orders_stored_values or not (b.tensor(0).is_quantized and b.tensor(1).is_quantized):
            return _pairwise(b, function)
        first, second = affine(b.tensor(0)), affine(b.tensor(1))

        def real(q: torch.Tensor, x: Affine) -> torch.Tensor:
            return fixed.rescaled(q.long() - x.zero_point << 8, *scaling(x.scale))

        _pairwise(b, lambda x, y: function(real(x, first), real(y, second)))


def _plain(name: str, function: Callable, types: Types) -> None:
    lowers(name, "", same(types, 2))(lambda b: _pairwise(b, function))


_comparison("EQUAL", torch.eq, ("bool",))
_comparison("NOT_EQUAL", torch.ne, ("bool",))
_comparison("LESS", torch.lt)
_comparison("LESS_EQUAL", torch.le)
_comparison("GREATER", torch.gt)
_comparison("GREATER_EQUAL", torch.ge)
_plain("LOGICAL_AND", torch.logical_and, ("bool",))
_plain("LOGICAL_OR", torch.logical_or, ("bool",))
_plain("ATAN2", torch.atan2, (*FLOAT, "float64"))
_plain("BITWISE_XOR", torch.bitwise_xor, (*QUANTIZED, "int32"))
