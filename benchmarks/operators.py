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
from operator_cases import ALGORITHMS, FAMILIES, Case, floats

import tflite_gpu_ops as tgo


@dataclass(frozen=True)
class Timing:
    """In µs."""

    label: str
    ours: float
    eager: float
    compiled: float
    floor: float
    our_host: float
    eager_host: float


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


def checked(case: Case, result: torch.Tensor) -> torch.Tensor:
    want = case.theirs(*case.inputs)
    tolerance = 4e-3 * want.abs().max().item() if want.is_floating_point() else 0
    torch.testing.assert_close(result, want, rtol=0, atol=tolerance, msg=lambda text: f"{case.label}: {text}")
    return result


def measure(case: Case, products_per_microsecond: float) -> Timing:
    torch.compiler.reset()
    theirs = torch.compile(case.theirs, dynamic=False)
    ours, eager, compiled = (partial(function, *case.inputs) for function in (case.ours, case.theirs, theirs))
    moved = floats(sum(x.nbytes for x in (*case.inputs, checked(case, ours()))) // 4)
    rate = products_per_microsecond * 2 / case.inputs[0].itemsize
    floor = max(microseconds(partial(torch.neg, moved, out=torch.empty_like(moved))), case.products / rate)
    return Timing(
        case.label, *map(microseconds, (ours, eager, compiled)), floor, *map(host_microseconds, (ours, eager))
    )


def print_family(name: str, timings: list[Timing]) -> None:
    print(f"\n| {name} | Ours | Eager | Compiled | Floor | vs eager | vs compiled | Host: ours, eager |")
    print("|---" + "|--:" * 7 + "|")
    for t in timings:
        print(
            f"| {t.label} | {t.ours:.1f} | {t.eager:.1f} | {t.compiled:.1f} | {t.floor:.1f} | {t.eager / t.ours:.2f} "
            f"| {t.compiled / t.ours:.2f} | {t.our_host:.0f}, {t.eager_host:.0f} |"
        )
    eager, compiled = (
        statistics.geometric_mean(getattr(t, peer) / t.ours for t in timings) for peer in ("eager", "compiled")
    )
    print(f"| geometric mean | | | | | **{eager:.2f}** | **{compiled:.2f}** | |", flush=True)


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
    path, title = parser.parse_args().chart, f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    torch.backends.cudnn.benchmark = True
    square = floats(4096, 4096)
    rate, families = len(square) ** 3 / microseconds(partial(torch.mm, square, square)), {}
    print(f"{title}; times in µs")
    for name, cases in FAMILIES.items():
        families[name] = [measure(make(), rate) for make in cases]
        print_family(name, families[name])
    print_algorithms()
    draw(families, title, path)


if __name__ == "__main__":
    main()
