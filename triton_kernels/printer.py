"""Prints expressions as Triton: a fused operation as a kernel, and an epilogue's tail as a function."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_gpu_ops.backends.primitives import primitive_of
from tflite_gpu_ops.backends.printer import SAMPLE, Generated, Grid, Memory, Printer, identity_of, is_wide_product
from tflite_gpu_ops.backends.spec import Argument, Scratch, round_up
from tflite_gpu_ops.backends.staging import next_reductions
from tflite_gpu_ops.ir.expr import BOOL, FLOAT32, INT32, Expr, Table, walk
from tflite_gpu_ops.ir.indexing import affine, terms_of
from tflite_gpu_ops.ir.regions import loads_in, masked

_FINISHERS = {"sum": "tl.sum({}, {},", "largest": "tl.max({}, {},", "least": "tl.min({}, {},"}
_FINISHERS["product"] = "tl.reduce({}, {}, multiply,"
ROW_ENDS = tuple(Expr("end", FLOAT32, (), at) for at in range(2))  # of a row's range, which its kernel is given
_END_NAMES = {end: f"ends[{end.value}]" for end in ROW_ENDS}


@dataclass(frozen=True)
class Tile:
    """What a program holds at a time. With one column, each lane walks along its own row."""

    rows: int
    columns: int = 1
    has_rows_inside: bool = False  # neighbours in memory are in neighbouring rows
    unrolled: int = 1
    warps: int = 4
    repeats_last_row: bool = False  # in the spare lanes, so that loads need no mask; it rules out vector loads


@dataclass(frozen=True)
class Extremes:
    """Where a product's tiles leave the extremes of their rows. See kernels/row_ranges.py."""

    scratch: Scratch
    is_symmetric: bool

    def constants(self, parts: int) -> dict[str, int]:
        return {"is_symmetric": self.is_symmetric, "extreme_parts": parts, "extreme_pitch": round_up(parts, 16)}


