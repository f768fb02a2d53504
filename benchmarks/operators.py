"""Each operator beside eager torch, torch.compile and its floor, as a table and a chart."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from measure import replayed_seconds
from operator_cases import ALGORITHMS, FAMILIES, Case, checked, floats
from operators_on_opencl import clblast_microseconds, opencl_microseconds

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.opencl_fallback.device import default_is_gpu


@dataclass(frozen=True)
class Timing:
    """In µs."""

    label: str
    ours: float
    eager: float
    compiled: float | None
    floor: float
    our_host: float
    eager_host: float
    opencl: float | None
    clblast: float | None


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


def measure(case: Case, products_per_microsecond: float, compiles: bool) -> Timing:
    torch.compiler.reset()
    theirs = torch.compile(case.theirs, dynamic=False, disable=not compiles)
    ours, eager, compiled = (partial(function, *case.inputs) for function in (case.ours, case.theirs, theirs))
    moved = floats(sum(x.nbytes for x in (*case.inputs, checked(case, ours()))) // 4)
    rate = products_per_microsecond * 2 / case.inputs[0].itemsize
    floor = max(microseconds(partial(torch.neg, moved, out=torch.empty_like(moved))), case.products / rate)
    times = microseconds(ours), microseconds(eager), microseconds(compiled) if compiles else None
    on_opencl = (opencl_microseconds(case), clblast_microseconds(case)) if default_is_gpu() else (None, None)
    return Timing(case.label, *times, floor, *map(host_microseconds, (ours, eager)), *on_opencl)


def print_family(name: str, timings: list[Timing]) -> None:
    columns = "Ours", "Eager", "Compiled", "Floor", "vs eager", "vs compiled", "Host: ours, eager", "OpenCL", "CLBlast"
    print(f"\n| {name} | {' | '.join(columns)} |\n|---" + "|--:" * len(columns) + "|")
    ratios = [(t.eager / t.ours, t.compiled and t.compiled / t.ours) for t in timings]
    for t, pair in zip(timings, ratios, strict=True):
        print(
            f"| {t.label} | {cells('{:.1f}', t.ours, t.eager, t.compiled, t.floor)} | {cells('{:.2f}', *pair)} "
            f"| {t.our_host:.0f}, {t.eager_host:.0f} | {cells('{:.1f}', t.opencl, t.clblast)} |"
        )
    means = (column[0] and statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    print(f"| geometric mean | | | | | {cells('**{:.2f}**', *means)} | | | |", flush=True)


def cells(form: str, *values: float | None) -> str:
    return " | ".join("" if value is None else form.format(value) for value in values)


def print_algorithms() -> None:
    """Through `tgo.nn.Conv2d`, so that weights are packed beforehand, as in a model."""
    print("\n| Convolution | Type | Generic | Other | Its time | `auto` takes |\n|---|---|--:|---|--:|---|")
    for algorithm, make in ALGORITHMS:
        for dtype in torch.float32, torch.float16:
            case, calls = make(dtype=dtype), {}
            for name in "generic", algorithm, "auto":
                calls[name] = partial(
                    tgo.nn.Conv2d(*case.inputs[1:], **case.ours.keywords, algorithm=name), case.inputs[0]
                )
                with tgo.ops.recorded_kernels() as ran:
                    checked(case, calls[name]())
            generic, other = microseconds(calls["generic"]), microseconds(calls[algorithm])
            kind, chosen = str(dtype).removeprefix("torch."), ran[0].partition("_")[2] or "generic"
            print(f"| {case.label} | {kind} | {generic:.1f} | {algorithm} | {other:.1f} | {chosen} |")


def draw(families: dict[str, list[Timing]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    counts = [len(timings) for timings in families.values()]
    figure = Figure(figsize=(8, 0.24 * sum(counts) + 2), layout="constrained")
    panels = figure.subplots(len(counts), sharex=True, height_ratios=counts, squeeze=False)[:, 0]
    for axes, (name, timings) in zip(panels, families.items(), strict=True):
        labels = [t.label for t in timings]
        for peer, legend, marker in (
            ("eager", "eager torch", "o"),
            ("compiled", "torch.compile", "s"),
            ("floor", "floor", "|"),
        ):
            axes.plot([getattr(t, peer) / t.ours for t in timings], labels, marker, label=legend)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", ylim=(len(labels) - 0.5, -0.5), ylabel=name)
        axes.grid(alpha=0.3)
    ticks = 0.25, 0.5, 1, 2, 4, 8, 16, 32
    panels[-1].set_xticks(ticks, map(str, ticks))
    panels[-1].set_xlabel("Their time over ours: right of 1, ours is faster")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3, title=title)
    figure.savefig(path, dpi=100)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=Path("docs/operators.png"))
    parser.add_argument("--quick", nargs="*", choices=FAMILIES, help="only these families or all, without compiling")
    options, title = parser.parse_args(), f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    torch.backends.cudnn.benchmark = True
    square = floats(4096, 4096)
    rate, families = len(square) ** 3 / microseconds(partial(torch.mm, square, square)), {}
    print(f"{title}; times in µs")
    for name in options.quick or FAMILIES:
        families[name] = [measure(make(), rate, compiles=options.quick is None) for make in FAMILIES[name]]
        print_family(name, families[name])
    if options.quick is None:
        print_algorithms()
        draw(families, title, options.chart)


if __name__ == "__main__":
    main()
