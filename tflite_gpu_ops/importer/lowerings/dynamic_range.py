"""The arithmetic of dynamic-range layers: floats become bytes row by row, and integer sums become floats again."""

from typing import NamedTuple

from ...ir.expr import FLOAT32, FLOAT64, TRUE, Expr, call, maximum, minimum, round_away, select
from ...ir.indexing import indices, within
from ...quantization.profiles import DynamicQuantMode, DynamicScaling

VALUES_AT_A_TIME = 8  # in LiteRT's quantizers
_CHANNELS_AT_A_TIME = 4  # in its depthwise kernel


class Rows(NamedTuple):
    """x is about (stored - zero_point) * step. The last two have one value for each row."""

    stored: Expr
    step: Expr
    zero_point: Expr | None = None


def quantized_rows(x: Expr, length: int, mode: DynamicQuantMode) -> Rows:
    is_in_vector = _is_in_vector(indices([length])[0], length, VALUES_AT_A_TIME)
    if mode == DynamicQuantMode.SYMMETRIC:
        return _symmetric(x, is_in_vector)
    if mode == DynamicQuantMode.PORTABLE_SYMMETRIC:
        return _symmetric(x, ~TRUE)
    low, high = minimum(x.amin(-1), 0.0), maximum(x.amax(-1), 0.0)
    high = select(low == high, 1.0, high)  # any step serves a row of zeros
    if mode == DynamicQuantMode.XNNPACK:
        return _xnnpack(x, low, high)
    if mode == DynamicQuantMode.PORTABLE_ASYMMETRIC:
        return _portable_asymmetric(x, low, high)
    return _asymmetric(x, low, high, is_in_vector)


def _symmetric(x: Expr, is_in_vector: Expr) -> Rows:
    """LiteRT's SymmetricQuantizeFloats."""
    largest = abs(x).amax(-1)
    largest = select(largest > 0, largest, 1.0)  # any step serves a row of zeros
    return Rows(_byte(_nudged(x * (127 / largest), is_in_vector), -127), largest / 127)


def _asymmetric(x: Expr, low: Expr, high: Expr, is_in_vector: Expr) -> Rows:
    """LiteRT's AsymmetricQuantizeFloats. The span is float32, and the zero point follows from it in float64."""
    step, zero_point = _step_and_zero_point(low, high, (high - low).cast(FLOAT64))
    return Rows(_byte(call("trunc", _nudged(x * (1 / step), is_in_vector)) + zero_point), step, _byte(zero_point))


def _portable_asymmetric(x: Expr, low: Expr, high: Expr) -> Rows:
    """LiteRT's PortableAsymmetricQuantizeFloats. The span is float64, and the zero point takes part in the rounding."""
    step, zero_point = _step_and_zero_point(low, high, high.cast(FLOAT64) - low)
    return Rows(_byte(round_away(x * (1 / step) + zero_point)), step, _byte(zero_point))


def _step_and_zero_point(low: Expr, high: Expr, span: Expr) -> tuple[Expr, Expr]:
    wide_step = span / 255
    steps_below, steps_above = -low / wide_step, high / wide_step
    zero_point = select(128 + steps_below < 127 + steps_above, steps_below - 128, 127 - steps_above)
    return wide_step.cast(FLOAT32), round_away(zero_point.clip(-128, 127)).cast(FLOAT32)


def _xnnpack(x: Expr, low: Expr, high: Expr) -> Rows:
    """XNNPACK's conversion to qd8. Ties go to even."""
    factor = 255 / (high - low)
    low, high = low * factor, high * factor
    zero_point = call("rint", select((low - 128) + (high + 127) > 0, -128 - low, 127 - high).clip(-128, 127))
    return Rows(_byte(call("rint", x * factor) + zero_point), 1 / factor, _byte(zero_point))


def dequantized_sums(sums: Expr, step: Expr, scale: Expr, bias: Expr, scaling: DynamicScaling, channels: int) -> Expr:
    """`sums` have their channels last. `step` is the input's, and `scale` the weights'."""
    sums = sums.cast(FLOAT32)
    if scaling == DynamicScaling.JOINT:
        return sums * (step * scale) + bias
    if scaling == DynamicScaling.JOINT_FUSED:
        return call("fma", sums, step * scale, bias)
    if scaling == DynamicScaling.WEIGHTS_FIRST:
        return (sums * scale) * step + bias
    if scaling == DynamicScaling.BY_CHANNEL:
        is_in_vector = _is_in_vector(indices([channels])[0], channels, _CHANNELS_AT_A_TIME)
        return select(is_in_vector, (sums * scale) * step, (sums * step) * scale) + bias
    return call("fma", sums * step, scale, bias)


def _is_in_vector(place: Expr, length: int, vector: int) -> Expr:
    """A loop over whole vectors leaves the last places of a row to scalar code."""
    return within(place, length // vector * vector)


def _nudged(x: Expr, is_in_vector: Expr) -> Expr:
    """What truncates to the rounded value. Vector code adds a half, which takes the last float below a half to 1."""
    return select(is_in_vector, x + select(x < 0, -0.5, 0.5), round_away(x))


def _byte(x: Expr, low: int = -128) -> Expr:
    """It truncates. A step too small to invert leaves NaN, where the runtimes have bytes that it then makes vanish."""
    return select(x != x, 0.0, x.clip(low, 127)).cast("int8", fits=True)
