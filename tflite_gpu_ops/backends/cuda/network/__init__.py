"""Small steps as one generated kernel. A block takes a sample through all of them, in shared memory."""

from collections.abc import Sequence
from pathlib import Path

from ....ir.operations import Network, Problem
from ...compiled import CompiledKernel
from ...nvidia.kernel import Binary, NvidiaFunction
from ...printer import Generated
from ...spec import Argument, Input, KernelSpec, LaunchSpec, Output, Target, slot_constants
from ..compiler import cubin_of
from . import rule
from .schedule import Schedule
from .stage import UnsupportedError

_FOLDER = Path(__file__).parent
_INTRINSICS = _FOLDER.parent / "intrinsics.cuh", _FOLDER / "intrinsics.cuh"
_HEADERS = [_FOLDER.parent / "bytes.cuh", _FOLDER.parent / "primitives.cuh"]
_HEADERS += [_FOLDER / "scalars.cuh", _FOLDER / "layers.cuh"]
_MOST_ARGUMENTS = 480  # of 8 bytes, in the 4 KB that a launch can pass
_MOST_PREFETCHED = 2**17


def select(target: Target, problem: Problem, batch: int) -> CompiledKernel | None:
    """None unless it should beat a launch for each step. In a large batch only a whole graph can."""
    op = problem.operation
    assert isinstance(op, Network)
    if op.size > target.shared_bytes or (batch > target.processors and not op.is_whole):
        return None
    try:
        schedule = Schedule(op, problem.slots, rule.threads_for(batch, target))
    except UnsupportedError:
        return None
    if schedule.shared_bytes > target.shared_bytes or not rule.pays(op, schedule, batch, target):
        return None
    launch = _launch(schedule, problem, prefetches=batch <= target.processors)
    if len(launch.arguments) > _MOST_ARGUMENTS:
        return None
    why = f"a generated kernel, in which a block takes a sample through {len(schedule.steps)} steps in shared memory"
    return CompiledKernel("cuda", problem, KernelSpec("network", why, [launch]), target, NetworkFunction)


def _launch(schedule: Schedule, problem: Problem, prefetches: bool) -> LaunchSpec:
    """A launch's arguments lie side by side, so the last ones reach the kernel as one struct of words."""
    inputs, outputs = range(len(problem.inputs)), range(len(problem.outputs))
    tables, pairs = schedule.constants.tables(), schedule.constants.pairs_of_words()
    tensors = ", ".join([*(f"const u8* x{n}" for n in inputs), *(f"u8* y{n}" for n in outputs)])
    prefetched = len(tables) if prefetches and len(tables) <= _MOST_PREFETCHED else 0
    lines = (
        f"struct Words {{ int at[{2 * len(pairs)}]; }};",
        f'extern "C" __global__ void __launch_bounds__(THREADS, {rule.resident_blocks(schedule.threads)})',
        f"network(const uint4* __restrict__ tables, {tensors}, const Words words) {{",
        "u8* const shared = shared_bytes();",
        "const u8* const constants = (const u8*)__builtin_assume_aligned(tables, 16);",
        "wait_for_input();",
        f"prefetch<{prefetched}>(constants, shared + SPARE);",
        *schedule.lines,
        "finish_prefetching();\n}\n",
    )
    arguments: tuple[Argument, ...] = tables, *map(Input, inputs), *map(Output, outputs), *pairs
    constants = {"totals": schedule.totals, "spare": schedule.spare, "shared_bytes": schedule.shared_bytes}
    return LaunchSpec(
        Generated("\n".join(lines)), arguments, constants, lambda samples: samples, schedule.threads // 32
    )


class NetworkFunction(NvidiaFunction):
    def source(self, intrinsics: Sequence[Path] = _INTRINSICS) -> str:
        constants = self.description.constants | {"threads": 32 * self.description.warps} | slot_constants(None)
        macros = (f"#define {name.upper()} {number}\n" for name, number in constants.items())
        return "".join(
            [*macros, *(file.read_text("utf-8") for file in (*intrinsics, *_HEADERS)), self.description.source]
        )

    def build(self) -> Binary:
        launch, cubin = self.description, cubin_of(self.source(), self.target)
        return Binary(cubin, "network", 32 * launch.warps, launch.constants["shared_bytes"])
