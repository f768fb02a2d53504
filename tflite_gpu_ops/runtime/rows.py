"""Proves that a graph keeps the rows of a free first axis apart, so that they may run as the samples of a batch.

The subgraph is lowered for one row and for several, and the file's operators are compared in pairs. A tensor holds
rows along the one axis that grows with their number. Whatever is not proved runs whole, as in LiteRT, which is never
wrong: a missing rule costs only speed.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ..importer.context import Visit
from ..ir.graph import Value
from ..ir.indexing import Shape

PROBED_ROWS = 3

_POINTWISE = """
ABS ADD ADD_N ATAN2 BITWISE_XOR CAST CEIL COMPLEX_ABS COS DEQUANTIZE DIV ELU EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD GELU
GREATER GREATER_EQUAL HARD_SWISH IMAG LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM
MINIMUM MUL NEG NOT_EQUAL POW PRELU QUANTIZE REAL RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SELECT SELECT_V2 SIGN
SIN SQRT SQUARE SQUARED_DIFFERENCE SUB TANH ZEROS_LIKE
BUCKETIZE FAKE_QUANT RIGHT_SHIFT STABLEHLO_ADD STABLEHLO_AND STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY
STABLEHLO_SHIFT_LEFT
"""
_REDUCING = "ARG_MAX ARG_MIN MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM"
_OF_IMAGES = """
AVERAGE_POOL_2D BATCH_TO_SPACE_ND CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE L2_POOL_2D MAX_POOL_2D RESIZE_BILINEAR
RESIZE_NEAREST_NEIGHBOR SPACE_TO_BATCH_ND SPACE_TO_DEPTH
"""
_RESHAPING = "EXPAND_DIMS", "FULLY_CONNECTED", "RESHAPE", "SQUEEZE"
_SPREADING = "BROADCAST_TO", "FILL", "TILE"  # they make equal rows from none
# These read no values, or pass them on as they are. A called subgraph's operators are visited themselves.
_TRANSPARENT = "ASSIGN_VARIABLE", "IF", "RANK", "READ_VARIABLE", "SHAPE", "STABLEHLO_COMPOSITE", "WHILE"
# Where a size that follows the number of rows may go: into other sizes, which stay proportional to it, or into a shape.
_SIZE_PRODUCTS = "CAST", "CONCATENATION", "MUL", "PACK"
_SIZE_SELECTIONS = "EXPAND_DIMS", "GATHER", "REDUCE_PROD", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "UNPACK"
_SHAPE_OPERANDS = {"FILL": 0, "TRANSPOSE_CONV": 0, "BROADCAST_TO": 1, "RESHAPE": 1, "TILE": 1}
_SHAPE_OPERANDS |= {"CONV_3D_TRANSPOSE": 0, "SLICE": 2, "STRIDED_SLICE": 2}

COMBINING = frozenset([*_REDUCING.split(), "BATCH_MATMUL", "CUMSUM", "L2_NORMALIZATION", "LOG_SOFTMAX", "SOFTMAX"])
"""The operators that surely compute across rows if the proof stops at them."""


class _UnprovedError(Exception):
    pass


@dataclass(frozen=True)
class _Pair:
    """An operator, as it was lowered for one row and for several."""

    one: Visit
    many: Visit

    def option(self, name: str) -> int:
        return self.many.operator.options.get(name, 0)

    def entries(self, name: str) -> list[int]:
        """Of an option that is a vector."""
        return np.ravel(self.option(f"{name}AsNumpy")).tolist() if self.option(f"{name}Length") else []

    def shape(self, position: int) -> Shape:
        return self.many.input(position).shape

    def integers(self, position: int) -> list[int]:
        return _integers(self.many, position)

    def names(self, axes: Collection[int], position: int, axis: int) -> bool:
        """Whether an input's axis is among `axes`, which may count from the end."""
        return axis in axes or axis - len(self.shape(position)) in axes

    def ends_with_rows(self, axis: int, at: int) -> bool:
        """Whether a slice's third operand follows the rows at entry `at`, and nowhere else."""
        ends = _integers(self.one, 2)
        is_whole = ends[at] == self.one.input(0).shape[axis]
        ends[at] = self.shape(0)[axis]
        return is_whole and ends == self.integers(2)


def _integers(visit: Visit, position: int) -> list[int]:
    constant = visit.input(position).constant
    if constant is None:
        raise _UnprovedError
    return constant.ravel().tolist()


def _slices_whole(p: _Pair, position: int, axis: int) -> bool:
    is_fixed = _integers(p.one, 2) == p.integers(2)
    reaches_end = p.integers(2)[axis] == -1 if is_fixed else p.ends_with_rows(axis, axis)
    is_moving = p.many.input(1).constant is None  # in a loop, which has checked that such an axis is whole
    return position == 0 and (is_moving or p.integers(1)[axis] == 0) and reaches_end


