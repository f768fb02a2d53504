"""Tiles integer attention for attention.cu, and prints the functions that it calls."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from ...ir.expr import BOOL, INT32, INT64, Expr, walk
from ...ir.indexing import ZERO, index, substituted, terms_of
from ...ir.operations import Attention, Problem
from ...ir.regions import loads_in
from ...quantization.softmax import NEWTON_INTERCEPT, NEWTON_SLOPE
from ..primitives import primitive_of
from ..printer import SAMPLE, Memory, is_wide_product, tile_grid
from ..spec import Argument, KernelSpec, LaunchSpec, Target, ceil_div, fits_32_bits, slot_constants

_MOST_KEYS = 320  # whose logits fit the registers
_MOST_DEPTH = 128
_WARPS = 4
_TABLE_BYTES = 256 * (4 + 3)
_INT8 = np.dtype(np.int8)
_TYPES = {BOOL: "bool", _INT8: "signed char", INT32: "int", INT64: "long long"}
_TYPES |= {np.dtype(np.uint8): "u8", np.dtype(np.int16): "short"}
_NUMBER = index((2**10,), 2**16)  # an axis of its own, for what a factor loads


@dataclass(frozen=True)
class Tiling:
    strips: int  # blocks that share a matrix
    turns: int  # tiles of 16 rows that a warp takes
    blocks: int  # that share a processor, which limits their registers


class _Factor(NamedTuple):
    """function(number) - zero_point, where the numbers along a row lie side by side."""

    load: Expr
    function: Expr
    zero_point: int

    @property
    def is_bare(self) -> bool:
        return self.function.op == "cast" and self.function.args[0].op == "accumulator"


def spec(op: Attention, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    axes, (matrices, rows, depth, keys, columns) = op.axes, op.axes.sizes
    if not _is_served(op, problem, target):
        return None
    planes = op.dtype.itemsize
    unit = 16 if depth % 64 == 0 and planes == 1 else 8
    located = {name: tile_grid(x, problem, ZERO, ZERO).roots[0] for name, x in op.expressions.items()}
    query, key = (_factor(located[name], op.dtype, axes.depth, unit) for name in ("query", "key"))
    value, result = _factor(located["value"], op.dtype, axes.column, 4), located["result"]
    if not (query and key and value and _is_in_runs(result.args[0], axes.column, 8)):
        return None
    if planes > 1 and not all(x.is_bare and not x.zero_point for x in (query, key, value)):
        return None

    printer = _Printer({SAMPLE: "sample", axes.matrix: "matrix", axes.row: "row", axes.key: "key"})
    tiling = _tiling(op, batch, target)
    constants: dict[str, Any] = asdict(tiling) | slot_constants(None)
    for name, factor, along in ("query", query, "row"), ("key", key, "key"), ("value", value, "key"):
        (start,) = substituted(factor.load.args, {axes.depth: ZERO, axes.column: ZERO})
        printer.define(f"{name}_at", f"int {along}", start, factor.load.value[0])
        printer.define(f"{name}_of", "int accumulator", factor.function)
        constants[f"{name}_looks_up"] = not factor.is_bare
    printer.define("logit_of", "auto accumulator, int row, int key", located["logits"])
    printer.define("result_of", "auto accumulator", result.args[1])
    printer.define("result_at", "int row", substituted(result.args[:1], {axes.column: ZERO})[0], result.value)

    constants |= {"PARAMETERS": ", ".join(printer.parameters), "FUNCTIONS": " ".join(printer.functions)}
    constants |= {"matrices": matrices, "rows": rows, "depth": depth, "keys": keys, "columns": columns}
    constants |= {"planes": planes, "unit": unit, "shared_bytes": _shared_bytes(op)}
    constants |= {"newton_intercept": NEWTON_INTERCEPT, "newton_slope": NEWTON_SLOPE}
    constants["has_least_query_zero"] = query.zero_point == -128  # whose negation fits only an unsigned byte
    arguments = *_tables(op), query.zero_point, key.zero_point, value.zero_point, *printer.arguments
    only = LaunchSpec("attention", arguments, constants, lambda samples: samples * matrices * tiling.strips, _WARPS)
    return KernelSpec("attention", "both products and the softmax, for 16 rows a warp and all keys at once", [only])


def _tables(op: Attention) -> tuple[np.ndarray, np.ndarray]:
    """The exponentials and the reciprocals, which only 16 bits read."""
    exponentials, inverses = op.softmax.exponentials, op.softmax.inverses
    assert exponentials is not None
    if inverses is None:
        return (exponentials.astype(INT32),) * 2
    return exponentials.astype(np.int16), inverses.astype(np.int16)


def _is_served(op: Attention, problem: Problem, target: Target) -> bool:
    (_, _, depth, keys, columns), softmax = op.axes.sizes, op.softmax
    if op.dtype.kind != "i" or problem.output.dtype != op.dtype or problem.slots or not fits_32_bits(problem):
        return False
    is_fixed_point = softmax.exponentials is not None and not softmax.sums_in_order
    fits = keys <= _MOST_KEYS and max(depth, columns) <= _MOST_DEPTH and depth % 8 == columns % 8 == 0
    are_integers = all(x.dtype in _TYPES for x in walk(op.expressions.values()))
    has_whole_range = softmax.epilogue.zero_point == (-128 if op.dtype == np.int8 else 0)
    return is_fixed_point and has_whole_range and fits and are_integers and _shared_bytes(op) <= target.shared_bytes


def _shared_bytes(op: Attention) -> int:
    _, _, depth, keys, columns = op.axes.sizes
    plane = 1024 * ceil_div(keys, 32) * ceil_div(columns, 32) + 256 * ceil_div(keys, 8) * ceil_div(depth, 32)
    return plane * op.dtype.itemsize + _TABLE_BYTES


def _tiling(op: Attention, batch: int, target: Target) -> Tiling:
    """A block takes as many rows as leave every processor work, since each stages all keys and values."""
    matrices, rows, _, keys, _ = op.axes.sizes
    tiles, registers = ceil_div(rows, 16), keys // 2 + 56 * op.dtype.itemsize
    blocks = min(2**16 // (32 * _WARPS * registers), 6)
    strips = min(ceil_div(blocks * target.processors, batch * matrices), ceil_div(tiles, _WARPS))
    return Tiling(strips, ceil_div(tiles, _WARPS * strips), blocks)


def _factor(x: Expr, dtype: np.dtype, along: Expr, unit: int) -> _Factor | None:
    zero_point = 0
    if x.op == "subtract" and x.args[1].op == "param":
        x, zero_point = x.args[0], int(x.args[1].number)
    loads = [node for node in loads_in([x]) if not isinstance(node.value[0].argument, np.ndarray)]
    if len(loads) != 1 or loads[0].dtype != dtype or loads[0].args[1:] or not x.is_within(dtype):
        return None
    (function,) = substituted([x.cast(INT32)], {loads[0]: Expr("accumulator", dtype, (_NUMBER,))})
    is_served = (
        function.free == _NUMBER.free and -128 <= zero_point <= 127 and _is_in_runs(loads[0].args[0], along, unit)
    )
    return _Factor(loads[0], function, zero_point) if is_served else None


def _is_in_runs(place: Expr, along: Expr, unit: int) -> bool:
    """Whether neighbours along that axis lie side by side, in runs that start at a multiple of `unit`."""
    terms, offset = terms_of(place)
    if terms.pop(along, 0) != 1 or any(along in atom.free for atom in terms):
        return False
    return math.gcd(offset, *terms.values()) % unit == 0


class _Printer:
    """Prints integer expressions as lambdas. Their tensors and params are parameters of the kernel."""

    def __init__(self, axes: dict[Expr, str]) -> None:
        self.functions: list[str] = []
        self.parameters: list[str] = []
        self.arguments: list[Argument] = []
        self._axes = {axis: name for axis, name in axes.items() if axis is not ZERO}

    def define(self, name: str, parameters: str, root: Expr, memory: Memory | None = None) -> None:
        """With a `memory` it gives the address of the place `root`."""
        self._names, self._lines = dict(self._axes), list[str]()
        result = (
            f"{self._parameter('u8*', memory.argument)} + {memory.dtype.itemsize} * ({self._name(root)})"
            if memory
            else self._name(root)
        )
        self.functions.append(f"auto {name} = [&]({parameters}) {{ {' '.join(self._lines)} return {result}; }};")

    def _name(self, node: Expr) -> str:
        """Each use of a param is a parameter, so no text shows that two are equal."""
        if node.op == "param":
            return self._parameter(_TYPES[node.dtype], int(node.number))
        if node not in self._names:
            text = self._text(node)
            self._names[node] = f"v{len(self._lines)}"
            self._lines.append(f"{_TYPES[node.dtype]} {self._names[node]} = {text};")
        return self._names[node]

    def _text(self, node: Expr) -> str:
        if node.op == "accumulator":
            return "accumulator"
        if factors := _high_word_operands(node):
            return f"high_word({', '.join(map(self._name, factors))})"
        operands, kind = list(map(self._name, node.args)), _TYPES[node.dtype]
        match node.op:
            case "constant":
                return f"({kind}){int(node.number) % 2**64:#x}ull"
            case "load":
                cell = f"{self._parameter(f'const {kind}*', node.value[0].argument)}[{operands[0]}]"
                return f"{operands[1]} ? {cell} : 0" if operands[1:] else cell
            case "cast":
                return f"({kind}){operands[0]}"
            case "affine":
                terms = (f"{name} * {k}" for name, k in zip(operands, node.value[0], strict=True))
                return " + ".join([*terms, str(node.value[1])])
            case "floor_divide" | "modulo":
                return f"(unsigned){operands[0]} {'%' if node.op == 'modulo' else '/'} {node.value}"
            case "within":
                return f"(unsigned){operands[0]} < {node.value}"
        return primitive_of(node).c.format(*operands, T=kind, U=f"unsigned {kind}")

    def _parameter(self, kind: str, argument: Argument) -> str:
        self.parameters.append(f"{kind} p{len(self.arguments)}")
        self.arguments.append(argument)
        return f"p{len(self.arguments) - 1}"


def _high_word_operands(node: Expr) -> tuple[Expr, ...]:
    """Those of (a * b + addend) >> 32 with int32 factors, which is one instruction where the compiler sees it."""
    if node.op != "shift_right" or node.args[0].op != "add" or node.args[1].bounds != (32, 32):
        return ()
    product, addend = node.args[0].args
    return (*(x.cast(INT32) for x in product.args), addend) if is_wide_product(product) else ()
