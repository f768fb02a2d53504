"""Prints expressions as OpenCL C: a fused operation as a kernel, and an epilogue's tail as a function.

The numbers that come from shapes are words too, so that layers share programs.
"""

import math

import numpy as np

from tflite_gpu_ops.backends.primitives import primitive_of
from tflite_gpu_ops.backends.printer import Generated, Grid, Memory, Printer, identity_of
from tflite_gpu_ops.ir.expr import FLOAT32, FLOAT64, INT32, Expr, walk

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_HALVES = {"float16": "f16", "bfloat16": "bf16"}
_FLOAT64 = """#pragma OPENCL EXTENSION cl_khr_fp64 : enable
static inline double multiply_double(double a, double b) { return a * b; }
static inline double divide_double(double a, double b) { return a / b; }
"""


class CPrinter(Printer):
    """The text expects a tensor for each of the `memories`, and then one with the `words`."""

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self.memories: dict[Memory, str] = {}
        self.words: list[int] = []
        self._written: set[Memory] = set()

    def kernel(self) -> Generated:
        """Each x thread owns a row. The y threads share its columns, and meet in local memory."""
        self.print_stores()
        tensors = "".join(
            f"{'OUTPUT' if x in self._written else 'INPUT'}({name}), " for x, name in self.memories.items()
        )
        head = [
            f"kernel void run({tensors}INPUT(words), int rows, local long* parts) {{",
            "const int row = min((int)get_global_id(0), rows - 1);",
            "const bool is_row = get_global_id(0) < rows;",
            *(
                f"{'Destination' if x in self._written else 'Source'} {name} = AT({name});"
                for x, name in self.memories.items()
            ),
        ]
        return self._joined(head, "AT(words)")

    def tail(self) -> Generated:
        """With the macros through which epilogue.cl hands it its tensors."""
        root = self.grid.roots[0]
        self.lines.append(f"return {self.name(root)};")
        names, result = [*self.memories.values(), "tail_words"], "float" if root.is_float else "int"
        head = [
            f"#define TAIL_PARAMETERS {''.join(f', INPUT({name})' for name in names)}",
            f"#define TAIL_TENSORS {', '.join(f'AT({name})' for name in names)}",
            f"#define TAIL_COUNT {len(names)}",
            f"#define Tail4 {result}4",
            f"static inline {result} tail({self._accumulator} accumulator, int row, const Source* tensors) {{",
            *(f"Source {name} = tensors[{number}];" for number, name in enumerate(names)),
        ]
        return self._joined(head, "tail_words")

    def word(self, number: int) -> str:
        self.words.append(number)
        return f"w{len(self.words) - 1}"

    def constant(self, node: Expr) -> str:
        number, kind = node.number.item(), _type(node.dtype)
        if not node.is_float:
            return f"({kind}){int(number) % 2**64:#x}UL" if number < 0 else f"({kind}){int(number)}L"
        if math.isfinite(number):
            return f"({kind})({number.hex()}{'f' * (node.dtype == FLOAT32)})"
        return f"({kind})({'NAN' if math.isnan(number) else 'INFINITY' if number > 0 else '-INFINITY'})"

    def param(self, dtype: np.dtype, words: list[str]) -> str:
        return f"as_{_type(dtype)}({f'upsample({words[1]}, as_uint({words[0]}))' if words[1:] else words[0]})"

    def text(self, node: Expr, operands: list[str]) -> str:
        x = operands[0]
        match node.op:
            case "accumulator":
                self._accumulator = "float" if node.is_float else "int"
                return "accumulator"
            case "load":
                memory = node.value[0]
                if memory.dtype.name in _HALVES:
                    loaded = f"load_{_HALVES[memory.dtype.name]}({self._pointer(memory)}, {x})"
                else:
                    loaded = f"((global const {_stored(memory)}*){self._pointer(memory)})[{x}]"
                return f"{operands[1]} ? {loaded} : 0" if operands[1:] else loaded
            case "cast" if node.dtype == FLOAT32 and node.args[0].dtype == INT32:
                return f"int_to_float({x})"
            case "cast":
                return f"({_type(node.dtype)}){x}"
            case "bitcast":
                return f"as_{_type(node.dtype)}({x})"
            case "affine":
                pairs = zip(operands, node.value[0], strict=True)
                terms = [name if k == 1 else f"{name} * {self.word(k)}" for name, k in pairs]
                return " + ".join([*terms, self.word(node.value[1])] if node.value[1] else terms)
            case "floor_divide" | "modulo":
                return f"(uint){x} {'%' if node.op == 'modulo' else '/'} (uint){self.word(node.value)}"
            case "within":
                return f"within({x}, {self.word(node.value)})"
        return _spelled(node, operands)

    def assign(self, dtype: np.dtype, text: str) -> str:
        name = self.variable()
        self.lines.append(f"{_type(dtype)} {name} = {text};")
        return name

    def store(self, node: Expr, place: str, value: str) -> None:
        memory = node.value
        self._written.add(memory)
        if memory.dtype.name in _HALVES:
            statement = f"store_{_HALVES[memory.dtype.name]}({self._pointer(memory)}, {place}, {value})"
        else:
            statement = f"((global {_stored(memory)}*){self._pointer(memory)})[{place}] = {value}"
        self.lines.append(
            f"if (is_row{'' if self.varies_by_column(node) else ' && get_local_id(1) == 0'}) {statement};"
        )

    def begin_loop(self) -> bool:
        count = self.word(self.grid.columns)
        self.lines.append(f"for (int column = get_local_id(1); column < {count}; column += get_local_size(1)) {{")
        return True

    def end_loop(self) -> None:
        self.lines.append("}")

    def start_reduction(self, node: Expr) -> str:
        if not is_compensated(node):
            return self.assign(node.dtype, self.constant(identity_of(node)))
        name = self.variable()
        self.lines.append(f"float2 {name} = 0;")
        return name

    def accumulate(self, node: Expr, total: str, term: str) -> None:
        text = f"compensated_sum({total}, {term})" if is_compensated(node) else _spelled(node, [total, term])
        self.lines.append(f"{total} = {text};")

    def finish_reduction(self, node: Expr, total: str) -> str:
        part = f"((local {_type(node.dtype)}*)parts)[{{}} * get_local_size(0) + get_local_id(0)]".format
        self.lines += [
            f"{part('get_local_id(1)')} = {total}{'.x' * is_compensated(node)};",
            "barrier(CLK_LOCAL_MEM_FENCE);",
        ]
        name = self.assign(node.dtype, part("0"))
        self.lines.append(f"for (int i = 1; i < get_local_size(1); i++) {name} = {_spelled(node, [name, part('i')])};")
        self.lines.append("barrier(CLK_LOCAL_MEM_FENCE);")
        return name

    def _pointer(self, memory: Memory) -> str:
        return self.memories.setdefault(memory, f"t{len(self.memories)}")

    def _joined(self, head: list[str], words: str) -> Generated:
        loads = (f"const int w{number} = load_i32({words}, {number});" for number in range(len(self.words)))
        return Generated(
            _FLOAT64 * any(x.dtype == FLOAT64 for x in walk(self.grid.roots))
            + "\n".join([*head, *loads, *self.lines, "}\n"])
        )


def _spelled(node: Expr, operands: list[str]) -> str:
    return primitive_of(node).c.format(*operands, T=_type(node.dtype), U=f"u{_type(node.dtype)}")


def is_compensated(node: Expr) -> bool:
    return node.op == "sum" and node.dtype == FLOAT32


def _type(dtype: np.dtype) -> str:
    if dtype.kind in "iu":
        return "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
    return "bool" if dtype.kind == "b" else "double" if dtype == FLOAT64 else "float"


def _stored(memory: Memory) -> str:
    return "uchar" if memory.dtype.kind == "b" else _type(memory.dtype)