def _strides_whole(p: _Pair, position: int, axis: int) -> bool:
    if any(p.many.input(at).constant is None for at in (1, 2)):  # in a loop, where each axis is whole or dropped
        return position == 0 and not (p.option("ShrinkAxisMask") >> axis) & 1
    begins, ends, strides = map(p.integers, (1, 2, 3))
    is_fixed = _integers(p.one, 2) == ends
    entries: list[int | None] = [at for at in range(len(begins)) if not (p.option("NewAxisMask") >> at) & 1]
    if (ellipsis := p.option("EllipsisMask").bit_length() - 1) in entries:
        place = entries.index(ellipsis)
        entries[place : place + 1] = [None] * (len(p.shape(0)) - len(entries) + 1)
    at = entries[axis] if axis < len(entries) else None
    if position != 0 or p.option("Offset"):
        return False
    if at is None:
        return is_fixed
    starts = (p.option("BeginMask") >> at) & 1 or begins[at] == 0
    is_open = (p.option("EndMask") >> at) & 1 or ends[at] == np.iinfo(np.int32).max
    return bool(starts and strides[at] == 1 and (is_open if is_fixed else p.ends_with_rows(axis, at)))


def _only(data: int, excluded: Callable[[_Pair], Collection[int]] = lambda p: ()) -> Callable[[_Pair, int, int], bool]:
    """The rule of an operator that takes rows in one input, along any axis but those that it works along."""
    return lambda p, position, axis: position == data and not p.names(excluded(p), data, axis)


def _axes_unlike(neutral: int, *vectors: list[int]) -> set[int]:
    return {axis for vector in vectors for axis, entry in enumerate(vector) if entry != neutral}


def _windowed_axes(p: _Pair) -> set[int]:
    factors = map(p.entries, ("WindowDimensions", "WindowStrides", "BaseDilations"))
    return _axes_unlike(1, *factors) | _axes_unlike(0, p.entries("Padding")[::2])


# Whether the input at a position may hold rows along an axis. What reduces, pads or crosses that axis needs no rule
# against it, since its result then fails to grow with the rows along just one axis.
_RULES: dict[str, Callable[[_Pair, int, int], bool]] = {
    **dict.fromkeys([*_POINTWISE.split(), "BATCH_MATMUL", "PACK"], lambda p, position, axis: True),
    **dict.fromkeys([*_REDUCING.split(), *_RESHAPING, "BROADCAST_TO", "EMBEDDING_LOOKUP", "ONE_HOT"], _only(0)),
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2", "TRANSPOSE", "UNPACK"), _only(0)),
    **dict.fromkeys(_OF_IMAGES.split(), _only(0, lambda p: (1, 2, 3))),
    **dict.fromkeys(("L2_NORMALIZATION", "LOG_SOFTMAX", "SOFTMAX", "TOPK_V2"), _only(0, lambda p: (-1,))),
    **dict.fromkeys(("CUMSUM", "REVERSE_V2"), _only(0, lambda p: p.integers(1))),
    **dict.fromkeys(("BITCAST", "DILATE", "HASHTABLE_LOOKUP"), _only(0)),
    **dict.fromkeys(("LOCAL_RESPONSE_NORMALIZATION", "MATRIX_DIAG"), _only(0, lambda p: (-1,))),
    "CONCATENATION": lambda p, position, axis: not p.names([p.option("Axis")], position, axis),
    "CONV_3D": _only(0, lambda p: (1, 2, 3, 4)),
    "CONV_3D_TRANSPOSE": _only(2, lambda p: (1, 2, 3, 4)),
    "DYNAMIC_UPDATE_SLICE": lambda p, position, axis: position < 2 and _updates_all_rows(p, axis),
    "GATHER": lambda p, position, axis: position == 1 or not p.names([p.option("Axis")], 0, axis),
    "GATHER_ND": _only(1, lambda p: (-1,)),
    "MATRIX_SET_DIAG": lambda p, position, axis: axis < len(p.shape(0)) - 2,
    "REDUCE_WINDOW": _only(0, lambda p: _axes_unlike(1, p.integers(2), p.integers(3))),
    "REVERSE_SEQUENCE": lambda p, position, axis: position == 1 or axis != p.option("SeqDim"),
    "RFFT2D": _only(0, lambda p: (-2, -1)),
    "SLICE": _slices_whole,
    "SPLIT": _only(1, lambda p: p.integers(0)),
    "SPLIT_V": _only(0, lambda p: p.integers(2)),
    "STABLEHLO_GATHER": _only(1, lambda p: [p.option("IndexVectorDim")]),
    "STABLEHLO_PAD": _only(0, lambda p: _axes_unlike(0, p.entries("EdgePaddingLow"), p.entries("InteriorPadding"))),
    "STABLEHLO_REDUCE_WINDOW": _only(0, _windowed_axes),
    "STRIDED_SLICE": _strides_whole,
    "TILE": _only(0, lambda p: np.flatnonzero(np.not_equal(p.integers(1), 1)).tolist()),
    "TRANSPOSE_CONV": _only(2, lambda p: (1, 2, 3)),
    "custom operator 'Convolution2DTransposeBias'": _only(0, lambda p: (1, 2, 3)),
    "custom operator 'AudioSpectrogram'": _only(0, lambda p: (0,)),
    **{
        f"custom operator {name!r}": _only(0, lambda p: (-1,))
        for name in ("Mfcc", "SignalIrfft", "SignalRfft", "SignalWindow")
    },
}