class TritonPrinter(Printer):
    _has_constants = True  # the text can name `C`, which inline assembly needs

    def __init__(self, grid: Grid, tile: Tile, arguments: Sequence[Argument] = ()) -> None:
        super().__init__(grid)
        self.arguments: list[Argument] = list(arguments)  # the tuple that the text expects
        self._positions: dict[Memory, int] = {}
        self._tile, self._indent = tile, 1
        self._loops = grid.columns > tile.columns
        self._has_spare_columns = grid.columns % tile.columns > 0
        self._column_axis = 0 if tile.has_rows_inside else 1

    def kernel(self) -> Generated:
        tile, is_flat = self._tile, self._tile.columns == 1
        self._line(f"row = program(C) * {tile.rows} + tl.arange(0, {tile.rows}){'' if is_flat else self._along(True)}")
        self._line(f"is_row = row < as_index(samples, C) * {self.grid.rows}")
        if tile.repeats_last_row:
            self._line(f"row = tl.minimum(row, as_index(samples, C) * {self.grid.rows} - 1)")
        if not (is_flat or self._loops):
            self._columns_from("0")
        self._line("wait_for_input(C)")
        self.print_stores()
        return self._function("(do_not_specialize=['samples'])", "kernel(arguments, samples, C: tl.constexpr)")

    def tail(self) -> Generated:
        """Its rows are the offsets into the result."""
        self._line(f"return {self.name(self.grid.roots[0])}")
        return self._function("", "tail(accumulator, arguments, row, is_row, C: tl.constexpr)")

    def word(self, number: int) -> str:
        self.arguments.append(number)
        return f"arguments[{len(self.arguments) - 1}]"

    def constant(self, node: Expr) -> str:
        number = node.number.item()
        if node.is_float and (not math.isfinite(number) or math.copysign(1, number) < 0 == number):
            bits = node.number.view(f"i{node.dtype.itemsize}")
            return f"tl.full((), {bits}, {_type(bits.dtype)}).to({_type(node.dtype)}, bitcast=True)"
        return f"tl.full((), {number}, {_type(node.dtype)})"

    def param(self, dtype: np.dtype, words: list[str]) -> str:
        bits = f"from_words({words[0]}, {words[1]})" if words[1:] else f"tl.cast({words[0]}, tl.int32)"
        return f"{bits}.to({_type(dtype)}, bitcast=True)" if dtype.kind == "f" else bits

    def text(self, node: Expr, operands: list[str]) -> str:
        x = operands[0]
        match node.op:
            case "accumulator":
                return f"accumulator.to({_type(node.dtype)})"
            case "load":
                return self._load(node, *operands)
            case "cast" if node.dtype == FLOAT32 and max(map(abs, node.args[0].bounds)) < 2**22:
                return f"small_to_float({x})"
            case "multiply" if self._has_constants and is_wide_product(node):
                return f"wide_product({x}, {operands[1]}, C)"
            case "cast" | "bitcast":
                return f"{x}.to({_type(node.dtype)}{', bitcast=True' * (node.op == 'bitcast')})"
            case "clip" if _has_bounds_around_zero(node):
                is_symmetric = node.args[1].number.item() == -node.args[2].number.item()
                return f"clip_size({x}, {operands[2]})" if is_symmetric else f"clamp({', '.join(operands)})"
            case "affine":
                terms = (
                    name if k == 1 else f"{name} * {self._stride(k)}"
                    for name, k in zip(operands, node.value[0], strict=True)
                )
                return " + ".join([*terms, self._stride(node.value[1])] if node.value[1] else terms)
            case "floor_divide" | "modulo":
                return f"{x} {'%' if node.op == 'modulo' else '//'} {node.value}"
            case "within":
                return f"({x} >= 0) & ({x} < {node.value})"
        return primitive_of(node).triton.format(*operands)

    def assign(self, dtype: np.dtype, text: str) -> str:
        name = self.variable()
        self._line(f"{name} = {text}")
        return name

    def store(self, node: Expr, place: str, value: str) -> None:
        value += ".to(tl.int8)" * (node.dtype == BOOL)
        masks = self._masks(node.args[0]) or ["is_row"]
        place += " + row * 0" * (self.grid.row not in node.args[0].free)
        self._line(f"tl.store({self._pointer(node.value)} + {place}, {value}, {' & '.join(masks)})")

    def begin_loop(self) -> bool:
        if self._loops:
            tile = self._tile
            self._line(
                f"for start in tl.range(0, {self.grid.columns}, {tile.columns}, loop_unroll_factor={tile.unrolled}):"
            )
            self._indent += 1
            self._columns_from("start")
        return self._loops

    def end_loop(self) -> None:
        self._indent -= 1

    def start_reduction(self, node: Expr) -> str:
        tile = self._tile
        shape = (tile.rows,) if tile.columns == 1 else (tile.rows, tile.columns)[:: -1 if tile.has_rows_inside else 1]
        return self.assign(node.dtype, f"tl.broadcast_to({self.constant(identity_of(node))}, {shape})")

    def accumulate(self, node: Expr, total: str, term: str) -> None:
        if self._has_spare_columns:
            term = f"tl.where(is_column, {term}, {self.constant(identity_of(node))})"
        self._line(f"{total} = {primitive_of(node).triton.format(total, term)}")

    def finish_reduction(self, node: Expr, total: str) -> str:
        if self._tile.columns == 1:
            return total
        return self.assign(node.dtype, f"{_FINISHERS[node.op].format(total, self._column_axis)} keep_dims=True)")

    def _load(self, node: Expr, place: str, *own_mask: str) -> str:
        # A table's index is in range in every lane.
        if self._has_constants and _is_look_up(node):
            return f"entry_of({self._pointer(node.value[0])}, {place}, C)"
        masks = [] if node.args[0].op == "and" or self._tile.repeats_last_row else self._masks(node.args[0])
        terms, offset = terms_of(node.args[0])
        moving = {atom: k for atom, k in terms.items() if self.varies_by_column(atom)}
        if self._loops and 0 < len(moving) < len(terms):  # so that the row's pointer stays out of the loop
            fixed = affine(((atom, k) for atom, k in terms.items() if atom not in moving), offset)
            place = f"{self.name(fixed)} + {self.name(affine(moving.items()))}"
        if own_mask and self.grid.row not in node.args[0].free:
            place += " + row * 0"
        guard = f", {' & '.join([*masks, *own_mask])}, 0" if masks or own_mask else ""
        loaded = f"tl.load({self._pointer(node.value[0])} + {place}{guard})"
        if node.dtype == BOOL:
            return f"{loaded} != 0"
        return loaded if node.value[0].dtype == node.dtype else f"{loaded}.to({_type(node.dtype)})"

    def _store_extremes(self, extremes: Extremes | None, chunks: int) -> None:
        """Of a tile of the result, where a row is shared among `chunks` programs."""
        if extremes:
            pointer = self._pointer(Memory(extremes.scratch, extremes.scratch.dtype))
            masks = f"is_row, {'is_column' if self._has_spare_columns else 'column >= 0'}"
            value = self.name(self.grid.roots[0].args[1])
            self._line(f"store_extremes({pointer}, {value}, row, {masks}, program(C) % {chunks}, C)")

    def _stride(self, number: int) -> str:
        """The text shows only its alignment, so that slices at different places share a kernel."""
        unit = math.gcd(number, 16)
        return str(number) if abs(number) <= 16 else f"({self.word(number // unit)} * {unit})"

    def _pointer(self, memory: Memory) -> str:
        if memory not in self._positions:
            self._positions[memory] = len(self.arguments)
            self.arguments.append(memory.argument)
        return f"arguments[{self._positions[memory]}]"

    def _masks(self, place: Expr) -> list[str]:
        masks = ["is_row"] if self.grid.row in place.free else []
        return [*masks, "is_column"] if self._has_spare_columns and self.varies_by_column(place) else masks

    def _columns_from(self, start: str) -> None:
        count = self._tile.columns
        within = "tl.zeros((), tl.int32)" if count == 1 else f"tl.arange(0, {count}){self._along(False)}"
        self._line(f"column = {start} + {within}")
        if self._has_spare_columns:
            self._line(f"is_column = column < {self.grid.columns}")

    def _along(self, is_row: bool) -> str:
        return "[None, :]" if is_row == self._tile.has_rows_inside else "[:, None]"

    def _line(self, text: str) -> None:
        self.lines.append("    " * self._indent + text)

    def _function(self, options: str, head: str) -> Generated:
        return Generated("\n".join([f"@triton.jit{options}", f"def {head}:", *self.lines, ""]))


