"""Functions of one value: activations and plain mathematics. A quantized one is a table."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ...ir.epilogue import Curve, Epilogue
from ...ir.meanings import Arithmetic
from ...ir.operations import Elementwise
from ...ir.rounding import scaling
from ...quantization import fixed_point as fixed
from ...quantization import libm, tables
from ...quantization.affine import Affine
from ..builder import Builder
from ..checks import affine
from ..table import BYTES, FLOAT, INDICES, QUANTIZED, Types, lowers, same
from .lookup import looked_up

Table = Callable[[Builder, Affine, Affine], np.ndarray]
_FLOAT32 = np.dtype(np.float32)
_SIGNED = "int8", "int16"
# XNNPACK's functions, where their edges are not libm's. Adding zero turns -0 into +0.
_APPROXIMATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "ELU": lambda x: functional.elu(x) + 0.0,
    "EXP": lambda x: torch.where(x < 88.376266, x.exp(), torch.where(x.isnan(), 0.0, math.inf)),
    "NEG": lambda x: 0.0 - x,
    "ROUND": torch.round,
    "RSQRT": lambda x: torch.where(x == 0, math.nan, x.rsqrt()),
    "SIN": lambda x: x.sin() + 0.0,
}


def _unary(
    name: str, plain: Callable | Epilogue, types: Types = FLOAT, table: Table | None = None, options: str = ""
) -> None:
    """`plain` serves what is not quantized, and gets the operator's options if it has some."""

    @lowers(name, options, same(types))
    def lower(b: Builder) -> None:
        x, settings = b.input(0), b.options
        if table and x.dtype.name in QUANTIZED and (name != "ABS" or b.tensor(0).is_quantized):
            b.define(looked_up(b, x, table(b, affine(b.tensor(0)), affine(b.result))))
        elif isinstance(plain, Epilogue):
            b.emit(Elementwise(plain), [x], x.shape)
        elif name in _APPROXIMATIONS and b.profile.floats.approximates:
            meaning = Arithmetic(name.lower(), approximates=True)
            b.define(b.formula(_APPROXIMATIONS[name], [x], x.shape, meaning=meaning))
        else:
            meaning = Arithmetic(name.lower(), alpha=settings["Alpha"])
            b.define(b.formula((lambda x: plain(x, settings)) if options else plain, [x], x.shape, meaning=meaning))


def _relu(name: str, low: float, high: float, types: Types) -> None:
    _unary(
        name,
        Epilogue(_FLOAT32, clamp=(low, high)),
        (*FLOAT, *types),
        lambda b, x, y: b.profile.relu(name, x, y, low, high),
    )


def _curve(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    return b.profile.curve(b.operator.name, x, y)


def _gelu(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    if b.options["Approximate"]:
        return tables.sampled(
            lambda v: 0.5 * v * (1 + libm.tanhf(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v))), x, y
        )
    return tables.sampled(lambda v: 0.5 * v * libm.erfcf(v * -math.sqrt(0.5)), x, y)


def _float_gelu(x: torch.Tensor, options: Mapping[str, Any]) -> torch.Tensor:
    """torch's own overflows on the largest floats."""
    if options["Approximate"]:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * torch.erfc(x * -math.sqrt(0.5))


def _log(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    return tables.sampled(lambda v: np.where(v > 0, libm.logf(v), y.real_values.min()), x, y)


def _refuse_negatives(b: Builder, x: Affine) -> None:
    b.fail_where(lambda q: q < x.zero_point, b.input(0), "an input is negative")


def _square_root(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    _refuse_negatives(b, x)
    return y.stored(np.trunc(np.sqrt(x.real_values) / np.float32(y.scale)))


def _inverse_square_root(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    _refuse_negatives(b, x)
    if x.dtype == np.int8:
        return tables.inverse_square_root(x, y)
    return tables.sampled(lambda v: np.where(v > 0, 1 / np.sqrt(v), y.real_values.max()), x, y)


def _magnitude(b: Builder, x: Affine, y: Affine) -> np.ndarray:
    return y.stored(fixed.rescaled(abs(x.steps), *scaling(np.float32(x.scale) / np.float32(y.scale))))


_relu("RELU", 0.0, math.inf, QUANTIZED)
_relu("RELU6", 0.0, 6.0, QUANTIZED)
_relu("RELU_N1_TO_1", -1.0, 1.0, BYTES)
_relu("RELU_0_TO_1", 0.0, 1.0, BYTES)
_unary("LOGISTIC", Epilogue(_FLOAT32, curve=Curve.SIGMOID), (*FLOAT, *QUANTIZED), _curve)
_unary("TANH", Epilogue(_FLOAT32, curve=Curve.TANH), (*FLOAT, *QUANTIZED), _curve)
_unary("ELU", functional.elu, (*FLOAT, "int8"), _curve)
_unary(
    "HARD_SWISH", Epilogue(_FLOAT32, curve=Curve.HARD_SWISH), (*FLOAT, *BYTES), lambda b, x, y: tables.hard_swish(x, y)
)
_unary(
    "LEAKY_RELU",
    lambda x, options: functional.leaky_relu(x, options["Alpha"]),
    (*FLOAT, *QUANTIZED),
    lambda b, x, y: b.profile.leaky_relu(x, y, b.options["Alpha"]),
    "LeakyReluOptions",
)
_unary(
    "GELU",
    _float_gelu,
    (*FLOAT, *QUANTIZED),
    _gelu,
    "GeluOptions",
)
_unary("ABS", torch.abs, (*FLOAT, *_SIGNED, "int32"), _magnitude)
_unary("EXP", torch.exp, (*FLOAT, *_SIGNED), lambda b, x, y: tables.sampled(libm.expf, x, y))
_unary("LOG", torch.log, (*FLOAT, *_SIGNED), _log)
_unary("SQRT", torch.sqrt, (*FLOAT, *_SIGNED), _square_root)
_unary("RSQRT", torch.rsqrt, (*FLOAT, *_SIGNED), _inverse_square_root)
_unary("NEG", torch.neg, (*FLOAT, *_SIGNED, *INDICES))  # of the stored values
_unary("SIGN", lambda x: torch.where(x.isnan(), x, x.sign()), (*FLOAT, "float64", "int32"))
_unary("SQUARE", torch.square, (*FLOAT, "int32"))
_unary("LOGICAL_NOT", torch.logical_not, ("bool",))
_unary("SIN", torch.sin)
_unary("COS", torch.cos)
_unary("FLOOR", torch.floor)
_unary("CEIL", torch.ceil)
_unary("ROUND", lambda x: torch.where(x == 0, x, x.round() + 0.0))  # only -0 gives -0
