"""Prints expressions as CUDA C, for a block that has one sample to itself."""

import math

import numpy as np

from ....ir.expr import FLOAT32, FLOAT64, INT32, Expr, Table, walk
from ...loops import TURN
from ...primitives import primitive_of
from ...printer import SAMPLE, Grid, Memory, Printer, identity_of, is_wide_product
from .stage import Constants, Locate, UnsupportedError

_TYPES = {"?": "bool", "i1": "i8", "u1": "u8", "i2": "short", "u2": "unsigned short", "i4": "int", "u4": "uint"}
_TYPES |= {"i8": "i64", "f4": "float", "f8": "double"}
C_TYPES = {np.dtype(code): name for code, name in _TYPES.items()}
_MOST_UNROLLED = 128  # nodes of a loop over columns


class CudaPrinter(Printer):
    """`lanes` neighbouring threads share the columns of a row."""

    def __init__(self, grid: Grid, locate: Locate, constants: Constants, lanes: int = 1, cell_cost: int = 1) -> None:
        super().__init__(grid)
        self._locate, self._constants, self._lanes = locate, constants, lanes
        self._unrolled = min(max(_MOST_UNROLLED // max(cell_cost, 1), 1), 16)
        self._names |= {SAMPLE: "0", TURN: "turn"}

    def region(self) -> list[str]:
        """Whole warps take each turn, so that they can shuffle. Threads past the last row repeat it."""
        rows, lanes = self.grid.rows, self._lanes
        self.print_stores()
        cells = f"first < {rows * lanes}" if lanes <= 32 else "first < THREADS"
        return [
            "#pragma unroll 1",
            f"for (unsigned first = thread & ~31; {cells}; first += THREADS) {{",
            f"const unsigned own = (first + thread % 32) / {lanes}, lane = thread % {lanes};",
            f"const int row = min(own, {rows - 1}u);",
            *self.lines,
            "}",
        ]

    def function(self, parameters: str, root: Expr) -> list[str]:
        result = self.name(root)
        return [f"[=]({parameters}) {{", *self.lines, f"return {result};", "}"]

    def epilogue(self, root: Expr) -> list[str]:
        """A function of the column. It loads what that decides, and gives a function of the row and its sum."""
        varying = {self.grid.row, SAMPLE}
        for node in walk([root]):
            if node.op not in ("constant", "param") and node.free.isdisjoint(varying):
                self.name(node)
        by_column, self.lines = self.lines, []
        return ["[&](int column) {", *by_column, "return", *self.function("int row, int accumulator", root), ";", "}"]

    def word(self, number: int) -> str:
        return self._constants.word(number)

    def constant(self, node: Expr) -> str:
        if not node.is_float:
            return f"({C_TYPES[node.dtype]}){int(node.number) % 2**64:#x}ull"
        if math.isfinite(number := node.number.item()):
            return f"({number.hex()}{'f' * (node.dtype == FLOAT32)})"
        return f"({C_TYPES[node.dtype]})__int_as_float({np.float32(number).view(INT32)})"

    def param(self, dtype: np.dtype, words: list[str]) -> str:
        bits = f"(i64)((ui64){words[1]} << 32 | (uint){words[0]})" if words[1:] else words[0]
        return {FLOAT32: "__int_as_float({})", FLOAT64: "__longlong_as_double({})"}.get(dtype, "{}").format(bits)

    def text(self, node: Expr, operands: list[str]) -> str:
        x = operands[0]
        match node.op:
            case "accumulator":
                return "accumulator"
            case "load":
                return (
                    f"{operands[1]} ? {self._cell(node.value[0], x)} : 0"
                    if operands[1:]
                    else self._cell(node.value[0], x)
                )
            case "cast":
                return f"({C_TYPES[node.dtype]}){x}"
            case "add" if is_wide_product(node.args[0]):
                return f"multiply_add_wide({', '.join(map(self.name, node.args[0].args))}, {operands[1]})"
            case "bitcast":
                return f"__int_as_float({x})" if node.is_float else f"__float_as_int({x})"
            case "affine":
                terms = (f"{name} * {k}" for name, k in zip(operands, node.value[0], strict=True))
                return " + ".join([*terms, str(node.value[1])])
            case "floor_divide" | "modulo":
                whole = f"divided<{node.value}, {node.args[0].bounds[1]}u>({x})"
                return f"{x} - {whole} * {node.value}" if node.op == "modulo" else whole
            case "within":
                return f"(uint){x} < {node.value}u"
        return _spelled(node, operands)

    def assign(self, dtype: np.dtype, text: str) -> str:
        name = self.variable()
        self.lines.append(f"{C_TYPES[dtype]} {name} = {text};")
        return name

    def store(self, node: Expr, place: str, value: str) -> None:
        is_first = "" if self.varies_by_column(node) or self._lanes == 1 else " && lane == 0"
        self.lines.append(f"if (own == row{is_first}) {self._cell(node.value, place)} = {value};")

    def begin_loop(self) -> bool:
        """Its count is the same for all lanes where it can be, so that the compiler knows it."""
        columns, lanes = self.grid.columns, self._lanes
        self.lines += [
            f"#pragma unroll {self._unrolled}",
            f"for (int start = 0; start < {columns}; start += {lanes}) {{",
            "const int column = start + lane;",
            f"if ({f'column < {columns}' if columns % lanes else 'true'}) {{",
        ]
        return True

    def end_loop(self) -> None:
        self.lines.append("}}")

    def start_reduction(self, node: Expr) -> str:
        return self.assign(node.dtype, self.constant(identity_of(node)))

    def accumulate(self, node: Expr, total: str, term: str) -> None:
        self.lines.append(f"{total} = {_spelled(node, [total, term])};")

    def finish_reduction(self, node: Expr, total: str) -> str:
        kind = C_TYPES[node.dtype]
        join = f"[]({kind} a, {kind} b) -> {kind} {{ return {_spelled(node, ['a', 'b'])}; }}"
        return self.assign(node.dtype, f"reduce<{self._lanes}>({total}, shared, thread, {join})")

    def _cell(self, memory: Memory, place: str) -> str:
        if memory.dtype not in C_TYPES:
            raise UnsupportedError
        home = memory.source.array if isinstance(memory.source, Table) else self._locate(memory)
        kind = "u8" if memory.dtype.kind == "b" else C_TYPES[memory.dtype]
        if isinstance(home, int):
            return f"(({kind}*)(shared + {home}))[{place}]"
        return f"((const {kind}*){self._constants.pointer(home)})[{place}]"


def _spelled(node: Expr, operands: list[str]) -> str:
    return primitive_of(node).c.format(*operands, T=C_TYPES[node.dtype], U=f"u{C_TYPES[node.dtype]}")