class PiecePrinter(TritonPrinter):
    """Holds whole rows as several tiles side by side. All pieces read the words of the first."""

    def __init__(self, grid: Grid, tile: Tile) -> None:
        super().__init__(grid, tile)
        self._loops = False
        self._pieces: list[dict[Expr, str]] = []  # the names of what varies by column
        self._words: list[str] = []
        self._repeated: Iterator[str] | None = None

    def print_stores(self) -> None:
        stores, starts = self.grid.roots, range(0, self.grid.columns, self._tile.columns)
        self._pieces = [{self.grid.column: self.assign(INT32, f"column + {start}")} for start in starts]
        while reductions := next_reductions(stores, self._names):
            for node in reductions:
                total = self.start_reduction(node)
                for (term,) in self._by_piece(node.args[:1]):
                    self.accumulate(node, total, term)
                self._names[node] = self.finish_reduction(node, total)
        for node, pieces in [(node, self._by_piece(node.args)) for node in stores]:
            for operands in pieces if self.varies_by_column(node) else pieces[:1]:
                self.store(node, *operands)

    def word(self, number: int) -> str:
        if self._repeated:
            return next(self._repeated)
        self._words.append(super().word(number))
        return self._words[-1]

    def _by_piece(self, roots: Sequence[Expr]) -> list[list[str]]:
        self._hoist(roots)
        self._words, names = [], []
        for piece in self._pieces:
            self._names |= piece
            names.append(list(map(self.name, roots)))
            piece |= {node: self._names.pop(node) for node in list(self._names) if self.varies_by_column(node)}
            self._repeated = iter(self._words)
        self._repeated = None
        return names


class UpdatePrinter(TritonPrinter):
    """For a region that changes a part of a tensor. Where the result is that very tensor, the rest is not moved."""

    def print_stores(self) -> None:
        (node,) = self.grid.roots
        place, value = node.args
        is_new, new, old = value.args
        source, target = self._pointer(old.value[0]), self._pointer(node.value)
        outside = dict(self._names)
        self._line(f"if {source}.to(tl.int64) == {target}.to(tl.int64):")
        self._indent += 1
        at, changed, mask = map(self.name, (place, masked(new, place, is_new), is_new))
        self._line(f"tl.store({target} + {at}, {changed}, is_row & {mask})")
        self._indent -= 1
        self._names = outside
        self._line("else:")
        self._indent += 1
        super().print_stores()
        self._indent -= 1


class LayerPrinter(TritonPrinter):
    """A load of `sums` is a tile of a fully connected layer. A row is shared among `chunks` programs."""

    def __init__(self, grid: Grid, tile: Tile, sums: Scratch, chunks: int, function: str = "layer_sums") -> None:
        super().__init__(grid, tile)
        self._sums, self._chunks, self._sums_function = sums, chunks, function
        self._loops = False
        self._names |= _END_NAMES

    def kernel(self, prefetches: bool = False, extremes: Extremes | None = None, quantizes: bool = False) -> Generated:
        """A program that `prefetches` asks for all that it needs at once, since few others hide its waits.

        For one that `quantizes`, x holds the arguments of the functions that load and quantize its rows.
        """
        tile = self._tile
        self._line(f"row = program(C) // {self._chunks} * {tile.rows} + tl.arange(0, {tile.rows})[:, None]")
        self._line(f"is_row = row < as_index(samples, C) * {self.grid.rows}")
        self._line(f"first = program(C) % {self._chunks} * {tile.columns}")
        if prefetches:
            self._line("prefetch(weights, first, C)")
        self._line("wait_for_input(C)")
        self._columns_from("first")
        for node in loads_in(self.grid.roots) if prefetches else ():
            if node.value[0].source is not self._sums and not loads_in(node.args):
                self.name(node)
        if quantizes:
            self._line("ends = row_ends(x, row, is_row, C)")
        self._line(f"sums = {self._sums_function}({'(ends, x)' if quantizes else 'x'}, weights, row, is_row, first, C)")
        self.print_stores()
        self._store_extremes(extremes, self._chunks)
        head = "kernel(arguments, samples, x, weights, C: tl.constexpr)"
        return self._function("(do_not_specialize=['samples'])", head)

    def _load(self, node: Expr, place: str, *own_mask: str) -> str:
        return "sums" if node.value[0].source is self._sums else super()._load(node, place, *own_mask)


