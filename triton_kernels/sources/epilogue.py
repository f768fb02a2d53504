"""The packed epilogue of arithmetic/packing.py. The compiler drops the loads that a form does not need."""

import triton
import triton.language as tl

from tflite_gpu_ops.arithmetic.packing import Addition, Row, Scaling, Word

from .common import Constants

ADDITION, ROW, SCALING, WORD = (
    tl.constexpr(Constants({item.name: item.value for item in kind})) for kind in (Addition, Row, Scaling, Word)
)
INT32_MIN = tl.constexpr(-(2**31))


@triton.jit
def _load_rows(first: tl.tensor, length: tl.constexpr) -> tl.tuple:
    rows = ()
    for row in tl.static_range(ROW.AWAY + 1):
        rows += (tl.load(first + row * length),)
    return rows


@triton.jit
def load_epilogue(words: tl.tensor, channel: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The constants of `finish` for channels below `C.row_length`."""
    if C.row_length == 1:
        rows = _load_rows(words + WORD.ROWS, 1)
    else:
        rows = _load_rows(words + WORD.ROWS + channel, C.row_length)
    return rows, _bounds(words + WORD.LOW, C)


@triton.jit
def finish(
    value: tl.tensor, constants: tl.tuple, words: tl.tensor, other: tl.tensor, mask: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """From int32 or float32 accumulators to what is stored. `other` points to the residuals."""
    rows, bounds = constants
    if C.adds_bias:
        value += rows[ROW.BIAS].to(value.dtype, bitcast=True)
    value = _clamp(_scale(value, rows, C), bounds)
    if C.addition != ADDITION.NONE:
        value = _clamp(_add(value, tl.load(other, mask, 0), words, C), _bounds(words + WORD.SUM_LOW, C))
    if C.looks_up:
        value = tl.load(words + WORD.TABLE + (value & 255))
    return value


@triton.jit
def _bounds(low: tl.tensor, C: tl.constexpr) -> tl.tuple:
    dtype: tl.constexpr = tl.float32 if C.is_float else tl.int32
    return tl.load(low).to(dtype, bitcast=True), tl.load(low + 1).to(dtype, bitcast=True)


@triton.jit
def _clamp(value: tl.tensor, bounds: tl.tuple) -> tl.tensor:
    if value.dtype.is_floating():  # comparisons keep a NaN
        return tl.where(value < bounds[0], bounds[0], tl.where(value > bounds[1], bounds[1], value))
    else:
        return tl.minimum(tl.maximum(value, bounds[0]), bounds[1])


@triton.jit
def _scale(a: tl.tensor, rows: tl.tuple, C: tl.constexpr) -> tl.tensor:
    factor = rows[ROW.MULTIPLIER].to(tl.float32, bitcast=True)
    if C.scaling == SCALING.HIGH_WORD:
        wide = _wide(rows)
        if C.rounds_negatives:
            wide += (a & INT32_MIN).to(tl.int64)
        result = _high_word(a, rows[ROW.MULTIPLIER], wide, C) >> rows[ROW.SHIFT]
    elif C.scaling == SCALING.FIXED_POINT:
        result = _fixed_point(a, rows)
    elif C.scaling == SCALING.FLOAT32:
        # Adding 1.5 * 2**23 rounds to even, at several times the rate of a conversion.
        product = tl.minimum(tl.maximum(a.to(tl.float32) * factor, -131072.0), 131072.0)
        result = (product + 12582912.0).to(tl.int32, bitcast=True) + (rows[ROW.ZERO_POINT] - 0x4B400000)
    elif C.scaling == SCALING.FLOAT64:
        result = _round_away(a.to(tl.float64) * _wide(rows).to(tl.float64, bitcast=True)) + rows[ROW.ZERO_POINT]
    elif C.scaling == SCALING.QUOTIENT:
        result = _round_away(tl.div_rn(a, tl.broadcast_to(factor, a.shape))) + rows[ROW.ZERO_POINT]
    elif C.scaling == SCALING.UNROUNDED:
        result = a.to(tl.float32) * factor
    elif C.is_float:
        result = a
    else:
        result = a + rows[ROW.ZERO_POINT]
    return result


@triton.jit
def _wide(rows: tl.tuple) -> tl.tensor:
    return rows[ROW.WIDE_HIGH].to(tl.int64) << 32 | rows[ROW.WIDE_LOW].to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _high_word(a: tl.tensor, multiplier: tl.tensor, wide: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.is_nvidia:  # this carry chain becomes one instruction, and the plain form three or four
        code: tl.constexpr = "{.reg .s32 low; mad.lo.cc.s32 low, $1, $2, $3; madc.hi.s32 $0, $1, $2, $4;}"
        operands = [a, multiplier, wide.to(tl.int32), (wide >> 32).to(tl.int32)]
        return tl.inline_asm_elementwise(code, "=r,r,r,r,r", operands, dtype=tl.int32, is_pure=True, pack=1)
    else:
        return ((a.to(tl.int64) * multiplier.to(tl.int64) + wide) >> 32).to(tl.int32)


@triton.jit
def _fixed_point(a: tl.tensor, rows: tl.tuple) -> tl.tensor:
    a = a << rows[ROW.LEFT]
    product = a.to(tl.int64) * rows[ROW.MULTIPLIER].to(tl.int64) + _wide(rows) + (a & rows[ROW.AWAY] << 31).to(tl.int64)
    return (product >> rows[ROW.SHIFT].to(tl.int64)).to(tl.int32) + rows[ROW.ZERO_POINT]


@triton.jit
def _round_away(x: tl.tensor) -> tl.tensor:
    """NaN and what does not fit int32 give -2**31, as on x86."""
    magnitude = tl.abs(x)
    whole = tl.floor(magnitude)
    whole = tl.where(magnitude - whole >= 0.5, whole + 1, whole)
    return tl.where(whole < 2147483648.0, tl.where(x < 0, -whole, whole), -2147483648.0).to(tl.int32)


@triton.jit
def _add(a: tl.tensor, b: tl.tensor, words: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.addition == ADDITION.FLOAT:
        total = a + b
    elif C.addition == ADDITION.LINEAR:
        total = a * tl.load(words + WORD.SUM_FIRST) + b.to(tl.int32) * tl.load(words + WORD.SUM_SECOND)
        total = (total + tl.load(words + WORD.SUM_OFFSET)) >> tl.load(words + WORD.SUM_SHIFT)
    else:
        total = tl.load(words + WORD.FIRST_TABLE + (a & 255)) + tl.load(
            words + WORD.SECOND_TABLE + (b.to(tl.int32) & 255)
        )
        total = _fixed_point(total, _load_rows(words + WORD.SUM_ROWS, 1))
    return total