def _updates_all_rows(p: _Pair, axis: int) -> bool:
    return all(visit.input(0).shape[axis] == visit.input(1).shape[axis] for visit in (p.one, p.many))


class Proof:
    """`obstacle` is the name of the first operator that may mix rows, if there is one."""

    def __init__(self, one: Sequence[Visit], many: Sequence[Visit]) -> None:
        # An axis may be [blocks, rows, rest] in one, as after SPACE_TO_BATCH_ND. Most values have one block.
        self._blocks: dict[Value, int] = {}
        self.obstacle: str | None = None
        for pair in map(_Pair, one, many):
            try:
                self._follow(pair)
            except _UnprovedError:
                self.obstacle = pair.many.operator.name
                break

    def leads_with_rows(self, one: Value, many: Value) -> bool:
        try:
            return _row_axis(one, many) == 0 and self._blocks.get(many, 1) == 1
        except _UnprovedError:
            return False

    def is_kept_apart(self, one: Value, many: Value) -> bool:
        """Whether a variable leads with the rows, or is the same for any number of them."""
        return self.leads_with_rows(one, many) if one.shape != many.shape else not _is_size(one, many)

    def _follow(self, p: _Pair) -> None:
        name = p.many.operator.name
        _require(p.one.operator is p.many.operator)
        _require(len(p.one.merged) == len(p.many.merged))
        for x, same in zip(p.one.merged, p.many.merged, strict=True):  # what stands for it would hide a size or blocks
            _require(self._blocks.get(same, 1) == 1 and (_row_axis(x, same) is not None or not _is_size(x, same)))
        if name in _TRANSPARENT:
            return
        axes = {}
        for position, (one, many) in enumerate(zip(p.one.inputs, p.many.inputs, strict=True)):
            if one is None or many is None:
                continue
            if (axis := _row_axis(one, many)) is not None:
                _require(name in _RULES and _RULES[name](p, position, axis))
                axes[position] = axis
            elif _is_size(one, many):
                _require(_takes_size(p, position))
        for one, many in zip(p.one.outputs, p.many.outputs, strict=True):
            axis = _row_axis(one, many)
            _require((axis is not None) == bool(axes) or (not axes and name in _SPREADING))
            if axes and axis is not None and many.constant is None:
                self._blocks[many] = self._blocks_after(p, axes, axis)

    def _blocks_after(self, p: _Pair, axes: dict[int, int], axis: int) -> int:
        """Rows that are constant are all alike, so they fit any number of blocks."""
        name, inputs = p.many.operator.name, map(p.many.input, axes)
        counts = {self._blocks.get(x, 1) for x in inputs if x.constant is None} or {1}
        _require(len(counts) == 1)
        (blocks,) = counts
        result, divisor = p.one.outputs[0].shape, 1
        if name in _RESHAPING:
            blocks *= math.prod(p.shape(0)[: axes[0]])
            divisor = math.prod(result[:axis])
        elif name == "SPACE_TO_BATCH_ND":
            blocks *= math.prod(p.integers(1))
        elif name == "BATCH_TO_SPACE_ND":
            divisor = math.prod(p.integers(1))
        _require(divisor > 0 and blocks % divisor == 0 and result[axis] % (blocks // divisor) == 0)
        return blocks // divisor


def _is_size(one: Value, many: Value) -> bool:
    """Whether a constant of a fixed shape changes with the number of rows."""
    return one.constant is not None and one.constant.tobytes() != np.asarray(many.constant).tobytes()


def _takes_size(p: _Pair, position: int) -> bool:
    name = p.many.operator.name
    makes_size = all(y.constant is not None for y in p.many.outputs)
    if makes_size and (name in _SIZE_PRODUCTS or (name in _SIZE_SELECTIONS and position == 0)):
        return True
    # A slice's rule checks its ends, so the slice must be one of rows.
    is_checked = "SLICE" not in name or p.one.input(0).shape != p.shape(0)
    return _SHAPE_OPERANDS.get(name) == position and is_checked


def _row_axis(one: Value, many: Value) -> int | None:
    _require(len(one.shape) == len(many.shape) and (one.constant is None) == (many.constant is None))
    grown = [axis for axis, size in enumerate(one.shape) if size != many.shape[axis]]
    if not grown:
        return None
    axis, *others = grown
    _require(not others and many.shape[axis] == PROBED_ROWS * one.shape[axis])
    if one.constant is not None and one.constant.size:
        first = one.constant.take([0], axis)
        _require(bool(np.all(one.constant == first) and np.all(many.constant == first)))
    return axis


def _require(condition: bool) -> None:
    if not condition:
        raise _UnprovedError
