"""Functions of one value: activations and plain mathematics. A quantized one is a table."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from ...ir.epilogue import Epilogue
from ...ir.expr import FLOAT32, Expr, call, maximum, minimum, param, round_away, select
from ...ir.rounding import scaling
from ...quantization import fixed_point as fixed
from ...quantization import libm, tables
from ...quantization.affine import Affine, away
from ...quantization.profiles import Loops
from ..builder import Builder
from ..checks import affine, require
from ..table import BYTES, FLOAT, INDICES, QUANTIZED, Types, lowers, same
from .vector_loops import by_loop

Table = Callable[[Builder, Affine, Affine], np.ndarray | Loops[np.ndarray]]
Function = Callable[[Expr], Expr]
_SIGNED = "int8", "int16"


def _unary(name: str, plain: Function | Epilogue, types: Types = FLOAT, table: Table | None = None) -> None:
    """`plain` serves what is not quantized."""
    lowers(name, "", same(types))(lambda b: _lower(b, plain, table))


def _lower(b: Builder, plain: Function | Epilogue, table: Table | None) -> None:
    name, x = b.operator.name, b.input(0)
    if table and x.dtype.name in QUANTIZED and (name != "ABS" or b.tensor(0).is_quantized):
        b.define(by_loop(b, table(b, affine(b.tensor(0)), affine(b.result)), functools.partial(b.looked_up, x)))
    elif isinstance(plain, Epilogue):
        b.define(b.elementwise(plain, [x]))
    else:
        function = b.profile.floats.functions.get(name, plain) if x.dtype.kind == "f" else plain
        b.compute(function(b.load(0)), x.shape)


def _primitive(name: str) -> Function:
    return functools.partial(call, name)


@lowers("LEAKY_RELU", "LeakyReluOptions", same((*FLOAT, *QUANTIZED)))
def leaky_relu(b: Builder) -> None:
    alpha = b.options["Alpha"]
    _lower(b, lambda x: select(x > 0, x, x * param(alpha, FLOAT32)), lambda b, x, y: b.profile.leaky_relu(x, y, alpha))


@lowers("GELU", "GeluOptions", same((*FLOAT, *QUANTIZED)))
def gelu(b: Builder) -> None:
    _lower(b, _primitive("tanh_gelu" if b.options["Approximate"] else "gelu"), _gelu)


@lowers("FAKE_QUANT", "FakeQuantOptions", same(FLOAT))
def fake_quant(b: Builder) -> None:
    """The range is moved so that zero is one of its levels. NaN becomes the lowest."""
    low, high, bits = np.float32(b.options["Min"]), np.float32(b.options["Max"]), b.options["NumBits"]
    require(not b.options["NarrowRange"], "LiteRT has no narrow range")
    require(1 <= bits <= 16, f"it must have 1 to 16 bits, not {bits}")
    require(-np.inf < low < high < np.inf, f"{low} to {high} is no range")
    levels = np.float32(2**bits - 1)
    scale = (high - low) / levels
    zero_point = np.float32(away(np.array(-low / scale).clip(0, levels)))
    least, most = (param((level - zero_point) * scale, FLOAT32) for level in (np.float32(0), levels))
    steps = (minimum(maximum(b.load(0), least), most) - least) * param(np.float32(1) / scale, FLOAT32)
    b.compute(round_away(steps) * param(scale, FLOAT32) + least, b.input(0).shape)


def _sign(x: Expr) -> Expr:
    return select(x > 0, 1, select(x < 0, -1, select(x == 0, 0, x)))


def _relu(name: str, low: float, high: float, types: Types) -> None:
    _unary(
        name,
        Epilogue(FLOAT32, clamp=(low, high)),
        (*FLOAT, *types),
        lambda b, x, y: b.profile.relu(name, x, y, low, high),
    )


def _curve(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    return b.profile.curve(b.operator.name, x, y)


def _gelu(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    def approximate(v: np.ndarray) -> np.ndarray:
        cubic = b.profile.processor.multiply_add(0.044715 * v * v, v, v)
        return 0.5 * v * (1 + libm.tanhf(math.sqrt(2 / math.pi) * cubic))

    if b.options["Approximate"]:
        return b.profile.sampled(approximate, x, y)
    return b.profile.sampled(lambda v: 0.5 * v * libm.erfcf(v * -math.sqrt(0.5)), x, y)


def _hard_swish(b: Builder, x: Affine, y: Affine) -> np.ndarray | Loops[np.ndarray]:
    return b.profile.hard_swish(x, y, b.input(0).operand.size)


def _log(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    return b.profile.sampled(lambda v: np.where(v > 0, libm.logf(v), y.real_values.min()), x, y)


def _refuse_negatives(b: Builder, x: Affine) -> None:
    """A call must wait for the flag, so there is none where the zero point is the least integer."""
    if x.zero_point > np.iinfo(x.dtype).min:
        b.fail_where(x.centered(b.load(0)) < 0, "an input is negative")


def _square_root(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    _refuse_negatives(b, x)
    return y.stored(b.profile.processor.to_int32(np.trunc(np.sqrt(x.real_values) / np.float32(y.scale))))


def _inverse_square_root(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    _refuse_negatives(b, x)
    if x.dtype == np.int8:
        return tables.inverse_square_root(x, y)
    return b.profile.sampled(lambda v: np.where(v > 0, 1 / np.sqrt(v), y.real_values.max()), x, y)


def _magnitude(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    return y.stored(fixed.rescaled(abs(x.centered_values), *scaling(np.float32(x.scale) / np.float32(y.scale))))


_relu("RELU", 0.0, math.inf, QUANTIZED)
_relu("RELU6", 0.0, 6.0, QUANTIZED)
_relu("RELU_N1_TO_1", -1.0, 1.0, BYTES)
_relu("RELU_0_TO_1", 0.0, 1.0, BYTES)
_unary("LOGISTIC", _primitive("sigmoid"), (*FLOAT, *QUANTIZED), _curve)
_unary("TANH", _primitive("tanh"), (*FLOAT, *QUANTIZED), _curve)
_unary("ELU", _primitive("elu"), (*FLOAT, "int8"), _curve)
_unary("HARD_SWISH", _primitive("hard_swish"), (*FLOAT, *BYTES), _hard_swish)
_unary("ABS", abs, (*FLOAT, *_SIGNED, "int32"), _magnitude)
_unary("EXP", _primitive("exp"), (*FLOAT, *_SIGNED), lambda b, x, y: b.profile.sampled(libm.expf, x, y))
_unary("LOG", _primitive("log"), (*FLOAT, *_SIGNED), _log)
_unary("SQRT", _primitive("sqrt"), (*FLOAT, *_SIGNED), _square_root)
_unary("RSQRT", _primitive("rsqrt"), (*FLOAT, *_SIGNED), _inverse_square_root)
_unary("NEG", operator.neg, (*FLOAT, *_SIGNED, *INDICES))  # of the stored values
_unary("SIGN", _sign, (*FLOAT, "float64", "int32"))
_unary("SQUARE", lambda x: x * x, (*FLOAT, "int32"))
_unary("LOGICAL_NOT", operator.invert, ("bool",))
_unary("SIN", _primitive("sin"))
_unary("COS", _primitive("cos"))
_unary("FLOOR", _primitive("floor"))
_unary("CEIL", _primitive("ceil"))
_unary("ROUND", lambda x: select(x == 0, x, call("rint", x) + 0.0))  # only -0 gives -0
