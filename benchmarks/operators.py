"""Each operator beside eager torch, torch.compile and its floor."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from measure import replayed_seconds
from operator_cases import FAMILIES, Case, checked, floats
from records import Row, Run, gpu_name, make_parser

_SQUARE = 4096  # the side of the matrices that give cuBLAS's rate


def microseconds(call: Callable[[], object]) -> float:
    return replayed_seconds(call) * 1e6


def host_microseconds(call: Callable[[], object]) -> float:
    """The calls are too few to fill the launch queue, so the GPU's time does not count."""
    times = []
    for _ in range(40):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(times) * 1e6


def products_per_microsecond() -> float:
    """cuBLAS's multiply-adds in float16."""
    square = floats(_SQUARE, _SQUARE)
    return _SQUARE**3 / microseconds(partial(torch.mm, square, square))


def floor_microseconds(case: Case, rate: float) -> float:
    """The slower of an element-wise pass over as many bytes, and the multiply-adds at cuBLAS's rate."""
    moved = floats(sum(x.nbytes for x in (*case.inputs, case.theirs(*case.inputs))) // 4)
    moving = microseconds(partial(torch.neg, moved, out=torch.empty_like(moved)))
    return max(moving, case.products / (rate * 2 / case.inputs[0].itemsize))


def row(case: Case, rate: float, compiles: bool) -> Row:
    torch.compiler.reset()
    calls = [partial(function, *case.inputs) for function in (case.ours, case.theirs)]
    checked(case, calls[0]())
    ours, eager = map(microseconds, calls)
    compiled = microseconds(partial(torch.compile(case.theirs, dynamic=False), *case.inputs)) if compiles else None
    return {
        "shape": case.label,
        "ours_us": ours,
        "eager_us": eager,
        "compiled_us": compiled,
        "floor_us": floor_microseconds(case, rate),
        "speedup_over_eager": eager / ours,
        "speedup": compiled and compiled / ours,
        "host_us": [host_microseconds(call) for call in calls],
    }


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__, compiles=True)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    options = parser.parse_args()
    run = Run("operators", options, gpu_name())
    torch.backends.cudnn.benchmark = True
    rate = products_per_microsecond()
    for family in options.families:
        for make in FAMILIES[family]:
            run.add(family=family, **row(make(), rate, compiles=not options.quick))


if __name__ == "__main__":
    main()
