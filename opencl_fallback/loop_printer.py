"""Prints a loop as OpenCL C. A work group runs one sample, and in each stage a thread takes whole rows."""

from collections.abc import Sequence

from tflite_gpu_ops.backends.loops import TURN, Schedule, Stage
from tflite_gpu_ops.backends.printer import SAMPLE, Generated, Grid
from tflite_gpu_ops.ir.expr import Expr
from tflite_gpu_ops.ir.indexing import ZERO

from .printer import CPrinter, is_compensated

_BARRIER = "barrier(CLK_GLOBAL_MEM_FENCE);"


class CLoopPrinter(CPrinter):
    def __init__(self, schedule: Schedule) -> None:
        self._all = Grid(tuple(x for stage in schedule.stages for x in stage.grid.roots), 1, 1, ZERO, ZERO)
        super().__init__(self._all)
        self._schedule = schedule

    def loop(self, turns: int) -> Generated:
        schedule = self._schedule
        self.lines += ["const int sample = get_group_id(0);", "const bool is_row = true;", "int turn = 0;"]
        self._print_stages(schedule.before)
        self.lines += [_BARRIER, f"for (; turn < {self.word(turns)}; turn++) {{"]
        if schedule.condition:
            self._turn_to(schedule.condition)
            self.lines.append(f"if (!{self.name(self.grid.roots[0])}) break;")
        self._print_stages(schedule.body)
        self.lines += [_BARRIER, "}"]
        self._print_stages(schedule.after)
        # With `restrict`, a compiler could move loads and stores across the barriers.
        tensors = "".join(f"global uchar* {name}_buffer, uint {name}_start, " for name in self.memories.values())
        head = [
            f"kernel void run({tensors}INPUT(words)) {{",
            *(f"Destination {name} = AT({name});" for name in self.memories.values()),
        ]
        self.grid = self._all
        return self._joined(head, "AT(words)")

    def begin_loop(self) -> bool:
        self.lines.append(f"for (int column = 0; column < {self.word(self.grid.columns)}; column++) {{")
        return True

    def finish_reduction(self, node: Expr, total: str) -> str:
        return f"{total}.x" if is_compensated(node) else total

    def _print_stages(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            self._turn_to(stage.grid)
            rows = self.word(stage.grid.rows)
            self.lines += [_BARRIER] * stage.waits
            self.lines.append(f"for (int row = get_local_id(0); row < {rows}; row += get_local_size(0)) {{")
            self.print_stores()
            self.lines.append("}")

    def _turn_to(self, grid: Grid) -> None:
        self.grid = grid
        self._names = {SAMPLE: "sample", TURN: "turn", grid.column: "column", grid.row: "row"}
