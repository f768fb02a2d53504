"""Prints a loop as Triton: a function for each stage, and a kernel that calls them turn after turn."""

from collections.abc import Callable, Sequence

from tflite_gpu_ops.backends.loops import TURN, Schedule, Stage
from tflite_gpu_ops.backends.printer import SAMPLE, Generated, Grid
from tflite_gpu_ops.backends.spec import Argument

from .printer import Tile, TritonPrinter

_BARRIER = "tl.debug_barrier()"


class LoopPrinter:
    def __init__(self, tile_of: Callable[[Grid], Tile]) -> None:
        self.arguments: list[Argument] = []  # the tuple that the text expects
        self._tile_of = tile_of
        self._functions: list[str] = []

    def kernel(self, schedule: Schedule, turns: int) -> Generated:
        goes_on = f"turn < arguments[{len(self.arguments)}]"
        self.arguments.append(turns)
        if schedule.condition:
            goes_on = f"({goes_on}) & ({self._call(schedule.condition, is_value=True)} != 0)"
        turn = *self._calls(schedule.body), _BARRIER, "turn += 1"
        body = f"while {goes_on}:", *(f"    {line}" for line in turn)
        start = "sample = program(C)", "turn = tl.zeros((), tl.int32)", "wait_for_input(C)"
        lines = *start, *self._calls(schedule.before), _BARRIER, *body, *self._calls(schedule.after)
        head = "@triton.jit", "def kernel(arguments, C: tl.constexpr):"
        return Generated("\n".join([*self._functions, *head, *(f"    {line}" for line in lines), ""]))

    def _calls(self, stages: Sequence[Stage]) -> list[str]:
        return [line for stage in stages for line in (*[_BARRIER] * stage.waits, self._call(stage.grid))]

    def _call(self, grid: Grid, is_value: bool = False) -> str:
        """A stage gets only its own arguments, since Triton's front end spends time on each that a function takes."""
        name, first = f"stage{len(self._functions)}", len(self.arguments)
        printer = _StagePrinter(grid, self._tile_of(grid))
        self._functions.append((printer.value if is_value else printer.stage)(f"{name}(arguments, sample, turn)"))
        self.arguments += printer.arguments
        own = "".join(f"arguments[{position}], " for position in range(first, len(self.arguments)))
        return f"{name}(({own}), sample, turn)"


class _StagePrinter(TritonPrinter):
    _has_constants = False

    def __init__(self, grid: Grid, tile: Tile) -> None:
        super().__init__(grid, tile)
        self._names |= {SAMPLE: "sample", TURN: "turn"}

    def stage(self, head: str) -> str:
        tile, is_flat, first = self._tile, self._tile.columns == 1, "0"
        if self.grid.rows > tile.rows:
            first = "first"
            self._line(f"for first in range(0, {self.grid.rows}, {tile.rows}):")
            self._indent += 1
        self._line(f"row = {first} + tl.arange(0, {tile.rows}){'' if is_flat else self._along(True)}")
        self._line(f"is_row = row < {self.grid.rows}")
        if not (is_flat or self._loops):
            self._columns_from("0")
        self.print_stores()
        return self._function("", head)

    def value(self, head: str) -> str:
        self._line(f"return {self.name(self.grid.roots[0])}")
        return self._function("", head)