class TallLayerPrinter(TritonPrinter):
    """The same for many rows. A program that `loops` takes several strips of them, a whole grid apart."""

    def __init__(self, grid: Grid, tile: Tile, sums: Scratch, loops: bool) -> None:
        super().__init__(grid, tile)
        self._sums, self._takes_strips, self._loops = sums, loops, False

    def kernel(self, extremes: Extremes | None = None) -> Generated:
        rows, chunks = self._tile.rows, -(-self.grid.columns // self._tile.columns)
        self._columns_from(f"program(C) % {chunks} * {self._tile.columns}")
        self._line("held = held_weights(weights, column, C)")
        self._line(f"first, end = program(C) // {chunks} * {rows}, as_index(samples, C) * {self.grid.rows}")
        self._line("wait_for_input(C)")
        if self._takes_strips:
            for node in walk(self.grid.roots):
                if node.op == "load" and self.grid.row not in node.free:
                    self.name(node)
            self._line(
                f"for start in tl.range(first, end, tl.num_programs(0) // {chunks} * {rows}, num_stages=C.stages):"
            )
            self._indent += 1
        self._line(f"row = {'start' if self._takes_strips else 'first'} + tl.arange(0, {rows})[:, None]")
        self._line("is_row = row < end")
        self._line("sums = tall_sums(x, held, row, is_row, C)")
        self.print_stores()
        self._store_extremes(extremes, chunks)
        return self._function(
            "(do_not_specialize=['samples'])", "kernel(arguments, samples, x, weights, C: tl.constexpr)"
        )

    def _load(self, node: Expr, place: str, *own_mask: str) -> str:
        return "sums" if node.value[0].source is self._sums else super()._load(node, place, *own_mask)


class TilePrinter(TritonPrinter):
    """Prints a function that a library kernel calls on a tile of one matrix of one sample."""

    def __init__(self, grid: Grid, matrix: Expr, arguments: Sequence[Argument]) -> None:
        super().__init__(grid, Tile(1, grid.columns), arguments)
        self._has_spare_columns = True  # only the kernel knows its tile
        self._names |= {SAMPLE: "sample", matrix: "matrix"}

    def function(self, name: str) -> Generated:
        """Of a store it gives the place and the value."""
        (root,) = self.grid.roots
        results = list(map(self.name, root.args if root.op == "store" else [root]))
        self._line(f"return {', '.join(results)}")
        tile = "row, is_row, column, is_column"
        return self._function("", f"{name}(accumulator, arguments, sample, matrix, {tile}, C: tl.constexpr)")


class RangePrinter(TritonPrinter):
    """The same for a tile of rows whose `ROW_ENDS` are known."""

    def __init__(self, grid: Grid, arguments: Sequence[Argument] = ()) -> None:
        super().__init__(grid, Tile(1, grid.columns), arguments)
        self._has_spare_columns = True
        self._names |= _END_NAMES

    def function(self, name: str) -> Generated:
        (root,) = self.grid.roots
        self._line(f"return {', '.join(map(self.name, root.args if root.op == 'store' else [root]))}")
        return self._function(
            "", f"{name}(accumulator, ends, arguments, row, is_row, column, is_column, C: tl.constexpr)"
        )


def _has_bounds_around_zero(clip: Expr) -> bool:
    """Then a minimum and a maximum keep the sign of a zero, as the comparisons of `clip` do."""
    _, low, high = clip.args
    are_numbers = {low.op, high.op} <= {"constant", "param"}
    return clip.dtype == FLOAT32 and are_numbers and low.number.item() < 0 < high.number.item()


def _is_look_up(load: Expr) -> bool:
    memory, place = load.value[0], load.args[0]
    is_narrow = memory.dtype.name in ("int8", "uint8", "int16", "uint16", "int32", "float32")
    return isinstance(memory.source, Table) and is_narrow and place.op == "and" and not load.args[1:]


def _type(dtype: np.dtype) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"
